//! Logs when a turn waits for a client, and what is left when it ends, so that a client can follow a
//! session's status from its events alone.

#[cfg(test)]
mod tests;

use berth_api::v1::TurnWaiting;
use berth_api::v1::event::Kind;
use berth_api::v1::pending_action::Action;

use crate::core::feature::Priority;
use crate::core::slots::slot;
use crate::core::{Entry, Events, Feature, State, calls};

pub(crate) struct TurnStatus;

/// What the turn was last said to wait for, unless it has moved since.
#[derive(Clone, Debug, Default, PartialEq)]
struct Announced(Vec<String>);
slot!(Announced, Turn);

impl Feature for TurnStatus {
    fn apply(&self, state: &mut State, entry: Entry) {
        match entry.kind {
            Kind::TurnWaiting(waiting) => *state.get_mut() = Announced(waiting.ids.clone()),
            Kind::ApprovalGranted(_)
            | Kind::ThreadAnswered(_)
            | Kind::ToolCallStarted(_)
            | Kind::ModelCallStarted(_) => *state.get_mut() = Announced::default(),
            _ => {}
        }
    }

    fn background(&self, priority: Priority, state: &State) -> Option<Events> {
        if priority != Priority::Last || !state.is_waiting() {
            return None;
        }
        let actions = calls::pending_actions(state).into_iter().filter_map(|it| it.action);
        let ids = Vec::from_iter(actions.map(|action| match action {
            Action::ToolCall(call) => call.call_id,
            Action::Approval(call) => call.call_id,
            Action::Input(question) => question.input_id,
        }));
        (ids != state.get::<Announced>().0).then(|| vec![Kind::TurnWaiting(TurnWaiting { ids })])
    }

    fn annotate(&self, state: &State, kind: &mut Kind) {
        if let Kind::TurnEnded(result) = kind {
            result.session_usage = Some(state.session.usage);
            result.queued_messages = Some(state.session.queue.len() as i32);
        }
    }
}
