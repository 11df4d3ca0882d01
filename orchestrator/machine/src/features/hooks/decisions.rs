//! What the deciding hooks have said about a message, a tool call, a result or an answer.

use berth_api::v1::event::Kind;
use berth_api::v1::{Decision, HookAnswered, HookPoint};

use super::{InFlight, Key, listening};
use crate::core::feature::Review;
use crate::core::slots::slot;
use crate::core::{Events, State};

/// Kept until their subject is settled.
#[derive(Clone, Debug, Default, PartialEq)]
struct Answers(Vec<(Key, HookAnswered)>);
slot!(Answers, Session);

/// The joint decision of the hooks at one point about one subject.
pub enum Decided {
    Allow,
    Ask(String),
    Deny(String),
    /// A hook gave no answer.
    Failed(String),
    /// The event that calls the next hook; none while one is in flight.
    Pending(Events),
}

/// Only a tool call can wait for a person, so elsewhere "ask" denies.
impl From<Decided> for Review {
    fn from(decided: Decided) -> Self {
        match decided {
            Decided::Allow => Self::Passed,
            Decided::Pending(events) => Self::Pending(events),
            Decided::Ask(reason) | Decided::Deny(reason) | Decided::Failed(reason) => {
                Self::Denied(reason)
            }
        }
    }
}

/// Asks the hooks in order. Each sees the subject as the previous one rewrote it.
pub fn ask(state: &State, point: HookPoint, subject: &str, tool: &str) -> Decided {
    let mut decided = Decided::Allow;
    for hook in listening(state, point, tool).map(|hook| &hook.name) {
        let key = Key { hook: hook.clone(), point, subject: subject.into() };
        let answered = state.get::<Answers>().0.iter().find(|(asked, _)| *asked == key);
        let Some((_, answer)) = answered else {
            let is_asked = state.get::<InFlight>().0.values().any(|(asked, _)| *asked == key);
            return Decided::Pending(if is_asked { Vec::new() } else { vec![key.call()] });
        };
        if !answer.error.is_empty() {
            return Decided::Failed(format!("the hook {hook:?} gave no answer: {}", answer.error));
        }
        let reason = || match answer.reason.as_str() {
            "" => format!("the hook {hook:?} did not allow it"),
            reason => reason.into(),
        };
        match answer.decision() {
            Decision::Allow => {}
            Decision::Ask => decided = Decided::Ask(reason()),
            Decision::Deny | Decision::Unspecified => return Decided::Deny(reason()),
        }
    }
    decided
}

pub fn record(state: &mut State, key: Key, answer: &HookAnswered) {
    if let Some(replacement) = &answer.replacement
        && matches!(answer.decision(), Decision::Allow | Decision::Ask)
    {
        replace_subject(state, &key, replacement.clone(), answer);
    }
    state.get_mut::<Answers>().0.push((key, HookAnswered { replacement: None, ..answer.clone() }));
}

pub fn forget_settled(state: &mut State, kind: &Kind) {
    match kind {
        Kind::ToolCallFinished(finished) => {
            let call_id = finished.result.as_ref().map(|result| &result.call_id);
            let Answers(answers) = state.get_mut();
            answers
                .retain(|(key, _)| key.point == HookPoint::Input || Some(&key.subject) != call_id);
        }
        Kind::TurnEnded(_) => {
            let Answers(mut answers) = std::mem::take(state.get_mut());
            answers.retain(|(key, _)| {
                key.point == HookPoint::Input && state.session.queue.get(&key.subject).is_some()
            });
            *state.get_mut() = Answers(answers);
        }
        _ => {}
    }
}

fn replace_subject(state: &mut State, key: &Key, replacement: String, answer: &HookAnswered) {
    let exact = answer.sealed_replacement.clone();
    match (key.point, &mut state.turn) {
        (HookPoint::Input, _) => state.session.queue.replace_text(&key.subject, replacement),
        (HookPoint::BeforeTool, _) => state.replace_arguments(&key.subject, replacement, exact),
        (HookPoint::AfterTool, Some(turn)) => {
            turn.calls.replace_result(&key.subject, replacement, exact)
        }
        (HookPoint::Output, Some(turn)) if turn.answer.sequence.to_string() == key.subject => {
            turn.answer.text = replacement
        }
        _ => {}
    }
}
