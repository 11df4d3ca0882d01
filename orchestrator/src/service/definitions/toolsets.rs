//! Checks an agent's tools, and the options with which a turn changes them.

use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{Agent, ClientTool, CodeMode, McpServer, ToolOverride, TurnOptions};
use berth_machine::patterns;
use berth_machine::tools::{Tool, parse_arguments};
use berth_machine::{built_in_tool, built_in_tools};
use rmcp::model::ProtocolVersion;
use serde_json::{Map, Value};

use crate::service::checks::{self, Checked};
use crate::service::error::invalid;

const MAX_TOOLS: usize = 256;
const MAX_MCP_SERVERS: usize = 32;
const MAX_SCHEMA_BYTES: usize = 64 << 10;
const MAX_OPTIONS_BYTES: usize = 512 << 10;

pub fn check_agent(agent: &Agent) -> Checked {
    checks::known::<CodeMode>("agent.code_mode", agent.code_mode)?;
    client_tools("agent.client_tools", &agent.client_tools)?;
    schema("agent.output_schema_json", &agent.output_schema_json)?;
    checks::each("agent.mcp_servers", &agent.mcp_servers, MAX_MCP_SERVERS, mcp_server)?;
    checks::unique_names("agent.mcp_servers", agent.mcp_servers.iter().map(|server| &server.name))?;
    let overrides = agent.toolset.as_ref().map_or(&[][..], |toolset| &toolset.overrides);
    checks::each("agent.toolset.overrides", overrides, MAX_TOOLS, |field, chosen| {
        tool_override(agent, field, chosen)
    })?;
    checks::unique_names("agent.toolset.overrides", overrides.iter().map(|chosen| &chosen.name))
}

pub fn check_options(options: Option<&TurnOptions>) -> Checked {
    let Some(options) = options else { return Ok(()) };
    checks::size("options", prost::Message::encoded_len(options), MAX_OPTIONS_BYTES)?;
    client_tools("options.client_tools", &options.client_tools)?;
    checks::each("options.allowed_tools", &options.allowed_tools, MAX_TOOLS, |field, name| {
        if name.is_empty() {
            Err(invalid(field, "is empty; name a tool"))
        } else {
            name_pattern(field, name)
        }
    })?;
    schema("options.output_schema_json", &options.output_schema_json)
}

/// A tool name in which `*` matches any text.
fn name_pattern(field: &str, pattern: &str) -> Checked {
    if pattern.contains("__") && pattern.contains(['.', '/']) {
        let offered = pattern.replace(['.', '/'], "_");
        return Err(invalid(
            field,
            format!("{pattern:?} matches no tool; did you mean {offered:?}?"),
        ));
    }
    checks::optional_id(field, &pattern.replace('*', "x")).map(drop)
}

/// Checks that a built-in tool has this argument. A rule or limit on one that it lacks would silently
/// do nothing.
pub(super) fn argument(field: &str, tool: &str, name: &str) -> Checked {
    let Some(builtin) = built_in_tool(tool) else { return Ok(()) };
    let schema = parse_arguments(&builtin.definition().input_schema_json).unwrap_or_default();
    let properties = schema.get("properties").and_then(Value::as_object);
    let known = Vec::from_iter(properties.into_iter().flat_map(Map::keys).map(String::as_str));
    if known.contains(&name) {
        return Ok(());
    }
    Err(invalid(field, format!("{tool} has no argument {name:?}; it has {}", known.join(", "))))
}

/// The tools that a rule or hook applies to. An unknown name passes, since a turn may add that tool,
/// unless it differs from a built-in's only by case, like `Bash`.
pub(super) fn tool_pattern(agent: &Agent, field: &str, pattern: &str) -> Checked {
    let is_declared = agent.client_tools.iter().any(|tool| tool.name == pattern);
    match built_in_tool(&pattern.to_lowercase()).map(Tool::name) {
        Some(name) if name != pattern && !is_declared => {
            Err(invalid(field, format!("{pattern:?} matches no tool; did you mean {name:?}?")))
        }
        _ => name_pattern(field, pattern),
    }
}

