//! The agent's limits on one turn, with their defaults.

use std::time::Duration;

use berth_api::v1::{Limits, StopReason};

use crate::context::size;
use crate::seams::Ruling;
use crate::tools::SpawnArguments;
use crate::turn::{Turn, stop};
use crate::{Events, State, Time, time, usage};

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

/// By default one result takes at most a third of a small window.
pub fn result_characters(state: &State) -> usize {
    let chosen = of(state).max_tool_result_characters.map(i64::from);
    chosen.unwrap_or_else(|| size::window(state.model()).clamp(100, 30_000)) as usize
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

pub fn max_thread_depth(state: &State) -> i32 {
    of(state).max_thread_depth.unwrap_or(3)
}

pub fn max_threads(state: &State) -> usize {
    of(state).max_threads.and_then(|count| count.try_into().ok()).unwrap_or(8)
}

/// The tokens and the cost that the turn has used, or has set aside for running sub-agents.
fn committed(turn: &Turn) -> (i64, f64) {
    let grants = turn.threads.running().filter_map(|thread| thread.started.limits);
    grants.fold((usage::tokens(turn.usage), turn.usage.cost), |(tokens, cost), grant| {
        (tokens.saturating_add(grant.max_total_tokens()), cost + grant.max_cost())
    })
}

/// The most that a sub-agent may use: its share of what the turn has left, or less if asked.
pub fn for_thread(state: &State, turn: &Turn, asked: &SpawnArguments) -> Limits {
    let own = of(state);
    // A parent that goes on working needs a share too.
    let peers = turn.calls.queued_spawns().max(1) + usize::from(asked.background == Some(true));
    let (tokens, cost) = committed(turn);
    let tokens_left = own
        .max_total_tokens
        .map(|max| max - tokens)
        .into_iter()
        .chain(state.pursuit.tokens_left().map(|left| left - (tokens - usage::tokens(turn.usage))))
        .min();
    let left = time::span(own.turn_timeout).map(|max| max.saturating_sub(turn.clock.worked()));
    let timeout = [left, asked.timeout_ms.filter(|millis| *millis > 0).map(Duration::from_millis)]
        .into_iter()
        .flatten()
        .fold(time::span(own.thread_timeout).unwrap_or(Duration::from_secs(300)), Duration::min);
    let steps = asked.max_steps.filter(|steps| *steps > 0).map_or(i32::MAX, i32::from);
    Limits {
        max_steps: Some(steps.min(max_steps(state))),
        max_tool_calls: Some(max_tool_calls(state)),
        turn_timeout: timeout.max(Duration::from_millis(1)).try_into().ok(),
        max_total_tokens: tokens_left.map(|left| (left / peers as i64).max(0)),
        max_cost: own.max_cost.map(|max| ((max - cost) / peers as f64).max(0.0)),
        command_timeout: command_timeout(state).try_into().ok(),
        max_thread_depth: Some(max_thread_depth(state)),
        max_threads: Some(max_threads(state) as i32),
        ..own
    }
}

/// An agent's own limits, lowered to those of [`for_thread`].
pub fn capped(own: Limits, ceiling: Limits) -> Limits {
    fn least<T: PartialOrd>(one: Option<T>, other: Option<T>) -> Option<T> {
        one.into_iter().chain(other).reduce(|one, other| if other < one { other } else { one })
    }
    let shortest = |one, other| least(time::span(one), time::span(other))?.try_into().ok();
    Limits {
        max_steps: least(own.max_steps, ceiling.max_steps),
        max_tool_calls: least(own.max_tool_calls, ceiling.max_tool_calls),
        turn_timeout: shortest(own.turn_timeout, ceiling.turn_timeout),
        command_timeout: shortest(own.command_timeout, ceiling.command_timeout),
        max_total_tokens: least(own.max_total_tokens, ceiling.max_total_tokens),
        max_cost: least(own.max_cost, ceiling.max_cost),
        max_thread_depth: least(own.max_thread_depth, ceiling.max_thread_depth),
        max_threads: least(own.max_threads, ceiling.max_threads),
        thread_timeout: shortest(own.thread_timeout, ceiling.thread_timeout),
        ..own
    }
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
        limits.max_total_tokens.map(|max| usage::tokens(turn.usage) as f64 / max as f64),
        limits.max_cost.map(|max| turn.usage.cost / max),
        time::span(limits.turn_timeout).map(|max| turn.clock.worked().div_duration_f64(max)),
    ];
    shares.into_iter().flatten().fold(0.0, f64::max)
}

pub fn spending(state: &State, turn: &Turn) -> Ruling {
    let Limits { max_total_tokens, max_cost, .. } = of(state);
    let (tokens, cost) = committed(turn);
    if let Some(max) = max_total_tokens.filter(|max| tokens >= *max) {
        return Ruling::Emit(reached(
            StopReason::MaxTotalTokens,
            &format!("{max} tokens (limits.max_total_tokens)"),
        ));
    }
    match max_cost {
        Some(_) if turn.model.prices.is_none() => Ruling::Emit(vec![stop(
            StopReason::MaxCost,
            "limits.max_cost cannot be kept for a model with no prices; set model.prices",
        )]),
        Some(max) if cost >= max => {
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
