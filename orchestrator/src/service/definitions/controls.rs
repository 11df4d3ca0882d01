//! Checks the settings that constrain an agent: limits, policies, guardrails, hooks and steering rules.

use std::time::Duration;

use berth_api::v1::steering_rule::Condition;
use berth_api::v1::{
    Agent, Guardrail, Hook, HookPoint, Limits, PolicyAction, PolicyRule, SteeringRule,
};
use berth_machine::patterns;

use super::toolsets::{argument, tool_pattern};
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;

const DAY: Duration = Duration::from_secs(86_400);
const MAX_RULES: usize = 256;
const MAX_HOOKS: usize = 16;
const MAX_PATTERN_BYTES: usize = 4 << 10;
const MAX_HOOK_TIME: Duration = Duration::from_secs(600);

pub fn check_agent(agent: &Agent) -> Checked {
    limits(agent.limits.unwrap_or_default())?;
    for (name, policy) in &agent.policies {
        checks::id("agent.policies", name)?;
        checks::known::<PolicyAction>(
            &format!("agent.policies.{name}.default_action"),
            policy.default_action,
        )?;
        checks::each(
            &format!("agent.policies.{name}.rules"),
            &policy.rules,
            MAX_RULES,
            |field, rule| policy_rule(agent, field, rule),
        )?;
    }
    checks::each("agent.input_guardrails", &agent.input_guardrails, MAX_RULES, guardrail)?;
    checks::each("agent.output_guardrails", &agent.output_guardrails, MAX_RULES, guardrail)?;
    checks::each("agent.steering_rules", &agent.steering_rules, MAX_RULES, steering_rule)?;
    checks::each("agent.hooks", &agent.hooks, MAX_HOOKS, |field, it| hook(agent, field, it))?;
    checks::unique_names("agent.hooks", agent.hooks.iter().map(|hook| &hook.name))
}

fn limits(limits: Limits) -> Checked {
    for (name, value, range) in [
        ("max_steps", limits.max_steps, 1..=100_000),
        ("max_tool_calls", limits.max_tool_calls, 1..=1_000_000),
        ("max_model_retries", limits.max_model_retries, 0..=100),
        ("max_tool_result_characters", limits.max_tool_result_characters, 100..=500_000),
        ("max_repeats", limits.max_repeats, 2..=10),
        ("max_follow_ups", limits.max_follow_ups, 0..=10),
        ("max_output_retries", limits.max_output_retries, 0..=100),
        ("max_thread_depth", limits.max_thread_depth, 0..=8),
        ("max_threads", limits.max_threads, 0..=100),
    ] {
        checks::within(&format!("agent.limits.{name}"), value, range)?;
    }
    checks::within("agent.limits.max_total_tokens", limits.max_total_tokens, 1..=i64::MAX)?;
    checks::within("agent.limits.max_cost", limits.max_cost, 1e-6..=1e12)?;
    checks::duration("agent.limits.turn_timeout", limits.turn_timeout, 30 * DAY)?;
    checks::duration("agent.limits.thread_timeout", limits.thread_timeout, 30 * DAY)?;
    checks::duration("agent.limits.command_timeout", limits.command_timeout, DAY)?;
    checks::duration("agent.limits.cell_yield_time", limits.cell_yield_time, DAY)
}

fn policy_rule(agent: &Agent, field: &str, rule: &PolicyRule) -> Checked {
    tool_pattern(agent, &format!("{field}.tool"), &rule.tool)?;
    if !rule.argument.is_empty() {
        argument(&format!("{field}.argument"), &rule.tool, &rule.argument)?;
    }
    pattern(field, &rule.pattern)?;
    match checks::known(&format!("{field}.action"), rule.action)? {
        PolicyAction::Unspecified => {
            Err(invalid(format!("{field}.action"), "is missing; use allow, ask or deny"))
        }
        PolicyAction::Allow | PolicyAction::Ask | PolicyAction::Deny => Ok(()),
    }
}

fn guardrail(field: &str, guardrail: &Guardrail) -> Checked {
    if guardrail.pattern.is_empty() {
        return Err(invalid(format!("{field}.pattern"), "is empty, and would match everything"));
    }
    pattern(field, &guardrail.pattern)
}

fn pattern(parent: &str, pattern: &str) -> Checked {
    let field = format!("{parent}.pattern");
    checks::size(&field, pattern.len(), MAX_PATTERN_BYTES)?;
    patterns::regex(pattern).map(drop).map_err(|error| invalid(field, error))
}

fn steering_rule(field: &str, rule: &SteeringRule) -> Checked {
    checks::message_text(&format!("{field}.text"), &rule.text)?;
    match rule.condition {
        Some(Condition::ConsecutiveErrors(count)) => {
            checks::within(&format!("{field}.consecutive_errors"), Some(count), 1..=10_000)
        }
        Some(Condition::BudgetShare(share)) => {
            checks::within(&format!("{field}.budget_share"), Some(share), 0.0..=1.0)
        }
        None => Err(invalid(field, "needs consecutive_errors or budget_share")),
    }
}

fn hook(agent: &Agent, field: &str, hook: &Hook) -> Checked {
    checks::id(&format!("{field}.name"), &hook.name)?;
    checks::http_url(&format!("{field}.url"), &hook.url)?;
    tool_pattern(agent, &format!("{field}.tool"), &hook.tool)?;
    checks::duration(&format!("{field}.timeout"), hook.timeout, MAX_HOOK_TIME)?;
    let is_point = |point: &i32| {
        HookPoint::try_from(*point).is_ok_and(|point| point != HookPoint::Unspecified)
    };
    if hook.points.is_empty() || !hook.points.iter().all(is_point) {
        return Err(invalid(
            format!("{field}.points"),
            "must list when to call the hook, such as HOOK_POINT_BEFORE_TOOL",
        ));
    }
    Ok(())
}
