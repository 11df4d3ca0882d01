//! Users' hook services. A decision is logged and never asked for twice, and a hook that cannot
//! answer has said no. Observers hear of events one at a time, in order, and hold no turn up.

use std::collections::{BTreeMap, VecDeque};

use berth_api::v1::event::Kind;
use berth_api::v1::{
    DecideRequest, Decision, Event, HookAnswered, HookCalled, HookCaller, HookPoint, ObserveRequest,
};
use prost::bytes::Bytes;

use crate::calls::{self, OpenCall, Stage};
use crate::seams::Verdict;
use crate::turn::Turn;
use crate::{Effect, EffectId, Events, State, Work, for_clients, patterns, text_of};

/// Past this many events that observers have yet to hear of, the oldest are skipped.
const MAX_UNOBSERVED: usize = 1_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hooks {
    in_flight: BTreeMap<EffectId, (HookCalled, Work)>,
    /// Kept until their subject is settled.
    answers: Vec<(HookCalled, HookAnswered)>,
    unobserved: VecDeque<(HookCalled, Event)>,
}

/// What the hooks at one point have made of one subject.
#[derive(Debug, PartialEq)]
pub enum Review {
    Passed,
    Ask(String),
    Denied {
        reason: String,
        failed: bool,
    },
    /// The events that call the next hook, or none while one is being waited for.
    Pending(Events),
}

impl Hooks {
    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty() || !self.unobserved.is_empty()
    }
}

pub fn apply(state: &mut State, event: &Event, kind: &Kind) {
    match kind {
        Kind::HookCalled(called) => {
            let work = work(state, called, event.sequence);
            state.hooks.unobserved.retain(|(due, _)| due != called);
            state
                .hooks
                .in_flight
                .extend(work.map(|work| (EffectId(event.sequence), (called.clone(), work))));
        }
        Kind::HookAnswered(answer) => {
            let Some((called, Work::Decide { .. })) =
                state.hooks.in_flight.remove(&EffectId(answer.start_sequence))
            else {
                return;
            };
            if let Some(replacement) = answer
                .replacement
                .clone()
                .filter(|_| matches!(answer.decision(), Decision::Allow | Decision::Ask))
            {
                replace(state, &called, replacement, answer.sealed_replacement.clone());
            }
            state
                .hooks
                .answers
                .push((called, HookAnswered { replacement: None, ..answer.clone() }));
        }
        Kind::ToolCallFinished(finished) => {
            let call_id = finished.result.as_ref().map(|result| &result.call_id);
            state.hooks.answers.retain(|(called, _)| {
                called.point() == HookPoint::Input || Some(&called.subject) != call_id
            });
        }
        Kind::ModelCallFinished(_) => queue_for_observers(state, HookPoint::ModelCall, event),
        Kind::ContextCompacted(_) => queue_for_observers(state, HookPoint::Compaction, event),
        Kind::TurnEnded(_) => {
            let State { hooks, conversation, .. } = state;
            hooks.answers.retain(|(called, _)| {
                called.point() == HookPoint::Input && conversation.queued(&called.subject).is_some()
            });
            queue_for_observers(state, HookPoint::TurnEnded, event);
        }
        _ => {}
    }
}

/// Asks the hooks in order, each after the one before has answered and perhaps rewritten.
pub fn review(state: &State, point: HookPoint, subject: &str, tool: &str) -> Review {
    let mut review = Review::Passed;
    for hook in listening(state, point, tool) {
        let called = HookCalled { hook: hook.into(), point: point.into(), subject: subject.into() };
        let Some((_, answer)) = state.hooks.answers.iter().find(|(asked, _)| *asked == called)
        else {
            let is_asked = state.hooks.in_flight.values().any(|(asked, _)| *asked == called);
            return Review::Pending(if is_asked {
                Vec::new()
            } else {
                vec![Kind::HookCalled(called)]
            });
        };
        let reason = || {
            if answer.reason.is_empty() {
                format!("the hook {hook:?} did not allow it")
            } else {
                answer.reason.clone()
            }
        };
        match answer.decision() {
            _ if !answer.error.is_empty() => {
                return Review::Denied {
                    reason: format!("the hook {hook:?} gave no answer: {}", answer.error),
                    failed: true,
                };
            }
            Decision::Allow => {}
            Decision::Ask => review = Review::Ask(reason()),
            Decision::Deny | Decision::Unspecified => {
                return Review::Denied { reason: reason(), failed: false };
            }
        }
    }
    review
}

pub fn gate(state: &State, _: &Turn, open: &OpenCall, _: &str) -> Verdict {
    match review(state, HookPoint::BeforeTool, &open.call.call_id, &open.call.name) {
        Review::Passed => Verdict::Allow,
        Review::Ask(reason) => Verdict::Ask(reason),
        Review::Denied { reason, .. } => Verdict::Deny(reason),
        Review::Pending(events) => Verdict::Consult(events),
    }
}

