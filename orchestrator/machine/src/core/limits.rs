//! The agent's limits on one turn, with their defaults. Each check returns the event that stops the
//! turn, if its limit is reached.

use std::time::Duration;

use berth_api::v1::{Limits, ModelSettings, StopReason, TurnOptions};

use super::context::size;
use super::turn::stop;
use super::{Events, State, Time, Turn, known_models, time};
use crate::usage;

const MAX_GARBLED_REPLIES: u32 = 3;
/// Above the number of attempts that a feature makes to shrink a request.
const MAX_OVERFLOWS: u32 = 16;

/// What features add to the accounting of a turn's tokens and cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    /// Set aside for work that has not reported its usage yet.
    pub reserved_tokens: i64,
    pub reserved_cost: f64,
    /// The tokens left under a limit other than the agent's own.
    pub tokens_left: Option<i64>,
    /// The same for cost.
    pub cost_left: Option<f64>,
}

impl Budget {
    pub fn limit_tokens(&mut self, left: i64) {
        self.tokens_left = Some(self.tokens_left.map_or(left, |other| other.min(left)));
    }

    pub fn limit_cost(&mut self, left: f64) {
        self.cost_left = Some(self.cost_left.map_or(left, |other| other.min(left)));
    }

    /// Whether a limit other than the agent's own leaves no money for another model call.
    pub fn is_spent(&self) -> bool {
        self.cost_left.is_some_and(|left| left <= self.reserved_cost)
    }
}

pub fn budget(state: &State) -> Budget {
    let mut budget = Budget::default();
    for feature in state.features() {
        feature.budget(state, &mut budget);
    }
    budget
}

/// The limits that the agent sets, with no defaults applied.
pub fn of(state: &State) -> Limits {
    state.agent.limits.unwrap_or_default()
}

pub fn max_steps(state: &State) -> i32 {
    of(state).max_steps.unwrap_or(250)
}

pub fn max_tool_calls(state: &State) -> i32 {
    of(state).max_tool_calls.unwrap_or(10_000)
}

pub fn has_steps_left(state: &State, turn: &Turn) -> bool {
    turn.steps < max_steps(state)
}

pub(super) fn command_timeout(state: &State) -> Option<Duration> {
    time::span(of(state).command_timeout)
}

/// For a call to a server. Unlike a command it cannot yield, so it always has a limit.
pub fn request_timeout(state: &State) -> Duration {
    command_timeout(state).unwrap_or(Duration::from_secs(60))
}

/// By default, one result takes at most a third of a small context window.
pub(super) fn result_characters(state: &State) -> usize {
    let chosen = of(state).max_tool_result_characters.map(i64::from);
    chosen.unwrap_or_else(|| size::window(state.model()).clamp(100, 30_000)) as usize
}

pub(super) fn max_output_retries(state: &State) -> i32 {
    of(state).max_output_retries.unwrap_or(3)
}

pub(super) fn cell_yield_time(state: &State) -> Duration {
    time::span(of(state).cell_yield_time).unwrap_or(Duration::from_secs(60))
}

/// The fraction used of whichever limit is closest to being reached.
pub fn share_used(state: &State, turn: &Turn) -> f64 {
    let limits = of(state);
    let shares = [
        Some(f64::from(turn.steps) / f64::from(max_steps(state))),
        Some(f64::from(turn.tool_calls) / f64::from(max_tool_calls(state))),
        limits.max_total_tokens.map(|max| usage::tokens(turn.usage) as f64 / max as f64),
        limits.max_cost.map(|max| turn.usage.cost / max),
        time::span(limits.turn_timeout).map(|max| turn.clock.worked().div_duration_f64(max)),
    ];
    shares.into_iter().flatten().fold(0.0, f64::max)
}

pub(super) fn spending(state: &State, turn: &Turn) -> Option<Events> {
    let Limits { max_total_tokens, max_cost, .. } = of(state);
    let budget = budget(state);
    if let Some(max) = max_total_tokens
        && usage::tokens(turn.usage).saturating_add(budget.reserved_tokens) >= max
    {
        let limit = format!("{max} tokens (limits.max_total_tokens)");
        return Some(reached(StopReason::MaxTotalTokens, &limit));
    }
    let max = max_cost?;
    if let Some(model) = unpriced_model(state, &turn.own_model, &turn.options) {
        let error = format!(
            "limits.max_cost cannot be kept, because the price of {} is unknown; set its prices in \
             its settings or in the server's config file",
            model.name
        );
        return Some(vec![stop(StopReason::MaxCost, error)]);
    }
    (turn.usage.cost + budget.reserved_cost >= max)
        .then(|| reached(StopReason::MaxCost, &format!("{max} in cost (limits.max_cost)")))
}

/// A model with no price that a turn on `model` may call.
pub fn unpriced_model(
    state: &State,
    model: &ModelSettings,
    options: &TurnOptions,
) -> Option<ModelSettings> {
    let models = known_models::of_turn(state, model, options);
    models.into_iter().find(|model| usage::prices(model).is_none())
}

pub(super) fn deadline(state: &State, turn: &Turn) -> Option<Time> {
    turn.clock.deadline(time::span(of(state).turn_timeout)?)
}

pub(super) fn time(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    if now < deadline(state, turn)? {
        return None;
    }
    let limit = format!("{:?} (limits.turn_timeout)", time::span(of(state).turn_timeout)?);
    Some(reached(StopReason::Timeout, &limit))
}

pub(super) fn steps(state: &State, turn: &Turn) -> Option<Events> {
    if has_steps_left(state, turn) {
        return None;
    }
    Some(reached(StopReason::MaxSteps, &format!("{} steps (limits.max_steps)", turn.steps)))
}

pub(super) fn tool_calls(state: &State, turn: &Turn) -> Option<Events> {
    let max = max_tool_calls(state);
    (turn.tool_calls >= max).then(|| {
        reached(StopReason::MaxToolCalls, &format!("{max} tool calls (limits.max_tool_calls)"))
    })
}

/// Stops a model whose calls keep being cut off, since each new try costs a full reply.
pub(super) fn garbled_replies(turn: &Turn) -> Option<Events> {
    if turn.garbled_replies < MAX_GARBLED_REPLIES {
        return None;
    }
    let error = format!(
        "the model's tool calls were cut off {MAX_GARBLED_REPLIES} times in a row; raise model.max_output_tokens"
    );
    Some(vec![stop(StopReason::MaxOutputTokens, error)])
}

/// An overflow uses up no retry, so this ends a turn whose requests nothing manages to shrink.
pub(super) fn overflows(turn: &Turn) -> Option<Events> {
    let error = "the conversation does not fit the model; send less, or use a larger model";
    (turn.overflows >= MAX_OVERFLOWS).then(|| vec![stop(StopReason::ContextOverflow, error)])
}

fn reached(reason: StopReason, limit: &str) -> Events {
    let error = format!("the turn reached its limit of {limit}; send another message to go on");
    vec![stop(reason, error)]
}
