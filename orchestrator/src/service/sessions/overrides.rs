//! A session's own changes to its agent.
//!
//! Admins decide what an agent can reach and what checks it. So the role `run` may change only what
//! a message could change too, or what takes a right away. Every other field has to stay the same,
//! which also covers fields that are added later.

use berth_api::v1::{Agent, Policy, PolicyAction, PolicyRule, ToolOverride};
use berth_machine::features::guardrails::inbound;
use berth_machine::{built_in_tool, built_in_tools};
use prost::Message;

use crate::service::checks::{self, Checked};
use crate::service::definitions::{self, Versioned};
use crate::service::error::invalid;
use crate::service::{Error, Result, Service};
use crate::skills::MAX_MERGED_BYTES;

/// The agent that a new session uses in place of `saved`.
pub fn replace(service: &Service, saved: &Agent, wanted: &Agent, is_admin: bool) -> Result<Agent> {
    if ![&saved.agent_id, ""].contains(&wanted.agent_id.as_str()) {
        let problem =
            format!("is {:?}, and the saved agent is {:?}", wanted.agent_id, saved.agent_id);
        return Err(invalid("agent.agent_id", problem).into());
    }
    let Agent { agent_id, version, update_time, .. } = saved.clone();
    let agent = Agent { agent_id, version, update_time, ..wanted.clone() };
    checks::size("agent", agent.encoded_len(), definitions::MAX_BYTES)?;
    agent.check(service)?;
    if !is_admin {
        check_is_within(&agent, saved)?;
    }
    Ok(agent)
}

/// Checks an agent that already has the tools of its packs.
pub fn check_merged(service: &Service, agent: &Agent) -> Checked {
    checks::size("agent", agent.encoded_len(), MAX_MERGED_BYTES)?;
    Agent { pack_ids: Vec::new(), ..agent.clone() }.check(service)
}

pub fn screen(agent: &mut Agent, before: &Agent) -> Result<()> {
    inbound::screen_agent(agent, before).map_err(|it| Error::PolicyViolation(it.to_string()))
}

/// `agent`, with the fields of `other` that say which tools it has and when they may run.
pub fn with_tools_of(agent: &Agent, other: &Agent) -> Agent {
    let Agent { toolset, client_tools, mcp_servers, policies, .. } = other.clone();
    Agent { toolset, client_tools, mcp_servers, policies, ..agent.clone() }
}

/// Fails if `agent` has a right that `allowed` lacks.
pub fn check_is_within(agent: &Agent, allowed: &Agent) -> Result<()> {
    let Agent { model, system_prompt, skills, .. } = agent.clone();
    let excess =
        if *agent != (Agent { model, system_prompt, skills, ..with_tools_of(allowed, agent) }) {
            Some("it changes more than the model, system prompt, skills and tools".into())
        } else {
            added_server(agent, allowed)
                .or_else(|| freed_tool(agent, allowed))
                .or_else(|| laxer_policy(agent, allowed))
        };
    excess.map_or(Ok(()), |what| Err(Error::AgentTooWide(what)))
}

fn added_server(agent: &Agent, allowed: &Agent) -> Option<String> {
    let server = agent.mcp_servers.iter().find(|server| !allowed.mcp_servers.contains(server))?;
    Some(format!("it adds or changes the MCP server {:?}", server.name))
}

fn freed_tool(agent: &Agent, allowed: &Agent) -> Option<String> {
    let overridden = overrides(agent).iter().chain(overrides(allowed)).map(|it| it.name.as_str());
    let mut names = built_in_tools().iter().map(|tool| tool.name()).chain(overridden);
    names.find_map(|name| {
        let settings = |agent| ToolOverride {
            name: String::new(),
            enabled: None,
            ..override_of(agent, name).cloned().unwrap_or_default()
        };
        if is_off(agent, name) || is_client_tool(agent, name) {
            None
        } else if is_off(allowed, name) {
            Some(format!("it turns on the tool {name}"))
        } else {
            (settings(agent) != settings(allowed))
                .then(|| format!("it changes the settings of the tool {name}"))
        }
    })
}

/// Whether the agent certainly lacks the tool, or every tool that the pattern matches.
fn is_off(agent: &Agent, name: &str) -> bool {
    if override_of(agent, name).is_some_and(|it| it.enabled == Some(false)) && !name.contains('*') {
        return true;
    }
    // A pack may add any tool that is not turned off by name.
    if !agent.pack_ids.is_empty() {
        return false;
    }
    match (built_in_tool(name), name.split_once("__")) {
        (Some(tool), _) => !tool.is_enabled_by(agent.toolset.as_ref()),
        (None, Some((server, _))) if !server.contains('*') => {
            agent.mcp_servers.iter().all(|it| it.name != server) && !is_client_tool(agent, name)
        }
        (None, _) => !name.is_empty() && !name.contains('*') && !is_client_tool(agent, name),
    }
}

/// One that could not be mistaken for an MCP server's.
fn is_client_tool(agent: &Agent, name: &str) -> bool {
    !name.contains("__") && agent.client_tools.iter().any(|tool| tool.name == name)
}

fn overrides(agent: &Agent) -> &[ToolOverride] {
    agent.toolset.as_ref().map_or(&[], |toolset| &toolset.overrides)
}

fn override_of<'a>(agent: &'a Agent, name: &str) -> Option<&'a ToolOverride> {
    overrides(agent).iter().find(|chosen| chosen.name == name)
}

fn laxer_policy(agent: &Agent, allowed: &Agent) -> Option<String> {
    if allowed.policies.is_empty() {
        return None;
    }
    if let Some(name) = agent.policies.keys().find(|name| !allowed.policies.contains_key(*name)) {
        return Some(format!("it adds the policy profile {name:?}"));
    }
    let none = Policy::default();
    let (name, _) = allowed.policies.iter().find(|(name, old)| {
        !is_as_strict(agent, agent.policies.get(*name).unwrap_or(&none), old)
    })?;
    Some(format!("it removes a rule of the policy {name:?}, or allows more than its default"))
}

/// The strictest rule that matches a call decides it, and the default if none does.
fn is_as_strict(agent: &Agent, new: &Policy, old: &Policy) -> bool {
    let rank = |action: PolicyAction| action.max(PolicyAction::Allow);
    let covers = |it: &PolicyRule, rule: &PolicyRule| {
        (&it.tool, &it.argument, &it.pattern) == (&rule.tool, &rule.argument, &rule.pattern)
            && it.action() >= rule.action()
    };
    let is_kept = |rule: &PolicyRule| {
        rule.action() == PolicyAction::Allow
            || new.rules.iter().any(|it| covers(it, rule))
            || is_off(agent, &rule.tool)
    };
    let is_no_exception = |rule: &PolicyRule| {
        rule.action() >= rank(old.default_action())
            || old.rules.contains(rule)
            || is_off(agent, &rule.tool)
    };
    rank(new.default_action()) >= rank(old.default_action())
        && old.rules.iter().all(is_kept)
        && new.rules.iter().all(is_no_exception)
}
