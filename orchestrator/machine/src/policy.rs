//! The session's policy profile, and those of the sessions above it, as a tool gate.

use berth_api::v1::{Policy, PolicyAction, PolicyRule};
use serde_json::Value;

use crate::calls::OpenCall;
use crate::seams::Verdict;
use crate::turn::Turn;
use crate::{State, patterns};

fn profile(state: &State) -> &str {
    Some(state.created.policy.as_str()).filter(|name| !name.is_empty()).unwrap_or("default")
}

/// Every policy that the session must keep.
pub fn binding(state: &State) -> impl Iterator<Item = &Policy> {
    let inherited = state.created.parent.iter().flat_map(|parent| &parent.policies);
    inherited.chain(state.agent.policies.get(profile(state)))
}

pub fn gate(state: &State, _: &Turn, open: &OpenCall, arguments_json: &str) -> Verdict {
    let whose = match state.created.parent {
        Some(_) => "your policy".into(),
        None => format!("the policy {:?}", profile(state)),
    };
    Verdict::strictest(binding(state).map(|policy| judge(policy, &whose, open, arguments_json)))
}

fn judge(policy: &Policy, whose: &str, open: &OpenCall, arguments_json: &str) -> Verdict {
    let (name, arguments) =
        (&open.call.name, serde_json::from_str(arguments_json).unwrap_or_default());
    let strictest = policy
        .rules
        .iter()
        .rev()
        .filter(|rule| matches(rule, name, &arguments))
        .max_by_key(|rule| rule.action());
    let reason = |verb| {
        let given = strictest.map(|rule| rule.reason.clone()).filter(|reason| !reason.is_empty());
        given.unwrap_or_else(|| format!("{whose} {verb} this call to {name}"))
    };
    match strictest.map_or(policy.default_action(), PolicyRule::action) {
        PolicyAction::Unspecified | PolicyAction::Allow => Verdict::Allow,
        PolicyAction::Ask => Verdict::Ask(reason("asks before")),
        PolicyAction::Deny => Verdict::Deny(reason("forbids")),
    }
}

fn matches(rule: &PolicyRule, name: &str, arguments: &Value) -> bool {
    if !patterns::names(&rule.tool, name) {
        return false;
    }
    let subject = if rule.argument.is_empty() { arguments } else { &arguments[&rule.argument] };
    // A pattern that no longer compiles must not let anything through.
    rule.pattern.is_empty()
        || patterns::regex(&rule.pattern)
            .map_or(rule.action() != PolicyAction::Allow, |pattern| contains(subject, &pattern))
}

/// Looks at values rather than their JSON, in which an escape could hide a match.
fn contains(value: &Value, pattern: &regex::Regex) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => pattern.is_match(text),
        Value::Array(items) => items.iter().any(|item| contains(item, pattern)),
        Value::Object(fields) => fields.values().any(|field| contains(field, pattern)),
        Value::Bool(_) | Value::Number(_) => pattern.is_match(&value.to_string()),
    }
}
