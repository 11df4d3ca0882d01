//! Which changes to an agent the role `run` may make.
//!
//! Admins decide what an agent can reach and what checks it. So that role may change only what a
//! message could change too, or what takes a right away. Every other field has to stay the same,
//! which also covers fields that are added later. Where in doubt, a change is refused.

use berth_api::v1::{Agent, McpServer, Policy, PolicyAction, PolicyRule, ToolOverride};
use berth_machine::{built_in_tool, built_in_tools};

use super::with_tools_of;
use crate::service::{Error, Result};

/// How freely a tool can be called, from the least.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Access {
    Off,
    Approved,
    Free,
}

impl Access {
    fn new(is_enabled: bool, requires_approval: bool) -> Self {
        match (is_enabled, requires_approval) {
            (false, _) => Self::Off,
            (true, true) => Self::Approved,
            (true, false) => Self::Free,
        }
    }

    /// For a tool of this server.
    fn on(server: &McpServer, chosen: Option<&ToolOverride>) -> Self {
        let is_enabled = chosen.and_then(|it| it.enabled).or(server.default_enabled);
        let asks = chosen.and_then(|it| it.requires_approval);
        Self::new(is_enabled.unwrap_or(true), asks.unwrap_or(server.default_requires_approval))
    }
}

/// Fails if `agent` has a right that `allowed` lacks.
pub fn check_is_within(agent: &Agent, allowed: &Agent) -> Result<()> {
    let Agent { model, model_alias, system_prompt, skills, client_tools, .. } = agent.clone();
    let basic =
        Agent { model, model_alias, system_prompt, skills, client_tools, ..allowed.clone() };
    let excess = if *agent == basic {
        None
    } else if *agent != with_tools_of(&basic, agent) {
        Some("it changes more than the model, system prompt, skills and tools".into())
    } else if allowed.roster.is_some() {
        // Members have their own settings for a tool that their coordinator lacks.
        Some("it changes the tools of an agent that has a roster".into())
    } else {
        freed_server(agent, allowed)
            .or_else(|| freed_tool(agent, allowed))
            .or_else(|| freed_pack(agent, allowed))
            .or_else(|| laxer_policy(agent, allowed))
    };
    excess.map_or(Ok(()), |what| Err(Error::AgentTooWide(what)))
}

fn freed_server(agent: &Agent, allowed: &Agent) -> Option<String> {
    let address = |server: &McpServer| McpServer {
        default_enabled: None,
        default_requires_approval: false,
        ..server.clone()
    };
    let is_within = |new: &McpServer, old: &McpServer| {
        address(new) == address(old) && Access::on(new, None) <= Access::on(old, None)
    };
    let is_new = |new: &&McpServer| !allowed.mcp_servers.iter().any(|old| is_within(new, old));
    let is_dropped = |old: &&McpServer| agent.mcp_servers.iter().all(|new| new.name != old.name);
    let mut changed = agent.mcp_servers.iter().find(is_new);
    // A pack's server of the same name would take the place of one that is removed.
    if !agent.pack_ids.is_empty() {
        changed = changed.or_else(|| allowed.mcp_servers.iter().find(is_dropped));
    }
    Some(format!("it adds, changes or opens up the MCP server {:?}", changed?.name))
}

fn freed_tool(agent: &Agent, allowed: &Agent) -> Option<String> {
    let overridden = overrides(agent).iter().chain(overrides(allowed)).map(|it| it.name.as_str());
    let mut names = built_in_tools().iter().map(|tool| tool.name()).chain(overridden);
    names.find_map(|name| {
        let new = access(agent, name);
        if new == Access::Off || (is_client_tool(agent, name) && !is_client_tool(allowed, name)) {
            return None;
        }
        let mut old_names = [name].into_iter().chain(other_spellings(allowed, name));
        old_names.find_map(|old_name| match access(allowed, old_name) {
            Access::Off => Some(format!("it may turn on the tool {name}")),
            old if new > old => Some(format!("it lets the tool {name} run without approval")),
            _ if settings(agent, name) != settings(allowed, old_name) => {
                Some(format!("it changes the settings of the tool {name}"))
            }
            _ => None,
        })
    })
}

