//! Model calls: starting them, retrying them, and reading what their ends mean for the turn.

use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    ContextOpened, Message, ModelCallFailed, ModelCallFinished, ModelCallStarted, ModelFailure,
    ModelSettings, ModelStop, StopReason, Usage,
};

use crate::turn::{Turn, stop_running};
use crate::{Effect, EffectId, Events, State, Time, Work, answer, calls, limits, time};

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
                let goes_on =
                    reply.stop() == ModelStop::Paused || calls::of(reply).next().is_some();
                if goes_on { Self::default() } else { Self::Answered }
            }
            // A crash is no fault of the provider's, so it costs neither a retry nor a wait.
            (Self::InFlight { failures, .. }, Kind::ModelCallFailed(failed))
                if failed.failure() == ModelFailure::Abandoned =>
            {
                Self::Due { failures, retry_at: None }
            }
            (Self::InFlight { failures, .. }, Kind::ModelCallFailed(failed)) => {
                let wait =
                    time::span(failed.retry_after).unwrap_or_else(|| backoff(failures, time));
                Self::Due { failures: failures + 1, retry_at: Some(time + wait.min(MAX_BACKOFF)) }
            }
            (Self::Answered, Kind::MessageSteered(_) | Kind::NoticeAdded(_)) => Self::default(),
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
            settings: self.turn.as_ref().map(|turn| turn.model.clone()).unwrap_or_default(),
            context: self.context.opened.clone(),
            context_sequence: self.context.sequence,
            messages: self.conversation.messages().to_vec(),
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
    price(state, &mut reply.usage);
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
        ModelStop::ContextFull => stop_running(
            state,
            StopReason::ContextOverflow,
            "the reply filled the model's context window; start a new session",
        ),
        ModelStop::MaxOutputTokens if !has_calls => stop_running(
            state,
            StopReason::MaxOutputTokens,
            "the reply was cut off; raise model.max_output_tokens",
        ),
        ModelStop::MaxOutputTokens
        | ModelStop::Finished
        | ModelStop::Paused
        | ModelStop::Interrupted
        | ModelStop::Unspecified => None,
    };
    [Kind::ModelCallFinished(reply)].into_iter().chain(stop).collect()
}

pub fn failed(state: &State, id: EffectId, mut failed: ModelCallFailed) -> Events {
    failed.start_sequence = id.0;
    price(state, &mut failed.usage);
    let may_retry = |turn: &Turn| matches!(turn.step, Step::InFlight { failures, .. } if failures < limits::model_retries(state));
    let reason = match failed.failure() {
        ModelFailure::Abandoned => None,
        ModelFailure::Transient if state.turn.as_ref().is_some_and(may_retry) => None,
        ModelFailure::ContextOverflow => Some(StopReason::ContextOverflow),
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

fn price(state: &State, usage: &mut Option<Usage>) {
    let Some((prices, usage)) =
        state.turn.as_ref().and_then(|turn| turn.model.prices).zip(usage.as_mut())
    else {
        return;
    };
    let parts = [
        (usage.input_tokens, prices.input),
        (usage.output_tokens, prices.output),
        (usage.cache_read_tokens, prices.cache_read.unwrap_or(prices.input)),
        (usage.cache_write_tokens, prices.cache_write.unwrap_or(prices.input)),
    ];
    usage.cost = parts.into_iter().map(|(tokens, price)| tokens as f64 * price / 1e6).sum();
}

/// Tokens of every kind.
pub fn tokens(usage: Usage) -> i64 {
    [usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens, usage.output_tokens]
        .into_iter()
        .fold(0, i64::saturating_add)
}

pub fn add_usage(total: &mut Usage, kind: &Kind) {
    let (Kind::ModelCallFinished(ModelCallFinished { usage: Some(usage), .. })
    | Kind::ModelCallFailed(ModelCallFailed { usage: Some(usage), .. })) = kind
    else {
        return;
    };
    total.cost += usage.cost;
    total.input_tokens = total.input_tokens.saturating_add(usage.input_tokens);
    total.output_tokens = total.output_tokens.saturating_add(usage.output_tokens);
    total.cache_read_tokens = total.cache_read_tokens.saturating_add(usage.cache_read_tokens);
    total.cache_write_tokens = total.cache_write_tokens.saturating_add(usage.cache_write_tokens);
}
