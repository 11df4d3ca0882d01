//! Hooks: the user's own services, which decide about or observe a session.
//!
//! A decision is logged and never asked for twice, and a hook that cannot answer has denied.
//! Observers get events one at a time, in order, and never delay a turn.

mod decisions;
mod observers;
mod requests;
mod summaries;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    DecideRequest, Hook, HookAnswered, HookCalled, HookPoint, MessageReceived, ObserveRequest,
    SideCallPurpose, StopReason,
};

use self::decisions::Decided;
use self::requests::Subject;
use crate::core::calls::{Call, OpenCall};
use crate::core::effect::{Completion, Recoverable};
use crate::core::feature::{OutputCheck, Priority, Review, Verdict};
use crate::core::slots::slot;
use crate::core::tools::parse_arguments;
use crate::core::turn::stop;
use crate::core::{Activity, Boundary, Entry, Feature, Ruling, State, Turn};
use crate::core::{Effect, EffectId, EffectResult, Events, answer, held};

pub(crate) struct Hooks;

/// Both are retried, under the same request id.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    Decide { hook: Hook, request: Box<DecideRequest> },
    Observe { hook: Hook, request: Box<ObserveRequest> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkResult(pub HookAnswered);

impl Recoverable for Work {
    fn failure(&self, error: String) -> Option<EffectResult> {
        Some(WorkResult(HookAnswered { error, ..Default::default() }).into())
    }
}

impl Completion for WorkResult {}

/// Identifies a call to one hook about one subject.
#[derive(Clone, Debug, PartialEq)]
struct Key {
    hook: String,
    point: HookPoint,
    subject: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct InFlight(BTreeMap<EffectId, (Key, Subject)>);
slot!(InFlight, Session);

impl Feature for Hooks {
    fn apply(&self, state: &mut State, entry: Entry) {
        if state.agent.hooks.is_empty() {
            return;
        }
        match entry.kind {
            Kind::HookCalled(called) => {
                let key = Key::of(called);
                if let Some(subject) = Subject::capture(state, &key, called) {
                    state.get_mut::<InFlight>().0.insert(entry.id, (key, subject));
                }
            }
            Kind::HookAnswered(answer) => {
                let id = EffectId(answer.start_sequence);
                if let Some((key, subject)) = state.get_mut::<InFlight>().0.remove(&id)
                    && !subject.is_observed()
                {
                    decisions::record(state, key, answer);
                }
            }
            kind => {
                decisions::forget_settled(state, kind);
                observers::enqueue(state, entry);
            }
        }
    }

    fn annotate(&self, state: &State, kind: &mut Kind) {
        if let Kind::HookCalled(called) = kind
            && is_about_tool(called.point())
            && let Some((turn, open)) = state.turn.as_ref().zip(state.open_call(&called.subject))
            && let Ok(call) = Call::check(state, turn, open)
            && parse_arguments(&open.call.arguments_json).ok().as_ref() != call.masked.as_object()
        {
            called.arguments_json = call.masked.to_string();
        }
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        let point = match at {
            Boundary::CheckAnswer => HookPoint::Completion,
            Boundary::JudgeAnswer => HookPoint::Output,
            _ => return Ruling::Pass,
        };
        let violation = |reason: &str| stop(StopReason::PolicyViolation, reason);
        match decisions::ask(state, point, &turn.answer.sequence.to_string(), "") {
            Decided::Allow => Ruling::Pass,
            Decided::Pending(events) => Ruling::Emit(events),
            Decided::Deny(reason) | Decided::Ask(reason) if point == HookPoint::Completion => {
                let feedback = |reason: &str| format!("The work is not accepted yet: {reason}");
                answer::send_back(state, turn, "completion", &reason, feedback, violation)
            }
            Decided::Deny(reason) | Decided::Ask(reason) | Decided::Failed(reason) => {
                Ruling::Emit(vec![violation(&reason)])
            }
        }
    }

    fn background(&self, priority: Priority, state: &State) -> Option<Events> {
        if priority == Priority::First { observers::notify_next(state) } else { None }
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        for (id, (key, subject)) in &state.get::<InFlight>().0 {
            effects.extend(subject.work(state, *id, key).map(|work| (*id, Effect::new(work))));
        }
        effects.extend(summaries::pending(state));
    }

    fn settle(&self, state: &State, id: EffectId, result: EffectResult) -> Events {
        let Some(WorkResult(mut answer)) = result.get().cloned() else { return Vec::new() };
        let Some((key, _)) = state.get::<InFlight>().0.get(&id) else {
            return summaries::settle(state, id, answer);
        };
        // These hooks have read the answer, which clients may not have been shown.
        match (key.point, &state.turn) {
            (HookPoint::Completion, Some(turn)) => {
                answer.held = held::comment(state, turn, &answer.reason) != answer.reason;
                held::scrub(state, &mut answer.error);
            }
            (HookPoint::Output, _) => {
                held::scrub(state, &mut answer.reason);
                held::scrub(state, &mut answer.error);
            }
            _ => {}
        }
        vec![Kind::HookAnswered(HookAnswered { start_sequence: id.0, ..answer })]
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        activity.needs_driver |= !state.get::<InFlight>().0.is_empty() || observers::are_due(state);
    }

    fn answers_side_calls(&self, state: &State, purpose: SideCallPurpose) -> bool {
        purpose == SideCallPurpose::Summary && summaries::hook(state).is_some()
    }

    fn gate(&self, state: &State, _: &Turn, open: &OpenCall, _: &str) -> Verdict {
        match decisions::ask(state, HookPoint::BeforeTool, &open.call.call_id, &open.call.name) {
            Decided::Allow => Verdict::Allow,
            Decided::Ask(reason) => Verdict::Ask(reason),
            Decided::Deny(reason) | Decided::Failed(reason) => Verdict::Deny(reason),
            Decided::Pending(events) => Verdict::Consult(events),
        }
    }

    fn holds_results(&self, state: &State, tool: &str) -> bool {
        listening(state, HookPoint::AfterTool, tool).next().is_some()
    }

    fn review_result(&self, state: &State, open: &OpenCall) -> Review {
        decisions::ask(state, HookPoint::AfterTool, &open.call.call_id, &open.call.name).into()
    }

    fn review_message(&self, state: &State, message: &MessageReceived) -> Review {
        decisions::ask(state, HookPoint::Input, &message.request_id, "").into()
    }

    fn output_check(&self, state: &State) -> OutputCheck {
        match listening(state, HookPoint::Output, "").next() {
            Some(_) => OutputCheck::Remote,
            None => OutputCheck::None,
        }
    }
}

impl Key {
    fn of(called: &HookCalled) -> Self {
        Self { hook: called.hook.clone(), point: called.point(), subject: called.subject.clone() }
    }

    /// The event that makes the call.
    fn call(self) -> Kind {
        let Self { hook, point, subject } = self;
        Kind::HookCalled(HookCalled { hook, point: point.into(), subject, ..Default::default() })
    }
}

/// The agent's hooks at one point, in order.
fn listening<'a>(
    state: &'a State,
    point: HookPoint,
    tool: &'a str,
) -> impl Iterator<Item = &'a Hook> {
    state.agent.hooks.iter().filter(move |hook| {
        hook.points.contains(&point.into())
            && (!is_about_tool(point) || state.may_cover_tool(&hook.tool, tool))
    })
}

fn is_about_tool(point: HookPoint) -> bool {
    matches!(point, HookPoint::BeforeTool | HookPoint::AfterTool)
}