/// A pack adds its tools later, and those must meet the settings that were meant for them.
fn freed_pack(agent: &Agent, allowed: &Agent) -> Option<String> {
    let asks = |it: &Agent| it.toolset.iter().any(|set| set.default_requires_approval());
    let is_kept = overrides(allowed).iter().all(|old| overrides(agent).contains(old));
    let is_freed = !agent.pack_ids.is_empty() && (!is_kept || (asks(allowed) && !asks(agent)));
    is_freed.then(|| "it drops a tool's settings from an agent that has packs".into())
}

/// An MCP tool has several names, so a new override may replace any that its server had.
fn other_spellings<'a>(allowed: &'a Agent, name: &str) -> Vec<&'a str> {
    let Some((server, _)) = name.split_once("__") else { return Vec::new() };
    if override_of(allowed, name).is_some() {
        return Vec::new();
    }
    let names = overrides(allowed).iter().map(|it| it.name.as_str());
    names.filter(|other| other.split_once("__").is_some_and(|it| it.0 == server)).collect()
}

fn access(agent: &Agent, name: &str) -> Access {
    let (toolset, chosen) = (agent.toolset.as_ref(), override_of(agent, name));
    if let Some(tool) = built_in_tool(name) {
        return Access::new(tool.is_enabled_by(toolset), tool.requires_approval_under(toolset));
    }
    if let Some(server) = server_of(agent, name) {
        return Access::on(server, chosen);
    }
    let may_exist = is_client_tool(agent, name) || !agent.pack_ids.is_empty();
    let is_enabled = may_exist && chosen.is_none_or(|it| it.enabled != Some(false));
    Access::new(is_enabled, chosen.is_some_and(|it| it.requires_approval()))
}

/// Its pins, caps and whatever else an override may hold.
fn settings(agent: &Agent, name: &str) -> ToolOverride {
    let chosen = override_of(agent, name).cloned().unwrap_or_default();
    ToolOverride { name: String::new(), enabled: None, requires_approval: None, ..chosen }
}

fn server_of<'a>(agent: &'a Agent, name: &str) -> Option<&'a McpServer> {
    let (server, _) = name.split_once("__")?;
    agent.mcp_servers.iter().find(|it| it.name == server)
}

/// One that cannot be mistaken for an MCP server's.
fn is_client_tool(agent: &Agent, name: &str) -> bool {
    let is_plain =
        !name.contains("__") || (server_of(agent, name).is_none() && agent.pack_ids.is_empty());
    is_plain && agent.client_tools.iter().any(|tool| tool.name == name)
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
    let (name, _) = allowed
        .policies
        .iter()
        .find(|(name, old)| !agent.policies.get(*name).is_some_and(|new| is_as_strict(new, old)))?;
    Some(format!("it makes the policy {name:?} laxer"))
}

/// The strictest rule that matches a call decides it, and the default if none does.
fn is_as_strict(new: &Policy, old: &Policy) -> bool {
    let default = |policy: &Policy| policy.default_action().max(PolicyAction::Allow);
    let covers = |it: &PolicyRule, rule: &PolicyRule| {
        (&it.tool, &it.argument, &it.pattern) == (&rule.tool, &rule.argument, &rule.pattern)
            && it.action() >= rule.action()
    };
    let is_kept = |rule: &PolicyRule| {
        rule.action() == PolicyAction::Allow || new.rules.iter().any(|it| covers(it, rule))
    };
    let is_no_exception =
        |rule: &PolicyRule| rule.action() >= default(old) || old.rules.contains(rule);
    default(new) >= default(old)
        && old.rules.iter().all(is_kept)
        && new.rules.iter().all(is_no_exception)
}
