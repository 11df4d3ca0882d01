//! An agent's `tools` and `mcp_servers`, as clients read them.

use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{Agent, ClientTool, McpServer, ToolOverride, Toolset};
use serde_json::{Map, Value, json};

use super::{TOOLSET, remote_servers};

pub fn render(agent: &Agent) -> Vec<Value> {
    let overrides = agent.toolset.as_ref().map_or(&[][..], |toolset| &toolset.overrides);
    let mut tools = Vec::from_iter(agent.toolset.as_ref().and_then(agent_toolset));
    tools.extend(remote_servers(agent).map(|server| mcp_toolset(server, overrides)));
    tools.extend(agent.client_tools.iter().filter_map(|tool| custom(tool, overrides)));
    tools
}

pub fn render_servers(agent: &Agent) -> Vec<Value> {
    let render = |server: &McpServer| match &server.transport {
        Some(Transport::Url(url)) => {
            Some(json!({ "type": "url", "name": server.name, "url": url }))
        }
        _ => None,
    };
    agent.mcp_servers.iter().filter_map(render).collect()
}

/// The server's name for a tool, if the tool is one of its own.
pub fn own_name<'a>(server: &McpServer, tool: &'a str) -> Option<&'a str> {
    tool.strip_prefix(&server.name)?.strip_prefix("__")
}

#[derive(Clone, Copy)]
struct Config {
    enabled: bool,
    asks: bool,
}

impl Config {
    fn render(self) -> Value {
        json!({ "enabled": self.enabled, "permission_policy": permission(self.asks) })
    }

    /// Renders an override of these defaults.
    fn with(self, name: &str, chosen: &ToolOverride) -> Value {
        let enabled = chosen.enabled.unwrap_or(self.enabled);
        let asks = chosen.requires_approval.unwrap_or(self.asks);
        let mut config = Self { enabled, asks }.render();
        config["name"] = name.into();
        config
    }
}

fn agent_toolset(toolset: &Toolset) -> Option<Value> {
    let defaults = Config {
        enabled: toolset.default_enabled.unwrap_or(true),
        asks: toolset.default_requires_approval(),
    };
    let own = toolset.overrides.iter().filter(|chosen| TOOLSET.contains(&chosen.name.as_str()));
    let configs = Vec::from_iter(own.map(|chosen| {
        let mut config = defaults.with(&chosen.name, chosen);
        config["type"] = json!(chosen.name);
        config
    }));
    // A toolset that only holds other tools' overrides has none of these.
    if !defaults.enabled && toolset.default_requires_approval.is_none() && configs.is_empty() {
        return None;
    }
    Some(
        json!({ "type": "agent_toolset_20260401", "default_config": defaults.render(), "configs": configs }),
    )
}

fn mcp_toolset(server: &McpServer, overrides: &[ToolOverride]) -> Value {
    let defaults = Config {
        enabled: server.default_enabled.unwrap_or(true),
        asks: server.default_requires_approval,
    };
    let config =
        |chosen: &ToolOverride| Some(defaults.with(own_name(server, &chosen.name)?, chosen));
    json!({
        "type": "mcp_toolset",
        "mcp_server_name": server.name,
        "default_config": defaults.render(),
        "configs": Vec::from_iter(overrides.iter().filter_map(config)),
    })
}

/// `None` for a tool that an override has turned off.
fn custom(tool: &ClientTool, overrides: &[ToolOverride]) -> Option<Value> {
    let chosen = overrides.iter().find(|chosen| chosen.name == tool.name);
    if chosen.is_some_and(|chosen| chosen.enabled == Some(false)) {
        return None;
    }
    let mut schema: Map<String, Value> =
        serde_json::from_str(&tool.input_schema_json).unwrap_or_default();
    schema.entry("type").or_insert("object".into());
    let mut object = json!({ "type": "custom", "name": tool.name, "description": tool.description, "input_schema": schema });
    if let Some(asks) = chosen.and_then(|chosen| chosen.requires_approval) {
        object["permission_policy"] = permission(asks);
    }
    Some(object)
}

fn permission(asks: bool) -> Value {
    json!({ "type": if asks { "always_ask" } else { "always_allow" } })
}
