//! What a session has for its parent and children. Each letter is delivered under an id made from
//! the event that wrote it, so sending it again is harmless, and each recipient gets them in order.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{MailDelivered, StopReason, ThreadAnswered};

use super::{Spawn, child};
use crate::{
    Command, Effect, EffectId, Events, Interrupt, ResolveApproval, State, SubmitResult, Work,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Mail {
    /// Create the recipient, and give it its task.
    Spawn(Arc<Spawn>),
    Command(Command),
}

/// With each letter's recipient.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outbox(Vec<(EffectId, String, Mail)>);

pub fn apply(state: &mut State, kind: &Kind, id: EffectId) {
    let to_child = |number: i32, mail: Mail| {
        Some((state.turn.as_ref()?.threads.get(number)?.started.session_id.clone(), mail))
    };
    let letter = match kind {
        Kind::ThreadStarted(started) => Spawn::new(state, started)
            .and_then(|spawn| to_child(started.thread, Mail::Spawn(Arc::new(spawn)))),
        Kind::ThreadAnswered(answer) => to_child(answer.thread, Mail::Command(passed_down(answer))),
        Kind::ThreadStopping(stopping) => {
            to_child(stopping.thread, Mail::Command(Command::Interrupt(Interrupt { turn: 0 })))
        }
        Kind::ParentTold(report) => state.created.parent.as_ref().map(|parent| {
            (parent.session_id.clone(), Mail::Command(Command::Report(Box::new(report.clone()))))
        }),
        Kind::MailDelivered(delivered) => {
            return state.outbox.0.retain(|(id, ..)| id.0 != delivered.start_sequence);
        }
        _ => return,
    };
    state.outbox.0.extend(letter.map(|(to, mail)| (id, to, mail)));
}

fn passed_down(answer: &ThreadAnswered) -> Command {
    let call_id = answer.call_id.split_once('-').unwrap_or_default().1.into();
    let text = answer.text.clone();
    if answer.is_approval {
        Command::ResolveApproval(ResolveApproval { call_id, approve: answer.ok, reason: text })
    } else {
        Command::SubmitResult(SubmitResult { call_id, text, is_error: !answer.ok })
    }
}

pub fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    let mut recipients = BTreeSet::new();
    let first = state.outbox.0.iter().filter(move |(_, to, _)| recipients.insert(to));
    first.map(|(id, to, mail)| (*id, Work::Post { to: to.clone(), mail: mail.clone() }.into()))
}

/// A child that cannot be reached will never report, so it ends here.
pub fn posted(state: &State, id: EffectId, result: Result<(), String>) -> Events {
    let recipient = state.outbox.0.iter().find(|(letter, ..)| *letter == id).map(|(_, to, _)| to);
    let thread = super::running(state).find(|thread| Some(&thread.started.session_id) == recipient);
    let ended = thread
        .zip(result.err())
        .map(|(thread, error)| thread.ended(child::unstarted(StopReason::InternalError, error)));
    [Kind::MailDelivered(MailDelivered { start_sequence: id.0 })].into_iter().chain(ended).collect()
}
