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
        || patterns::regex(&rule.pattern).map_or(rule.action() != PolicyAction::Allow, |pattern| {
            let mut values = Vec::new();
            collect(subject, &mut values);
            let mut hits = values.iter().map(|value| pattern.is_match(value));
            // One value that is allowed must not carry the others in.
            match rule.action() {
                PolicyAction::Allow => !values.is_empty() && hits.all(|hit| hit),
                _ => hits.any(|hit| hit),
            }
        })
}

/// Looks at values rather than their JSON, in which an escape could hide a match.
fn collect(value: &Value, values: &mut Vec<String>) {
    match value {
        Value::Null => {}
        Value::String(text) => values.push(text.clone()),
        Value::Array(items) => items.iter().for_each(|item| collect(item, values)),
        Value::Object(fields) => fields.values().for_each(|field| collect(field, values)),
        Value::Bool(_) | Value::Number(_) => values.push(value.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn allowing_takes_every_value_and_denying_takes_one() {
        let rule = |action: PolicyAction| PolicyRule {
            pattern: "^git status$".into(),
            action: action.into(),
            ..Default::default()
        };
        let smuggled = json!({ "command": "rm -rf .", "x": ["git status"] });
        assert!(matches(&rule(PolicyAction::Allow), "bash", &json!({ "command": "git status" })));
        assert!(!matches(&rule(PolicyAction::Allow), "bash", &smuggled));
        assert!(!matches(&rule(PolicyAction::Allow), "bash", &json!({})));
        assert!(matches(&rule(PolicyAction::Deny), "bash", &smuggled));
    }
}
