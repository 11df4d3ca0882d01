//! The parent's view of the sub-agents that its turn has started.
//!
//! What a sub-agent needs from a client appears in the parent, under call ids prefixed with the
//! sub-agent's number. The client's answers are forwarded the other way.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::v1::event::Kind;
use berth_api::v1::pending_action::Action;
use berth_api::v1::{
    CheckpointPurpose, InputAnswered, InputRequested, Limits, PendingAction, ThreadAnswered,
    ThreadEnded, ThreadReport, ThreadStopping, ThreadWaiting, TurnResult,
};

use crate::core::calls::{ToolOutput, input};
use crate::core::slots::slot;
use crate::core::workspace::checkpoints;
use crate::core::{Events, State, time};
use crate::usage;

/// By number.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster(BTreeMap<i32, Subagent>);
slot!(Roster, Turn);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subagent {
    pub number: i32,
    pub session_id: String,
    /// The `spawn_agent` call.
    call_id: String,
    pub shares_workspace: bool,
    pub limits: Limits,
    pub is_stopping: bool,
    pub result: Option<TurnResult>,
    actions: Vec<PendingAction>,
    /// A report that was already on its way may still list these.
    answered: BTreeSet<ActionKey>,
}

/// One call can need an approval and then a result. A question has an id of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct ActionKey {
    call_id: String,
    is_approval: bool,
}

pub fn apply(state: &mut State, kind: &Kind) {
    fn entry(state: &mut State, number: i32) -> &mut Subagent {
        state.get_mut::<Roster>().0.entry(number).or_default()
    }
    match kind {
        Kind::ThreadStarted(started) => {
            *entry(state, started.thread) = Subagent {
                number: started.thread,
                session_id: started.session_id.clone(),
                call_id: started.call_id.clone(),
                shares_workspace: started.shares_workspace,
                limits: started.limits.unwrap_or_default(),
                ..Default::default()
            }
        }
        Kind::ThreadWaiting(waiting) => {
            entry(state, waiting.thread).actions = waiting.pending_actions.clone()
        }
        Kind::ThreadAnswered(answer) => {
            let key =
                ActionKey { call_id: answer.call_id.clone(), is_approval: answer.is_approval };
            let subagent = entry(state, answer.thread);
            subagent.actions.retain(|action| ActionKey::of(action) != key);
            subagent.answered.insert(key);
        }
        Kind::ThreadStopping(stopping) => entry(state, stopping.thread).is_stopping = true,
        Kind::ThreadEnded(ended) => {
            entry(state, ended.thread).result = Some(ended.result.clone().unwrap_or_default())
        }
        _ => {}
    }
}