pub fn holds_result(state: &State, tool: &str) -> bool {
    listening(state, HookPoint::AfterTool, tool).next().is_some()
}

pub fn holds_output(state: &State) -> bool {
    listening(state, HookPoint::Output, "").next().is_some()
}

pub fn notify_observers(state: &State) -> Option<Events> {
    let is_observing =
        state.hooks.in_flight.values().any(|(_, work)| matches!(work, Work::Observe { .. }));
    state
        .hooks
        .unobserved
        .front()
        .filter(|_| !is_observing)
        .map(|(called, _)| vec![Kind::HookCalled(called.clone())])
}

pub fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    state
        .hooks
        .in_flight
        .iter()
        .map(|(id, (_, work))| (*id, Effect { work: work.clone(), cancelled: false }))
}

pub fn answered(id: EffectId, answer: HookAnswered) -> Events {
    vec![Kind::HookAnswered(HookAnswered { start_sequence: id.0, ..answer })]
}

pub fn abandon(state: &State, error: &str) -> Events {
    state
        .hooks
        .in_flight
        .keys()
        .flat_map(|id| answered(*id, HookAnswered { error: error.into(), ..Default::default() }))
        .collect()
}

fn listening<'a>(
    state: &'a State,
    point: HookPoint,
    tool: &'a str,
) -> impl Iterator<Item = &'a str> {
    let is_about_tool = matches!(point, HookPoint::BeforeTool | HookPoint::AfterTool);
    let hooks = state.agent.hooks.iter().filter(move |hook| hook.points.contains(&point.into()));
    hooks
        .filter(move |hook| !is_about_tool || patterns::names(&hook.tool, tool))
        .map(|hook| hook.name.as_str())
}

fn queue_for_observers(state: &mut State, point: HookPoint, event: &Event) {
    let called = |hook: &str| HookCalled {
        hook: hook.into(),
        point: point.into(),
        subject: event.sequence.to_string(),
    };
    let due: Vec<_> = listening(state, point, "")
        .map(|hook| (called(hook), for_clients(event.clone())))
        .collect();
    let unobserved = &mut state.hooks.unobserved;
    unobserved.extend(due);
    unobserved.drain(..unobserved.len().saturating_sub(MAX_UNOBSERVED));
}

pub fn caller(state: &State, sequence: i64) -> HookCaller {
    HookCaller {
        request_id: format!("{}-{sequence}", state.id),
        session_id: state.created.session_id.clone(),
        agent_id: state.agent.agent_id.clone(),
        labels: state.created.labels.clone(),
        ..Default::default()
    }
}

/// The request, made from the subject as it stands when the hook is called.
fn work(state: &State, called: &HookCalled, sequence: i64) -> Option<Work> {
    let hook = state.agent.hooks.iter().find(|hook| hook.name == called.hook)?.clone();
    let caller = Some(caller(state, sequence));
    let mut request = DecideRequest { caller, point: called.point, ..Default::default() };
    match called.point() {
        HookPoint::Input => {
            request.text = text_of(&state.conversation.queued(&called.subject)?.content)
        }
        HookPoint::Output | HookPoint::Completion => {
            request.text = state.turn.as_ref()?.answer.text.clone()
        }
        HookPoint::BeforeTool | HookPoint::AfterTool => {
            let turn = state.turn.as_ref()?;
            let open = turn.calls.get(&called.subject)?;
            let arguments_json = calls::checked_arguments(turn, open).ok()?.1;
            request.tool_call =
                Some(berth_api::v1::ToolCall { arguments_json, ..open.call.clone() });
            if let Stage::Returned(held) = &open.stage {
                request.tool_result.clone_from(&held.result);
            }
        }
        _ => {
            let (_, event) = state.hooks.unobserved.iter().find(|(due, _)| due == called)?;
            return Some(Work::Observe {
                hook,
                request: Box::new(ObserveRequest {
                    caller: request.caller,
                    event: Some(event.clone()),
                }),
            });
        }
    }
    Some(Work::Decide { hook, request: Box::new(request) })
}

fn replace(state: &mut State, called: &HookCalled, replacement: String, sealed: Bytes) {
    match (called.point(), &mut state.turn) {
        (HookPoint::Input, _) => state.conversation.rewrite(&called.subject, replacement),
        (HookPoint::BeforeTool, Some(turn)) => turn.calls.change(&called.subject, |open| {
            open.call.arguments_json = replacement;
            open.call.sealed_arguments = sealed;
        }),
        (HookPoint::AfterTool, Some(turn)) => turn.calls.change(&called.subject, |open| {
            if let Stage::Returned(held) = &mut open.stage
                && let Some(result) = &mut held.result
            {
                (result.text, result.images) = (replacement, Vec::new());
                result.sealed_text = sealed;
            }
        }),
        (HookPoint::Output, Some(turn)) if turn.answer.subject() == called.subject => {
            turn.answer.text = replacement
        }
        _ => {}
    }
}
