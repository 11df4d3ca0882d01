//! The agent's limits on one turn, with their defaults.

use std::time::Duration;

use berth_api::v1::{Limits, StopReason};

use crate::seams::Ruling;
use crate::turn::{Turn, stop};
use crate::{Events, State, Time, model, time};

const MAX_GARBLED_REPLIES: u32 = 3;

fn of(state: &State) -> Limits {
    state.agent.limits.unwrap_or_default()
}

pub fn has_steps_left(state: &State, turn: &Turn) -> bool {
    turn.steps < max_steps(state)
}

pub fn command_timeout(state: &State) -> Duration {
    time::span(of(state).command_timeout).unwrap_or(Duration::from_secs(60))
}

pub fn model_retries(state: &State) -> i32 {
    of(state).max_model_retries.unwrap_or(2)
}

pub fn result_characters(state: &State) -> usize {
    of(state).max_tool_result_characters.and_then(|count| count.try_into().ok()).unwrap_or(30_000)
}

pub fn max_repeats(state: &State) -> usize {
    of(state).max_repeats.and_then(|count| count.try_into().ok()).unwrap_or(10)
}

pub fn max_follow_ups(state: &State) -> i32 {
    of(state).max_follow_ups.unwrap_or(2)
}

pub fn max_output_retries(state: &State) -> i32 {
    of(state).max_output_retries.unwrap_or(3)
}

pub fn cell_yield_time(state: &State) -> Duration {
    time::span(of(state).cell_yield_time).unwrap_or(Duration::from_secs(60))
}

fn max_steps(state: &State) -> i32 {
    of(state).max_steps.unwrap_or(250)
}

fn max_tool_calls(state: &State) -> i32 {
    of(state).max_tool_calls.unwrap_or(10_000)
}

/// How much is used of whichever budget is nearest its end.
pub fn share_used(state: &State, turn: &Turn) -> f64 {
    let limits = of(state);
    let shares = [
        Some(f64::from(turn.steps) / f64::from(max_steps(state))),
        Some(f64::from(turn.tool_calls) / f64::from(max_tool_calls(state))),
        limits.max_tokens.map(|max| model::tokens(turn.usage) as f64 / max as f64),
        limits.max_cost.map(|max| turn.usage.cost / max),
        time::span(limits.turn_timeout).map(|max| turn.clock.worked().div_duration_f64(max)),
    ];
    shares.into_iter().flatten().fold(0.0, f64::max)
}

pub fn spending(state: &State, turn: &Turn) -> Ruling {
    let Limits { max_tokens, max_cost, .. } = of(state);
    if let Some(max) = max_tokens.filter(|max| model::tokens(turn.usage) >= *max) {
        return Ruling::Emit(reached(
            StopReason::MaxTokens,
            &format!("{max} tokens (limits.max_tokens)"),
        ));
    }
    match max_cost {
        Some(_) if turn.model.prices.is_none() => Ruling::Emit(vec![stop(
            StopReason::MaxCost,
            "limits.max_cost cannot be kept for a model with no prices; set model.prices",
        )]),
        Some(max) if turn.usage.cost >= max => {
            Ruling::Emit(reached(StopReason::MaxCost, &format!("{max} in cost (limits.max_cost)")))
        }
        _ => Ruling::Pass,
    }
}

pub fn deadline(state: &State, turn: &Turn) -> Option<Time> {
    turn.clock.deadline(time::span(of(state).turn_timeout)?)
}

pub fn time(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    deadline(state, turn).filter(|deadline| *deadline <= now)?;
    let limit = format!("{:?} (limits.turn_timeout)", time::span(of(state).turn_timeout)?);
    Some(reached(StopReason::Timeout, &limit))
}

pub fn steps(state: &State, turn: &Turn) -> Ruling {
    if has_steps_left(state, turn) {
        return Ruling::Pass;
    }
    Ruling::Emit(reached(StopReason::MaxSteps, &format!("{} steps (limits.max_steps)", turn.steps)))
}

pub fn tool_calls(state: &State, turn: &Turn) -> Option<Events> {
    let max = max_tool_calls(state);
    (turn.tool_calls >= max).then(|| {
        reached(StopReason::MaxToolCalls, &format!("{max} tool calls (limits.max_tool_calls)"))
    })
}

/// Stops a model whose calls keep being cut off, since asking again costs a full reply each time.
pub fn garbled_replies(_: &State, turn: &Turn) -> Ruling {
    if turn.garbled_replies < MAX_GARBLED_REPLIES {
        return Ruling::Pass;
    }
    let error = format!(
        "the model's tool calls were cut off {MAX_GARBLED_REPLIES} times in a row; raise model.max_output_tokens"
    );
    Ruling::Emit(vec![stop(StopReason::MaxOutputTokens, error)])
}

fn reached(reason: StopReason, limit: &str) -> Events {
    vec![stop(
        reason,
        format!("the turn reached its limit of {limit}; send another message to go on"),
    )]
}
