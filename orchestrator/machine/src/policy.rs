//! The session's policy profile, and those of the sessions above it, as a tool gate.

use berth_api::v1::{Agent, Policy, PolicyAction, PolicyRule, SessionCreated};
use serde_json::Value;

use crate::calls::OpenCall;
use crate::seams::Verdict;
use crate::turn::Turn;
use crate::{State, patterns};

const DEFAULT: &str = "default";

fn profile(state: &State) -> &str {
    Some(state.created.policy.as_str()).filter(|name| !name.is_empty()).unwrap_or(DEFAULT)
}

/// Whether a session of `agent` may use the profile `name`, which is empty if it names none.
pub fn check_profile(agent: &Agent, name: &str) -> Result<(), String> {
    let profiles = &agent.policies;
    let wanted = if name.is_empty() { DEFAULT } else { name };
    if profiles.contains_key(wanted) || (profiles.is_empty() && wanted == DEFAULT) {
        return Ok(());
    }
    let (agent_id, names) = (&agent.agent_id, profiles.keys());
    Err(if profiles.is_empty() {
        format!("the agent {agent_id:?} has no profile {wanted:?}, nor any other; name none")
    } else {
        format!("the agent {agent_id:?} has no profile {wanted:?}; name one of {names:?}")
    })
}

/// Gives the sub-agent `child`, which is a saved agent, its profile. `scope` is the `tools` argument
/// of its spawn, and `is_known` says whether that means anything to its caller.
pub fn for_named_agent(
    child: &mut SessionCreated,
    scope: &str,
    is_known: bool,
) -> Result<(), String> {
    let Some((agent, parent)) = child.agent.as_ref().zip(child.parent.as_mut()) else {
        return Ok(());
    };
    let profiles = &agent.policies;
    match profiles.get(scope) {
        Some(_) if !profiles.contains_key(DEFAULT) => child.policy = scope.into(),
        // A model may add to the agent's default profile, but not choose a laxer one instead.
        Some(profile) => parent.policies.push(profile.clone()),
        None => check_profile(agent, if is_known { "" } else { scope })
            .map_err(|problem| format!("{problem} as `tools`"))?,
    }
    Ok(())
}

/// Every policy that the session must keep.
pub fn binding(state: &State) -> impl Iterator<Item = &Policy> {
    let inherited = state.created.parent.iter().flat_map(|parent| &parent.policies);
    inherited.chain(state.agent.policies.get(profile(state)))
}

pub fn gate(state: &State, _: &Turn, open: &OpenCall, arguments_json: &str) -> Verdict {
    // No such session can be created, but one may be in the database.
    if let Err(problem) = check_profile(&state.agent, &state.created.policy) {
        return Verdict::Deny(format!(
            "this session may call no tool, since {problem} in a new session"
        ));
    }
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
    use berth_api::v1::content_block::Block;
    use berth_api::v1::event::Kind;
    use berth_api::v1::{ClientTool, Event, ModelCallFinished, ToolCall};
    use serde_json::json;

    use super::*;
    use crate::{Command, Input, Outcome, SendMessage, Time, block};

    /// The events that follow from the model's calling a client tool, under the profile `policy`.
    fn call_under(policy: &str) -> Vec<Event> {
        let agent = Agent {
            policies: [("open".into(), Policy::default())].into(),
            client_tools: vec![ClientTool { name: "lookup".into(), ..Default::default() }],
            ..Default::default()
        };
        let created =
            SessionCreated { agent: Some(agent), policy: policy.into(), ..Default::default() };
        let (mut state, mut log) = (State::new("s"), Vec::new());
        state.record(vec![Kind::SessionCreated(created)], Time(0), &mut log);
        let mut admit = |state: &mut State, input| {
            state.record(state.admit(input).unwrap(), Time(0), &mut log);
            state.run(Time(0), &mut log, |_| true);
        };
        admit(&mut state, Input::Command(Command::Send(SendMessage::default())));
        let call =
            ToolCall { name: "lookup".into(), arguments_json: "{}".into(), ..Default::default() };
        let content = vec![block(Block::ToolCall(call))];
        let reply = Outcome::Replied(ModelCallFinished { content, ..Default::default() });
        let (id, _) = state.pending().pop_first().unwrap();
        admit(&mut state, Input::Outcome(id, reply));
        log
    }

    #[test]
    fn a_stored_session_with_none_of_its_agents_profiles_may_call_nothing() {
        for (policy, runs) in [("", false), ("default", false), ("open", true)] {
            let log = format!("{:?}", call_under(policy));
            assert_eq!(log.contains("ToolCallDeferred"), runs, "{log}");
            assert_eq!(log.contains("may call no tool"), !runs, "{log}");
        }
    }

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
