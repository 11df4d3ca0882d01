//! An agent's `tools` and `mcp_servers`, as Berth's toolset, client tools and MCP servers.
//!
//! Each entry of `configs` is an override. Berth's other built-in tools are off unless gRPC has turned
//! them on, and MCP servers that run in the sandbox are neither shown nor changed.

mod params;
mod render;

use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{Agent, ClientTool, McpServer, ToolOverride, Toolset};
use serde_json::Value;

pub use self::params::{McpServerParams, ToolParams};
use self::params::{Permission, asks};
pub use self::render::{render, render_servers};
use crate::edge::managed::{ApiError, Result};

const TOOLSET: [&str; 8] =
    ["bash", "read", "write", "edit", "glob", "grep", "web_fetch", "web_search"];
const PYTHON: &str = "python";
const SPAWN: &str = "spawn_agent";
/// The built-in tools that come with Berth's toolset, and not with this API's.
const EXTRAS: [&str; 3] = [PYTHON, "todo_write", SPAWN];

/// Replaces the lists that are given.
pub fn apply_tools(
    agent: &mut Agent,
    tools: Option<Vec<ToolParams>>,
    mcp_servers: Option<Vec<McpServerParams>>,
) -> Result<()> {
    let former = agent.clone();
    if let Some(servers) = mcp_servers {
        replace_servers(agent, servers);
    }
    let referenced = match tools {
        Some(tools) => replace_tools(agent, &former, tools)?,
        None => remote_servers(&former).map(|server| server.name.clone()).collect(),
    };
    let is_listed = |name: &&String| remote_servers(agent).any(|server| server.name == **name);
    if let Some(name) = referenced.iter().find(|name| !is_listed(name)) {
        let problem = format!("has an mcp_toolset for {name:?}, which is not in mcp_servers");
        return Err(ApiError::invalid("tools", problem));
    }
    match remote_servers(agent).find(|server| !referenced.contains(&server.name)) {
        Some(server) => {
            let problem = format!("has {:?}, which needs an mcp_toolset in tools", server.name);
            Err(ApiError::invalid("mcp_servers", problem))
        }
        None => Ok(()),
    }
}

fn remote_servers(agent: &Agent) -> impl Iterator<Item = &McpServer> {
    agent.mcp_servers.iter().filter(|server| matches!(server.transport, Some(Transport::Url(_))))
}

fn replace_servers(agent: &mut Agent, servers: Vec<McpServerParams>) {
    let mut replaced = Vec::new();
    for McpServerParams::Url { name, url } in servers {
        let mut server =
            remote_servers(agent).find(|it| it.name == name).cloned().unwrap_or_default();
        let transport = Some(Transport::Url(url));
        // A token is meant for the address that it was configured with.
        if server.transport != transport {
            server.token_secret.clear();
        }
        replaced.push(McpServer { name, transport, ..server });
    }
    agent.mcp_servers.retain(|server| !matches!(server.transport, Some(Transport::Url(_))));
    agent.mcp_servers.splice(..0, replaced);
}

/// Returns the names of the MCP servers that have a toolset.
fn replace_tools(agent: &mut Agent, former: &Agent, tools: Vec<ToolParams>) -> Result<Vec<String>> {
    let mut toolset = Toolset { default_enabled: Some(false), ..Default::default() };
    let mut referenced = Vec::new();
    agent.client_tools.clear();
    for (index, tool) in tools.into_iter().enumerate() {
        let repeated =
            || ApiError::invalid(format!("tools[{index}]"), "repeats an earlier toolset");
        match tool {
            ToolParams::AgentToolset { configs, default_config } => {
                if toolset.default_requires_approval.is_some() {
                    return Err(repeated());
                }
                let defaults = default_config.unwrap_or_default();
                toolset.default_enabled = defaults.enabled.or(Some(true));
                toolset.default_requires_approval =
                    asks(defaults.permission_policy)?.or(Some(false));
                for (position, config) in configs.into_iter().flatten().enumerate() {
                    config.check(&format!("tools[{index}].configs[{position}]"))?;
                    toolset.overrides.push(setting(
                        config.name,
                        config.enabled,
                        config.permission_policy,
                    )?);
                }
            }
            ToolParams::McpToolset { mcp_server_name: name, configs, default_config } => {
                if referenced.contains(&name) {
                    return Err(repeated());
                }
                let defaults = default_config.unwrap_or_default();
                if let Some(server) = agent.mcp_servers.iter_mut().find(|it| it.name == name) {
                    server.default_enabled = defaults.enabled;
                    server.default_requires_approval =
                        asks(defaults.permission_policy)?.unwrap_or(true);
                }
                for config in configs.into_iter().flatten() {
                    let tool = format!("{name}__{}", config.name);
                    toolset.overrides.push(setting(
                        tool,
                        config.enabled,
                        config.permission_policy,
                    )?);
                }
                referenced.push(name);
            }
            ToolParams::Custom { name, description, input_schema, permission_policy } => {
                if permission_policy.is_some() {
                    toolset.overrides.push(setting(name.clone(), None, permission_policy)?);
                }
                let input_schema_json = Value::Object(input_schema).to_string();
                agent.client_tools.push(ClientTool { name, description, input_schema_json });
            }
        }
    }
    keep_native_settings(agent, former, &mut toolset);
    agent.toolset = Some(toolset);
    Ok(referenced)
}

