//! The turn's model calls: starting them, and acting on how they end.

use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    Aside, ContextOpened, Message, ModelCallFailed, ModelCallFinished, ModelCallStarted,
    ModelFailure, ModelSettings, ModelStop, Retry, StopReason,
};

use super::notice::notice;
use super::turn::stop_running;
use super::{Effect, EffectId, Entry, Events, State, Time, Turn, Work, answer, calls, retry, time};
use crate::usage;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// The model is to be called, once the open tool calls have their results.
    Due {
        failures: i32,
    },
    InFlight {
        id: EffectId,
        failures: i32,
    },
    /// The model has replied with no tool call.
    Answered,
}

impl Default for Step {
    fn default() -> Self {
        Self::Due { failures: 0 }
    }
}

impl Step {
    pub(super) fn apply(&mut self, Entry { kind, id, .. }: Entry) {
        match (*self, kind) {
            (_, Kind::ModelCallStarted(started)) => {
                *self = Self::InFlight { id, failures: started.attempt - 1 }
            }
            (_, Kind::ModelCallFinished(reply)) => {
                let goes_on = matches!(reply.stop(), ModelStop::Paused | ModelStop::ContextFull)
                    || calls::of(reply).next().is_some();
                *self = if goes_on { Self::default() } else { Self::Answered };
            }
            (Self::InFlight { failures, .. }, Kind::ModelCallFailed(failed)) => {
                let used = i32::from(retry::uses_a_retry(failed.failure()));
                *self = Self::Due { failures: failures + used }
            }
            (_, Kind::MessageSteered(_) | Kind::NoticeAdded(_)) => self.reopen(),
            _ => {}
        }
    }

    /// Has the model called again, if it had answered.
    pub(super) fn reopen(&mut self) {
        if *self == Self::Answered {
            *self = Self::default();
        }
    }
}

/// The retry that a failure at `time` records, in either of the forms that logs have.
pub(super) fn retry_of(failed: &ModelCallFailed, time: Time) -> Option<Retry> {
    let after = |backoff| Retry { time: Some((time + backoff).into()), deadline: None };
    failed.retry.or(time::span(failed.backoff).map(after))
}

/// Everything that a model call sends.
#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    pub settings: ModelSettings,
    pub context: Arc<ContextOpened>,
    /// Reasoning that is bound to its prefix must not be sent from before this event.
    pub context_sequence: i64,
    pub messages: Vec<Arc<Message>>,
    /// Whether watchers may see the reply as it comes.
    pub is_live: bool,
    /// If the call has failed or been queued before, its place in the queue of a rate limit.
    pub waiting_since: Option<Time>,
}

impl State {
    /// What the pending model call sends.
    pub fn prompt(&self) -> Prompt {
        let mut messages = self.conversation.messages().to_vec();
        for feature in self.features() {
            feature.edit_request(self, &mut messages);
        }
        Prompt {
            settings: self.model().clone(),
            context: self.lineage.context.clone(),
            context_sequence: self.conversation.epoch(),
            messages,
            is_live: self.turn.is_some() && !answer::is_held(self),
            waiting_since: self
                .turn
                .as_ref()
                .and_then(|it| it.attempts.waiting_since(&it.model.name)),
        }
    }
}

pub(super) fn start(turn: &Turn, failures: i32) -> Events {
    vec![Kind::ModelCallStarted(ModelCallStarted { step: turn.steps + 1, attempt: failures + 1 })]
}

pub(super) fn pending(state: &State) -> Option<(EffectId, Effect)> {
    let turn = state.turn.as_ref()?;
    let Step::InFlight { id, .. } = turn.step else { return None };
    Some((id, Effect { work: Work::CallModel, cancelled: turn.stopping.is_some() }))
}

pub(super) fn replied(state: &State, id: EffectId, mut reply: ModelCallFinished) -> Events {
    reply.start_sequence = id.0;
    reply.held = answer::is_held(state);
    usage::price(Some(state.model()), &mut reply.usage);
    // Providers omit and reuse ids, so each call gets one of ours.
    let calls = reply.content.iter_mut().filter_map(|part| match &mut part.block {
        Some(Block::ToolCall(call)) => Some(call),
        _ => None,
    });
    let mut has_calls = false;
    for (index, call) in calls.enumerate() {
        call.call_id = format!("call_{}_{index}", id.0);
        if calls::may_run_concurrently(state, &call.name) {
            reply.concurrent_call_ids.push(call.call_id.clone());
        }
        has_calls = true;
    }
    let has_printed_call = reply.content.iter().any(|part| part.aside() == Aside::PrintedCall);
    let stop = match reply.stop() {
        ModelStop::Refusal => {
            stop_running(state, StopReason::Refusal, "the model declined to answer")
        }
        ModelStop::ContextFull if !has_calls => {
            Some(notice("compaction", "Your reply was cut off for lack of room. Give it again."))
        }
        ModelStop::MaxOutputTokens if !has_calls && !has_printed_call => stop_running(
            state,
            StopReason::MaxOutputTokens,
            "the reply was cut off; raise model.max_output_tokens",
        ),
        ModelStop::MaxOutputTokens
        | ModelStop::ContextFull
        | ModelStop::Finished
        | ModelStop::Paused
        | ModelStop::Interrupted
        | ModelStop::Unspecified => None,
    };
    [Kind::ModelCallFinished(reply)].into_iter().chain(stop).collect()
}

pub(super) fn failed(
    state: &State,
    id: EffectId,
    mut failed: ModelCallFailed,
    now: Time,
) -> Events {
    let Some(turn) = &state.turn else { return Vec::new() };
    failed.start_sequence = id.0;
    usage::price(Some(state.model()), &mut failed.usage);
    if turn.stopping.is_none() {
        turn.attempts.judge(state, &turn.model.name, &mut failed, now);
    }
    vec![Kind::ModelCallFailed(failed)]
}

/// Fails a call whose stream was lost with its driver.
pub(super) fn abandon(state: &State, now: Time) -> Events {
    let Some((id, _)) = pending(state) else { return Vec::new() };
    let abandoned = ModelCallFailed {
        failure: ModelFailure::Abandoned.into(),
        error: "the orchestrator that made the call went away".into(),
        ..Default::default()
    };
    failed(state, id, abandoned, now)
}
