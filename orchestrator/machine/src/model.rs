//! Model calls: starting them, retrying them, and reading what their ends mean for the turn.

use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    ContextOpened, Message, ModelCallFailed, ModelCallFinished, ModelCallStarted, ModelFailure,
    ModelSettings, ModelStop, StopReason,
};

use crate::seams::notice;
use crate::turn::{Turn, stop_running};
use crate::{
    Effect, EffectId, Events, State, Time, Work, answer, calls, limits, round, time, usage,
};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// The model is to be called, once the open tool calls have their results.
    Due {
        failures: i32,
        retry_at: Option<Time>,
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
        Self::Due { failures: 0, retry_at: None }
    }
}

impl Step {
    pub fn apply(&mut self, kind: &Kind, id: EffectId, time: Time) {
        *self = match (*self, kind) {
            (_, Kind::ModelCallStarted(started)) => {
                Self::InFlight { id, failures: started.attempt - 1 }
            }
            (_, Kind::ModelCallFinished(reply)) => {
                let goes_on = matches!(reply.stop(), ModelStop::Paused | ModelStop::ContextFull)
                    || calls::of(reply).next().is_some();
                if goes_on { Self::default() } else { Self::Answered }
            }
            // Neither is a fault of the provider's, so they cost no retry and no wait.
            (Self::InFlight { failures, .. }, Kind::ModelCallFailed(failed))
                if matches!(
                    failed.failure(),
                    ModelFailure::Abandoned | ModelFailure::ContextOverflow
                ) =>
            {
                Self::Due { failures, retry_at: None }
            }
            (Self::InFlight { failures, .. }, Kind::ModelCallFailed(failed)) => {
                let retry_at = Some(retry_time(failed.retry_after, failures, time));
                Self::Due { failures: failures + 1, retry_at }
            }
            (
                Self::Answered,
                Kind::MessageSteered(_) | Kind::NoticeAdded(_) | Kind::SpeechStarted(_),
            ) => Self::default(),
            _ => return,
        };
    }

    pub fn retry_at(self) -> Option<Time> {
        match self {
            Self::Due { retry_at, .. } => retry_at,
            Self::InFlight { .. } | Self::Answered => None,
        }
    }
}

/// When to try again after a failure at `time`.
pub fn retry_time(asked: Option<prost_types::Duration>, earlier_failures: i32, time: Time) -> Time {
    time + time::span(asked).unwrap_or_else(|| backoff(earlier_failures, time)).min(MAX_BACKOFF)
}

/// Doubles each time. The failure's microseconds add up to a quarter, to spread sessions out.
fn backoff(failures: i32, time: Time) -> Duration {
    let base = FIRST_BACKOFF * (1 << failures.clamp(0, 8));
    base + base * time.0.rem_euclid(250) as u32 / 1_000
}

/// Everything that a model call sends.
#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    pub settings: ModelSettings,
    pub context: Arc<ContextOpened>,
    /// Reasoning from before this event is bound to another prefix and must not be sent.
    pub context_sequence: i64,
    pub messages: Vec<Arc<Message>>,
    /// Whether watchers may see the reply as it comes.
    pub is_live: bool,
}

impl State {
    /// What the pending model call sends.
    pub fn prompt(&self) -> Prompt {
        Prompt {
            settings: self.model().clone(),
            context: self.context.opened.clone(),
            context_sequence: self.context.sequence,
            messages: round::view(self.conversation.messages(), self.conversation.author()),
            is_live: self.turn.as_ref().is_some_and(|turn| !answer::is_guarded(self, turn)),
        }
    }
}

pub fn start(turn: &Turn, failures: i32) -> Events {
    vec![Kind::ModelCallStarted(ModelCallStarted { step: turn.steps + 1, attempt: failures + 1 })]
}

pub fn pending(state: &State) -> Option<(EffectId, Effect)> {
    let turn = state.turn.as_ref()?;
    let Step::InFlight { id, .. } = turn.step else { return None };
    Some((id, Effect { work: Work::CallModel, cancelled: turn.stopping.is_some() }))
}

pub fn replied(state: &State, id: EffectId, mut reply: ModelCallFinished) -> Events {
    reply.start_sequence = id.0;
    reply.held = state.turn.as_ref().is_some_and(|turn| answer::is_guarded(state, turn));
    usage::price(Some(state.model()), &mut reply.usage);
    // Providers omit and reuse ids, so each call gets one of ours.
    let calls = reply.content.iter_mut().filter_map(|part| match &mut part.block {
        Some(Block::ToolCall(call)) => Some(call),
        _ => None,
    });
    let mut has_calls = false;
    for (index, call) in calls.enumerate() {
        call.call_id = format!("call_{}_{index}", id.0);
        has_calls = true;
    }
    let stop = match reply.stop() {
        ModelStop::Refusal => {
            stop_running(state, StopReason::Refusal, "the model declined to answer")
        }
        ModelStop::ContextFull if !has_calls => {
            Some(notice("compaction", "Your reply was cut off for lack of room. Give it again."))
        }
        ModelStop::MaxOutputTokens if !has_calls => stop_running(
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

pub fn failed(state: &State, id: EffectId, mut failed: ModelCallFailed) -> Events {
    failed.start_sequence = id.0;
    usage::price(Some(state.model()), &mut failed.usage);
    let may_retry = |turn: &Turn| matches!(turn.step, Step::InFlight { failures, .. } if failures < limits::model_retries(state));
    let reason = match failed.failure() {
        ModelFailure::Abandoned | ModelFailure::ContextOverflow => None,
        ModelFailure::Transient if state.turn.as_ref().is_some_and(may_retry) => None,
        ModelFailure::Transient | ModelFailure::Permanent | ModelFailure::Unspecified => {
            Some(StopReason::ModelError)
        }
    };
    let stop = reason.and_then(|reason| stop_running(state, reason, &failed.error));
    [Kind::ModelCallFailed(failed)].into_iter().chain(stop).collect()
}

/// Voids a call whose stream went away with its driver.
pub fn abandon(state: &State) -> Events {
    let Some((id, _)) = pending(state) else { return Vec::new() };
    let error = "the orchestrator that made the call went away".into();
    failed(
        state,
        id,
        ModelCallFailed { failure: ModelFailure::Abandoned.into(), error, ..Default::default() },
    )
}
