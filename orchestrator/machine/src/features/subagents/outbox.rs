//! Messages for a session's parent and sub-agents.
//!
//! Each is delivered under an id made from the event that queued it, so sending it again is
//! harmless. Each recipient gets its messages in order.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{InputAnswered, MailDelivered, StopReason, ThreadAnswered};

use super::roster::Roster;
use super::{Spawn, reporting};
use crate::command::{Command, Interrupt, ResolveApproval, SubmitResult};
use crate::core::effect::{Completion, Recoverable};
use crate::core::slots::slot;
use crate::core::{Effect, EffectId, EffectResult, Entry, Events, State};

/// Put a message in the inbox of the session named `to`. Retried, under the same id.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub to: String,
    pub message: Message,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// Create the recipient, and give it its task.
    Spawn(Arc<Spawn>),
    Command(Command),
}

#[derive(Clone, Debug, PartialEq)]
pub enum WorkResult {
    Sent,
    NotSent { error: String },
}

impl Recoverable for Work {
    /// The recipient waits for the message, so it is always tried again.
    fn failure(&self, _: String) -> Option<EffectResult> {
        None
    }
}

impl Completion for WorkResult {}

#[derive(Clone, Debug, Default, PartialEq)]
struct Outbox(Vec<(EffectId, Work)>);
slot!(Outbox, Session);

pub fn apply(state: &mut State, entry: Entry) {
    if let Kind::MailDelivered(delivered) = entry.kind {
        state.get_mut::<Outbox>().0.retain(|(id, _)| id.0 != delivered.start_sequence);
    } else if let Some(work) = message_for(state, entry.kind) {
        state.get_mut::<Outbox>().0.push((entry.id, work));
    }
}

fn message_for(state: &State, kind: &Kind) -> Option<Work> {
    let subagent = |number| Some(state.get::<Roster>().get(number)?.session_id.clone());
    let (to, command) = match kind {
        Kind::ThreadStarted(started) => {
            let message = Message::Spawn(Arc::new(Spawn::capture(state, started)?));
            return Some(Work { to: started.session_id.clone(), message });
        }
        Kind::ThreadAnswered(answer) => (subagent(answer.thread)?, forwarded(answer)),
        Kind::ThreadStopping(stopping) => {
            (subagent(stopping.thread)?, Command::Interrupt(Interrupt { turn: 0 }))
        }
        Kind::ParentTold(report) => {
            let parent = state.created.parent.as_ref()?;
            (parent.session_id.clone(), Command::Report(Box::new(report.clone())))
        }
        _ => return None,
    };
    Some(Work { to, message: Message::Command(command) })
}

fn forwarded(answer: &ThreadAnswered) -> Command {
    let call_id = answer.call_id.split_once('-').unwrap_or_default().1.into();
    let text = answer.text.clone();
    if let Some(input) = answer.input.clone() {
        Command::AnswerInput(InputAnswered { input_id: call_id, ..input })
    } else if answer.is_approval {
        Command::ResolveApproval(ResolveApproval { call_id, approve: answer.ok, reason: text })
    } else {
        Command::SubmitResult(SubmitResult { call_id, text, is_error: !answer.ok })
    }
}

pub fn is_empty(state: &State) -> bool {
    state.get::<Outbox>().0.is_empty()
}

/// The first message for each recipient.
pub fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    let mut recipients = BTreeSet::new();
    let first = state.get::<Outbox>().0.iter().filter(move |(_, work)| recipients.insert(&work.to));
    first.map(|(id, work)| (*id, Effect::new(work.clone())))
}

/// A sub-agent that cannot be reached will never report, so it ends here.
pub fn settle(state: &State, id: EffectId, result: &WorkResult) -> Events {
    let mut events = vec![Kind::MailDelivered(MailDelivered { start_sequence: id.0 })];
    if let WorkResult::NotSent { error } = result
        && let Some((_, work)) = state.get::<Outbox>().0.iter().find(|(sent, _)| *sent == id)
        && let Some(subagent) = state.get::<Roster>().running().find(|it| it.session_id == work.to)
    {
        events.push(subagent.ended(reporting::unstarted(StopReason::InternalError, error.clone())));
    }
    events
}
