//! Steering rules: a notice after repeated errors, or near the end of a budget.

use berth_api::v1::SteeringRule;
use berth_api::v1::steering_rule::Condition;

use crate::seams::{Ruling, notice};
use crate::turn::Turn;
use crate::{State, limits};

/// A turn this short is over before a warning could help.
const MIN_STEPS_TO_WARN: i32 = 4;

fn built_in() -> [SteeringRule; 2] {
    let errors = "Your last three tool calls failed. Read the errors, and try a different approach rather than the same one again.";
    let budget = "Most of this turn's budget is used. Finish the essentials, then report what is done and what is not.";
    [
        SteeringRule { condition: Some(Condition::ConsecutiveErrors(3)), text: errors.into() },
        SteeringRule { condition: Some(Condition::BudgetShare(0.8)), text: budget.into() },
    ]
}

pub fn check(state: &State, turn: &Turn) -> Ruling {
    let built_in = built_in();
    let own = state.agent.steering_rules.len();
    let rules = state
        .agent
        .steering_rules
        .iter()
        .chain(built_in.iter().filter(|_| !state.agent.skip_builtin_steering));
    for (index, rule) in rules.enumerate() {
        let topic = match rule.condition {
            // Once for each run of errors, which the call that began it names.
            Some(Condition::ConsecutiveErrors(count)) if turn.errors.count >= count => {
                format!("errors/{index}/{}", turn.errors.since)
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

/// The tool calls that have failed in a row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Errors {
    count: i32,
    since: i64,
}

impl Errors {
    pub fn note(&mut self, is_error: bool, sequence: i64) {
        self.count = if is_error { self.count + 1 } else { 0 };
        if self.count == 1 {
            self.since = sequence;
        }
    }
}