impl Roster {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, number: i32) -> Option<&Subagent> {
        self.0.get(&number)
    }

    pub fn started_by(&self, call_id: &str) -> Option<&Subagent> {
        self.0.values().find(|subagent| subagent.call_id == call_id)
    }

    pub fn running(&self) -> impl Iterator<Item = &Subagent> {
        self.0.values().filter(|subagent| subagent.result.is_none())
    }

    /// The events for a sub-agent's report. One from a sub-agent that has ended is dropped.
    pub fn take_report(&self, report: &ThreadReport) -> Events {
        let ThreadReport { thread, mut pending_actions, result, wants_checkpoint } = report.clone();
        let Some(subagent) = self.running().find(|subagent| subagent.number == thread) else {
            return Vec::new();
        };
        if let Some(result) = result {
            return vec![subagent.ended(result)];
        }
        let prefix = format!("t{thread}-");
        for action in pending_actions.iter_mut().filter_map(|pending| pending.action.as_mut()) {
            let call_id = match action {
                Action::ToolCall(call) => &mut call.call_id,
                Action::Approval(call) => &mut call.call_id,
                Action::Input(question) => {
                    question.input_id.insert_str(0, &prefix);
                    &mut question.call_id
                }
            };
            call_id.insert_str(0, &prefix);
        }
        pending_actions.retain(|action| !subagent.answered.contains(&ActionKey::of(action)));
        let mut events = Vec::new();
        if wants_checkpoint {
            events.push(checkpoints::request(CheckpointPurpose::Progress));
        }
        if pending_actions != subagent.actions {
            events.push(Kind::ThreadWaiting(ThreadWaiting { thread, pending_actions }));
        }
        events
    }

    /// Forwards a client's answer, if it is for a sub-agent's call.
    pub fn forward(
        &self,
        call_id: &str,
        is_approval: bool,
        ok: bool,
        text: &str,
    ) -> Option<Events> {
        let key = ActionKey { call_id: call_id.into(), is_approval };
        let asks = |subagent: &&Subagent| {
            let mut actions = subagent.pending_actions().iter();
            actions.any(|action| ActionKey::of(action) == key && question(action).is_none())
        };
        Some(vec![Kind::ThreadAnswered(ThreadAnswered {
            thread: self.running().find(asks)?.number,
            call_id: call_id.into(),
            is_approval,
            ok,
            text: text.into(),
            input: None,
        })])
    }

    /// Forwards a client's answer, if it is for a question of a sub-agent's MCP server.
    pub fn forward_input(&self, state: &State, answer: &InputAnswered) -> Option<Events> {
        let asks = |subagent: &&Subagent| {
            let mut questions = subagent.pending_actions().iter().filter_map(question);
            questions.any(|question| input::answers(state, question, answer))
        };
        Some(vec![Kind::ThreadAnswered(ThreadAnswered {
            thread: self.running().find(asks)?.number,
            call_id: answer.input_id.clone(),
            input: Some(answer.clone()),
            ..Default::default()
        })])
    }
}

fn question(pending: &PendingAction) -> Option<&InputRequested> {
    match &pending.action {
        Some(Action::Input(question)) => Some(question),
        _ => None,
    }
}

impl Subagent {
    /// The event that interrupts it, unless it has ended or is already stopping.
    pub fn stop(&self) -> Option<Kind> {
        (self.result.is_none() && !self.is_stopping)
            .then_some(Kind::ThreadStopping(ThreadStopping { thread: self.number }))
    }

    pub fn ended(&self, result: TurnResult) -> Kind {
        let session_id = self.session_id.clone();
        Kind::ThreadEnded(ThreadEnded { thread: self.number, session_id, result: Some(result) })
    }

    pub fn pending_actions(&self) -> &[PendingAction] {
        if self.is_stopping { &[] } else { &self.actions }
    }

    /// Its status, for the model.
    pub fn describe(&self) -> ToolOutput {
        let number = self.number;
        let Some(result) = &self.result else {
            return ToolOutput::ok(format!(
                "[Agent {number} is running. Call check_agent with the handle {number} for its answer.]"
            ));
        };
        let message = match result.output.trim() {
            "" => "[It gave no final message.]",
            text => text,
        };
        let ending =
            if result.success { "completed".into() } else { format!("failed ({})", result.error) };
        let seconds = time::span(result.execution_time).unwrap_or_default().as_secs_f64();
        let tokens = usage::tokens(result.usage.unwrap_or_default());
        let place = if self.shares_workspace {
            String::new()
        } else {
            format!(" Its files are in the session {}.", self.session_id)
        };
        let text = format!(
            "{message}\n\n[Agent {number} {ending}: {} steps, {tokens} tokens, {seconds:.1} s.{place}]",
            result.steps
        );
        ToolOutput { is_error: !result.success, ..ToolOutput::ok(text) }
    }
}

impl ActionKey {
    fn of(pending: &PendingAction) -> Self {
        match &pending.action {
            Some(Action::Approval(call)) => {
                Self { call_id: call.call_id.clone(), is_approval: true }
            }
            Some(Action::ToolCall(call)) => {
                Self { call_id: call.call_id.clone(), is_approval: false }
            }
            Some(Action::Input(question)) => {
                Self { call_id: question.input_id.clone(), is_approval: false }
            }
            None => Self::default(),
        }
    }
}