fn setting(
    name: String,
    enabled: Option<bool>,
    policy: Option<Permission>,
) -> Result<ToolOverride> {
    Ok(ToolOverride { name, enabled, requires_approval: asks(policy)?, ..Default::default() })
}

/// Carries over what this API cannot express.
fn keep_native_settings(agent: &Agent, former: &Agent, toolset: &mut Toolset) {
    let shows = |agent: &Agent, name: &str| {
        TOOLSET.contains(&name)
            || agent.client_tools.iter().any(|tool| tool.name == name)
            || remote_servers(agent).any(|server| render::own_name(server, name).is_some())
    };
    let none = Toolset { default_enabled: Some(false), ..Default::default() };
    let old = former.toolset.as_ref().unwrap_or(&none);
    for kept in &old.overrides {
        let has_native = kept.ends_turn
            || !kept.pinned_arguments_json.is_empty()
            || !kept.max_arguments.is_empty();
        if !shows(former, &kept.name) {
            *entry(toolset, &kept.name) = kept.clone();
        } else if has_native && shows(agent, &kept.name) {
            let own = entry(toolset, &kept.name);
            *own = ToolOverride {
                enabled: own.enabled,
                requires_approval: own.requires_approval,
                ..kept.clone()
            };
        }
    }
    // A cell can do whatever these tools can, so it must not be a way around their settings.
    let is_open = TOOLSET.iter().all(|name| resolved(toolset, name) == (true, false));
    for name in EXTRAS {
        let (was_enabled, asked) = resolved(old, name);
        let own = entry(toolset, name);
        own.enabled = Some(was_enabled && (is_open || name != PYTHON));
        own.requires_approval = Some(asked);
    }
}

/// Whether a built-in tool is enabled, and whether it requires approval.
fn resolved(toolset: &Toolset, name: &str) -> (bool, bool) {
    let own = toolset.overrides.iter().find(|chosen| chosen.name == name);
    let enabled = own.and_then(|it| it.enabled).or(toolset.default_enabled);
    let asks = own.and_then(|it| it.requires_approval).or(toolset.default_requires_approval);
    (enabled.unwrap_or(true), asks.unwrap_or(false))
}

/// The override for a tool, which is added if there is none.
fn entry<'a>(toolset: &'a mut Toolset, name: &str) -> &'a mut ToolOverride {
    let overrides = &mut toolset.overrides;
    let index = overrides.iter().position(|chosen| chosen.name == name).unwrap_or_else(|| {
        overrides.push(ToolOverride { name: name.into(), ..Default::default() });
        overrides.len() - 1
    });
    &mut overrides[index]
}

pub fn set_spawning(agent: &mut Agent, enabled: bool) {
    let none = || Toolset { default_enabled: Some(false), ..Default::default() };
    let spawn = entry(agent.toolset.get_or_insert_with(none), SPAWN);
    spawn.enabled = Some(enabled);
    // Each member has the model that it was saved with.
    if spawn.pinned_arguments_json.is_empty() {
        spawn.pinned_arguments_json = r#"{"model":""}"#.into();
    }
}

/// Where each client tool is in the request.
pub fn field_names(tools: &[ToolParams]) -> Vec<(String, String)> {
    let custom =
        (0..tools.len()).filter(|index| matches!(tools[*index], ToolParams::Custom { .. }));
    let names = custom.enumerate().flat_map(|(ours, theirs)| {
        let (ours, theirs) = (format!("agent.client_tools[{ours}]"), format!("tools[{theirs}]"));
        [(format!("{ours}.input_schema_json"), format!("{theirs}.input_schema")), (ours, theirs)]
    });
    names.collect()
}
