//! The client's part in a scenario: messages and other commands.

use berth_api::v1::content_block::Block;
use berth_api::v1::pending_action::Action;

use super::*;
use crate::{Command, Interrupt, ResolveApproval, SendMessage, SubmitResult};

impl Scenario {
    #[track_caller]
    pub fn command(&mut self, command: Command) -> &mut Self {
        self.admit(Input::Command(command)).unwrap();
        self
    }

    /// Why the session rejects `command`.
    #[track_caller]
    pub fn rejection(&self, command: Command) -> Rejection {
        self.state.admit(Input::Command(command), self.now).unwrap_err()
    }

    /// The message's text is also its request id.
    #[track_caller]
    pub fn send(&mut self, request: &str) -> &mut Self {
        self.command(Command::Send(message(request)))
    }

    #[track_caller]
    pub fn send_with(&mut self, request: &str, options: TurnOptions) -> &mut Self {
        let mut send = message(request);
        send.message.options = Some(options);
        self.command(Command::Send(send))
    }

    #[track_caller]
    pub fn steer(&mut self, request: &str) -> &mut Self {
        let mut send = message(request);
        send.message.set_delivery(Delivery::Steer);
        self.command(Command::Send(send))
    }

    /// A whole turn of one step.
    #[track_caller]
    pub fn turn(&mut self, request: &str, answer: &str) -> &mut Self {
        self.send(request).reply(answer).assert_completed(answer);
        self
    }

    /// Interrupts the running turn. A model call in flight ends at once, with no text.
    #[track_caller]
    pub fn interrupt(&mut self) -> &mut Self {
        let turn = self.state.running_turn();
        self.command(Command::Interrupt(Interrupt { turn: 0 }));
        if self.is_model_called() && self.state.running_turn() == turn {
            self.reply_and_stop("", ModelStop::Interrupted);
        }
        self
    }

    /// The calls that wait for the client's result.
    pub fn client_calls(&self) -> Vec<ToolCallDeferred> {
        let calls = self.pending_actions().filter_map(|action| match action {
            Action::ToolCall(call) => Some(call),
            Action::Approval(_) | Action::Input(_) => None,
        });
        calls.collect()
    }

    /// The calls that wait for a person's approval.
    pub fn approvals(&self) -> Vec<ApprovalRequested> {
        let approvals = self.pending_actions().filter_map(|action| match action {
            Action::Approval(approval) => Some(approval),
            Action::ToolCall(_) | Action::Input(_) => None,
        });
        approvals.collect()
    }

    /// Gives the first call that waits for the client its result.
    #[track_caller]
    pub fn submit(&mut self, result: &str) -> &mut Self {
        let call_id = self.client_calls().remove(0).call_id;
        let result = SubmitResult { call_id, text: result.into(), is_error: false };
        self.command(Command::SubmitResult(result))
    }

    #[track_caller]
    pub fn approve(&mut self) -> &mut Self {
        self.resolve_approval(true, "")
    }

    #[track_caller]
    pub fn refuse(&mut self, reason: &str) -> &mut Self {
        self.resolve_approval(false, reason)
    }

    /// The session's state as `GetSession` reports it.
    pub fn status(&self) -> SessionState {
        self.state.summary().state()
    }

    #[track_caller]
    fn resolve_approval(&mut self, approve: bool, reason: &str) -> &mut Self {
        let call_id = self.approvals().remove(0).call_id;
        let answer = ResolveApproval { call_id, approve, reason: reason.into() };
        self.command(Command::ResolveApproval(answer))
    }

    fn pending_actions(&self) -> impl Iterator<Item = Action> {
        self.state.summary().pending_actions.into_iter().filter_map(|pending| pending.action)
    }
}

/// A message whose text is also its request id.
pub fn message(request: &str) -> SendMessage {
    let message = MessageReceived {
        request_id: request.into(),
        content: vec![text(request)],
        ..Default::default()
    };
    SendMessage {
        message: Box::new(message),
        default_model: DEFAULT_MODEL.into(),
        ..Default::default()
    }
}

pub fn text(text: &str) -> ContentBlock {
    crate::block(Block::Text(text.into()))
}
