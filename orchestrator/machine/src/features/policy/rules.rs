//! One policy's rules, compiled, and how they judge a call.

use berth_api::v1::{Policy, PolicyAction, PolicyRule};
use regex::Regex;
use serde_json::Value;

use crate::core::feature::Verdict;
use crate::core::{State, patterns};

pub struct Rules {
    rules: Vec<Rule>,
    default_action: PolicyAction,
}

struct Rule {
    written: PolicyRule,
    /// `None` if the rule covers every call to its tools.
    pattern: Option<Result<Regex, regex::Error>>,
}

impl Rules {
    pub fn new(policy: &Policy) -> Self {
        let rules = policy.rules.iter().cloned().map(Rule::new).collect();
        Self { rules, default_action: policy.default_action() }
    }

    /// The strictest matching rule decides, and of equals the first. `whose` names the policy.
    ///
    /// A call that runs nothing new only waits for or stops what has already been allowed, so only a
    /// rule that names one of its arguments can hold it back.
    pub fn judge(
        &self,
        state: &State,
        whose: &str,
        tool: &str,
        arguments: &Value,
        is_new: bool,
    ) -> Verdict {
        let applies = |rule: &&Rule| is_new || !arguments[&rule.written.argument].is_null();
        let rules = self.rules.iter().rev().filter(applies);
        let rules = rules.filter(|rule| match rule.written.action() {
            PolicyAction::Allow => state.covers_tool(&rule.written.tool, tool),
            _ => state.may_cover_tool(&rule.written.tool, tool),
        });
        let matching = rules.filter(|rule| rule.matches(tool, arguments));
        let default_action = if is_new { self.default_action } else { PolicyAction::Allow };
        let strictest = matching.map(|rule| &rule.written).max_by_key(|rule| rule.action());
        let reason = |verb| match strictest {
            Some(rule) if !rule.reason.is_empty() => rule.reason.clone(),
            _ => format!("{whose} {verb} this call to {tool}"),
        };
        match strictest.map_or(default_action, PolicyRule::action) {
            PolicyAction::Unspecified | PolicyAction::Allow => Verdict::Allow,
            PolicyAction::Ask => Verdict::Ask(reason("asks before")),
            PolicyAction::Deny => Verdict::Deny(reason("forbids")),
        }
    }
}

impl Rule {
    fn new(written: PolicyRule) -> Self {
        let pattern = (!written.pattern.is_empty()).then(|| patterns::regex(&written.pattern));
        Self { written, pattern }
    }

    fn matches(&self, tool: &str, arguments: &Value) -> bool {
        let rule = &self.written;
        let allows = rule.action() == PolicyAction::Allow;
        let pattern = match &self.pattern {
            None => return true,
            // A pattern that no longer compiles must not let anything through.
            Some(Err(_)) => return !allows,
            Some(Ok(pattern)) => pattern,
        };
        let mut values = Vec::new();
        if rule.argument.is_empty() {
            // A command's description is only shown, and a pattern for commands would not fit it.
            let fields = arguments.as_object().into_iter().flatten();
            for (_, value) in fields.filter(|(name, _)| tool != "bash" || *name != "description") {
                collect(value, &mut values);
            }
        } else {
            collect(&arguments[&rule.argument], &mut values);
        }
        // `workdir` does what a `cd` in the command would.
        if let ("bash", "command", Some(folder)) =
            (tool, rule.argument.as_str(), arguments["workdir"].as_str())
            && !folder.is_empty()
        {
            values.push(folder.into());
        }
        // A rule on an argument of `edit` also covers that argument in each of its `edits`.
        if let ("edit", Some(edits)) = (tool, arguments["edits"].as_array()) {
            edits.iter().for_each(|edit| collect(&edit[&rule.argument], &mut values));
        }
        let mut hits = values.iter().map(|value| pattern.is_match(value));
        // One allowed value must not let the other values through.
        if allows { !values.is_empty() && hits.all(|hit| hit) } else { hits.any(|hit| hit) }
    }
}

/// Collects values rather than their JSON, in which an escape could hide a match.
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
        let rule = |action: PolicyAction| {
            let pattern = "^git status$".into();
            Rule::new(PolicyRule { pattern, action: action.into(), ..Default::default() })
        };
        let smuggled = json!({ "command": "rm -rf .", "x": ["git status"] });
        assert!(rule(PolicyAction::Allow).matches("bash", &json!({ "command": "git status" })));
        assert!(!rule(PolicyAction::Allow).matches("bash", &smuggled));
        assert!(!rule(PolicyAction::Allow).matches("bash", &json!({})));
        assert!(rule(PolicyAction::Deny).matches("bash", &smuggled));
    }
}