fn client_tools(field: &str, tools: &[ClientTool]) -> Checked {
    checks::each(field, tools, MAX_TOOLS, |field, tool| {
        checks::id(&format!("{field}.name"), &tool.name)?;
        if built_in_tool(&tool.name).is_some() {
            return Err(invalid(
                format!("{field}.name"),
                format!("{:?} is a built-in tool; choose another name", tool.name),
            ));
        }
        let field = format!("{field}.input_schema_json");
        schema(&field, &tool.input_schema_json)?;
        let describes_object = parse_arguments(&tool.input_schema_json)
            .is_ok_and(|schema| schema.get("type").is_some_and(|kind| kind == "object"));
        if describes_object || tool.input_schema_json.trim().is_empty() {
            Ok(())
        } else {
            Err(invalid(field, r#"must have "type": "object""#))
        }
    })?;
    checks::unique_names(field, tools.iter().map(|tool| &tool.name))
}

fn schema(field: &str, json: &str) -> Checked {
    checks::size(field, json.len(), MAX_SCHEMA_BYTES)?;
    if json.trim().is_empty() {
        Ok(())
    } else {
        patterns::schema(json).map(drop).map_err(|problem| invalid(field, problem))
    }
}

fn mcp_server(field: &str, server: &McpServer) -> Checked {
    // `__` must mark the end of the server's name in those of its tools.
    let is_word = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let is_name = server.name.len() <= 24 && server.name.split('_').all(is_word);
    if !is_name {
        return Err(invalid(
            format!("{field}.name"),
            format!(
                "is {:?}; use 1 to 24 letters, digits and `-`, with single `_` between them",
                server.name
            ),
        ));
    }
    let (version, known) = (&server.protocol_version, ProtocolVersion::KNOWN_VERSIONS);
    let known = Vec::from_iter(known.iter().map(ProtocolVersion::as_str));
    if !version.is_empty() && !known.contains(&version.as_str()) {
        return Err(invalid(
            format!("{field}.protocol_version"),
            format!("is {version:?}; leave it out, or use one of {}", known.join(", ")),
        ));
    }
    match &server.transport {
        Some(Transport::Url(url)) => checks::http_url(&format!("{field}.url"), url),
        Some(Transport::Command(_)) if !server.token_secret.is_empty() => Err(invalid(
            format!("{field}.token_secret"),
            "is for HTTP servers; give a command its secret as a sandbox variable",
        )),
        Some(Transport::Command(command)) if !command.trim().is_empty() => Ok(()),
        _ => Err(invalid(field, "needs a url or a command")),
    }
}

fn tool_override(agent: &Agent, field: &str, chosen: &ToolOverride) -> Checked {
    let name = &chosen.name;
    let is_mcp_tool = name
        .split_once("__")
        .is_some_and(|(server, _)| agent.mcp_servers.iter().any(|known| known.name == server));
    // A pack's tools are known only when a session is created, so the name is checked then.
    if built_in_tool(name).is_none()
        && agent.pack_ids.is_empty()
        && !is_mcp_tool
        && !agent.client_tools.iter().any(|tool| tool.name == *name)
    {
        let names = Vec::from_iter(built_in_tools().iter().map(Tool::name)).join(", ");
        return Err(invalid(
            format!("{field}.name"),
            format!("{name:?} is not a built-in tool ({names}), a client tool or SERVER__TOOL"),
        ));
    }
    let pins = format!("{field}.pinned_arguments_json");
    let pinned = parse_arguments(&chosen.pinned_arguments_json)
        .map_err(|problem| invalid(&pins, problem))?;
    pinned.keys().try_for_each(|pinned| argument(&pins, name, pinned))?;
    for capped in chosen.max_arguments.keys() {
        argument(&format!("{field}.max_arguments.{capped}"), name, capped)?;
    }
    match chosen.max_arguments.iter().find(|(_, cap)| !cap.is_finite()) {
        Some((name, cap)) => {
            Err(invalid(format!("{field}.max_arguments.{name}"), format!("is {cap}; use a number")))
        }
        None => Ok(()),
    }
}
