//! Steering rules: a notice after repeated errors, or near the end of a budget. The agent's own rules
//! come first, then two built-in ones.

#[cfg(test)]
mod tests;

use berth_api::v1::SteeringRule;
use berth_api::v1::event::Kind;
use berth_api::v1::steering_rule::Condition;

use crate::core::notice::notice;
use crate::core::slots::slot;
use crate::core::{Boundary, Entry, Feature, Ruling, State, Turn, limits};

/// A turn this short is over before a warning could help.
const MIN_STEPS_TO_WARN: i32 = 4;

pub(crate) struct Nudges;

/// The tool calls that have failed in a row.
#[derive(Clone, Debug, Default, PartialEq)]
struct Errors {
    count: i32,
    /// The event that recorded the first of them.
    since: i64,
}
slot!(Errors, Turn);

impl Feature for Nudges {
    fn apply(&self, state: &mut State, entry: Entry) {
        if let Kind::ToolCallFinished(finished) = entry.kind
            && let Some(result) = &finished.result
            && finished.parent_call_id.is_empty()
        {
            let errors = state.get_mut::<Errors>();
            errors.count = if result.is_error { errors.count + 1 } else { 0 };
            if errors.count == 1 {
                errors.since = entry.id.0;
            }
        }
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        if at == Boundary::BeforeModelCall { check(state, turn) } else { Ruling::Pass }
    }
}

fn built_in() -> [SteeringRule; 2] {
    let errors = "Your last three tool calls failed. Read the errors, and try a different approach rather than the same one again.";
    let budget = "Most of this turn's budget is used. Finish the essentials, then report what is done and what is not.";
    [
        SteeringRule { condition: Some(Condition::ConsecutiveErrors(3)), text: errors.into() },
        SteeringRule { condition: Some(Condition::BudgetShare(0.8)), text: budget.into() },
    ]
}

fn check(state: &State, turn: &Turn) -> Ruling {
    let own = state.agent.steering_rules.len();
    let built_in = if state.agent.skip_builtin_steering { Vec::new() } else { built_in().into() };
    let errors = state.get::<Errors>();
    for (index, rule) in state.agent.steering_rules.iter().chain(&built_in).enumerate() {
        let topic = match rule.condition {
            // The topic names the first error, so each run of errors gets one notice.
            Some(Condition::ConsecutiveErrors(count)) if errors.count >= count => {
                format!("errors/{index}/{}", errors.since)
            }
            Some(Condition::BudgetShare(share))
                if limits::share_used(state, turn) >= share
                    && (index < own || turn.steps >= MIN_STEPS_TO_WARN) =>
            {
                format!("budget/{index}")
            }
            _ => continue,
        };
        if turn.notices(&topic) == 0 {
            return Ruling::Emit(vec![notice(&topic, &rule.text)]);
        }
    }
    Ruling::Pass
}
