//! The agent's limits on one turn, with their defaults.

use std::time::Duration;

use berth_api::v1::{Limits, StopReason};

use crate::seams::Ruling;
use crate::turn::{Turn, stop};
use crate::{Events, State, Time, time};

const MAX_GARBLED_REPLIES: u32 = 3;

fn of(state: &State) -> Limits {
    state.agent.limits.unwrap_or_default()
}

pub fn has_steps_left(state: &State, turn: &Turn) -> bool {
    turn.steps < of(state).max_steps.unwrap_or(250)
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

pub fn deadline(state: &State, turn: &Turn) -> Option<Time> {
    Some(turn.start_time + time::span(of(state).turn_timeout)?)
}

pub fn time(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    let deadline = deadline(state, turn).filter(|deadline| *deadline <= now)?;
    let limit = format!("{:?} (limits.turn_timeout)", deadline.since(turn.start_time));
    Some(reached(StopReason::Timeout, &limit))
}

pub fn steps(state: &State, turn: &Turn) -> Ruling {
    if has_steps_left(state, turn) {
        return Ruling::Pass;
    }
    Ruling::Emit(reached(StopReason::MaxSteps, &format!("{} steps (limits.max_steps)", turn.steps)))
}

pub fn tool_calls(state: &State, turn: &Turn) -> Option<Events> {
    let max = of(state).max_tool_calls.unwrap_or(10_000);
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
