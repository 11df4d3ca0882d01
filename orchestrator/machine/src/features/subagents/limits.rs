//! Limits on sub-agents, and the share of its parent's budget that each one gets.

use std::time::Duration;

use berth_api::v1::Limits;

use super::tools::{SPAWN, SpawnArguments};
use crate::core::{State, Turn, limits, time};
use crate::usage;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

pub fn max_depth(state: &State) -> i32 {
    limits::of(state).max_thread_depth.unwrap_or(3)
}

pub fn max_per_turn(state: &State) -> usize {
    limits::of(state).max_threads.and_then(|count| count.try_into().ok()).unwrap_or(8)
}

/// The most that a new sub-agent may use: its share of what the turn has left, or less if asked.
pub fn grant(state: &State, turn: &Turn, asked: &SpawnArguments) -> Limits {
    let own = limits::of(state);
    // A parent that goes on working needs a share too.
    let sharers = turn.calls.queued(SPAWN).max(1) + usize::from(asked.background == Some(true));
    let mut budget = limits::budget(state);
    if let Some(max) = own.max_total_tokens {
        budget.limit_tokens(max.saturating_sub(usage::tokens(turn.usage)));
    }
    let tokens_left = budget.tokens_left.map(|left| left.saturating_sub(budget.reserved_tokens));
    if let Some(max) = own.max_cost {
        budget.limit_cost(max - turn.usage.cost);
    }
    let cost_left = budget.cost_left.map(|left| left - budget.reserved_cost);
    let time_left = time::span(own.turn_timeout).map(|max| max.saturating_sub(turn.clock.worked()));
    let time_asked = asked.timeout_ms.filter(|millis| *millis > 0).map(Duration::from_millis);
    let timeout = [time_left, time_asked]
        .into_iter()
        .flatten()
        .fold(time::span(own.thread_timeout).unwrap_or(DEFAULT_TIMEOUT), Duration::min);
    let steps = asked.max_steps.filter(|steps| *steps > 0).map_or(i32::MAX, i32::from);
    Limits {
        max_steps: Some(steps.min(limits::max_steps(state))),
        max_tool_calls: Some(limits::max_tool_calls(state)),
        turn_timeout: timeout.max(Duration::from_millis(1)).try_into().ok(),
        max_total_tokens: tokens_left.map(|left| (left / sharers as i64).max(0)),
        max_cost: cost_left.map(|left| (left / sharers as f64).max(0.0)),
        max_thread_depth: Some(max_depth(state)),
        max_threads: Some(max_per_turn(state) as i32),
        ..own
    }
}

/// An agent's own limits, lowered to those of a [`grant`].
pub fn capped(own: Limits, grant: Limits) -> Limits {
    fn least<T: PartialOrd>(one: Option<T>, other: Option<T>) -> Option<T> {
        one.into_iter().chain(other).reduce(|one, other| if other < one { other } else { one })
    }
    let shortest = |one, other| least(time::span(one), time::span(other))?.try_into().ok();
    Limits {
        max_steps: least(own.max_steps, grant.max_steps),
        max_tool_calls: least(own.max_tool_calls, grant.max_tool_calls),
        turn_timeout: shortest(own.turn_timeout, grant.turn_timeout),
        command_timeout: shortest(own.command_timeout, grant.command_timeout),
        max_total_tokens: least(own.max_total_tokens, grant.max_total_tokens),
        max_cost: least(own.max_cost, grant.max_cost),
        max_thread_depth: least(own.max_thread_depth, grant.max_thread_depth),
        max_threads: least(own.max_threads, grant.max_threads),
        thread_timeout: shortest(own.thread_timeout, grant.thread_timeout),
        ..own
    }
}
