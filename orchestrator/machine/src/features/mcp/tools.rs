//! A server's tools as the session offers them, with two more if it has resources.

use std::collections::HashSet;

use berth_api::v1::{McpListingFinished, McpServer, ToolDefinition};
use serde_json::json;

use super::listing::own_name;
use super::{McpCall, Operation, Work, names, runs_in_sandbox};
use crate::core::calls::Call;
use crate::core::tools::{Enabled, Handler, Source, Tool};
use crate::core::{State, Turn, effect, limits};

pub fn of(server: &McpServer, listing: &McpListingFinished) -> Vec<Tool> {
    let source = |operation| {
        let listed_version = listing.protocol_version.clone();
        Source::handler(Remote { server: server.clone(), listed_version, operation })
    };
    let offered = |definition, source| Tool {
        enabled: if server.default_enabled == Some(false) {
            Enabled::OnRequest
        } else {
            Enabled::Always
        },
        requires_approval: server.default_requires_approval,
        ..Tool::external(definition, source)
    };
    let mut tools = Vec::new();
    let mut plain_names = HashSet::new();
    let exposed = HashSet::<_>::from_iter(listing.tools.iter().map(|tool| &tool.exposed_name));
    for listed in &listing.tools {
        let plain = names::plain(&server.name, own_name(listed));
        let name = if listed.exposed_name.is_empty() { &plain } else { &listed.exposed_name };
        let definition = listed.definition.clone().unwrap_or_default();
        let source = source(Operation::CallTool {
            name: definition.name.clone(),
            uses_headers: definition.input_schema_json.contains("x-mcp-header"),
        });
        // A rule for a plain name means the tool that has it now, or else the first that had it.
        let was_renamed =
            plain_names.insert(plain.clone()) && *name != plain && !exposed.contains(&plain);
        tools.push(Tool {
            read_only: listed.read_only,
            unhashed_name: (*name != plain)
                .then(|| names::sanitized(&server.name, own_name(listed))),
            former_name: was_renamed.then(|| plain.clone()),
            original_name: Some(format!("{}__{}", server.name, own_name(listed))),
            ..offered(ToolDefinition { name: name.clone(), ..definition }, source)
        });
    }
    if listing.has_resources {
        for (operation, mut definition) in resource_tools(&server.name) {
            let plain = names::plain(&server.name, &definition.name);
            let is_taken = plain_names.contains(&plain);
            definition.name =
                if is_taken { names::hashed(&server.name, &definition.name) } else { plain };
            tools.push(Tool { read_only: true, ..offered(definition, source(operation)) });
        }
    }
    tools
}

fn resource_tools(server: &str) -> [(Operation, ToolDefinition); 2] {
    let define = |name: &str, description, argument: &str, required: &[&str]| {
        let schema = json!({
            "type": "object",
            "properties": { argument: { "type": "string" } },
            "required": required,
            "additionalProperties": false,
        });
        ToolDefinition { name: name.into(), description, input_schema_json: schema.to_string() }
    };
    let list = format!(
        "Lists the resources (documents and data) of the MCP server {server:?}, and its URI templates. Pass `cursor` only to continue a list."
    );
    let read = format!(
        "Reads a resource of the MCP server {server:?}. `uri` comes from its list of resources, from a link in one of its results, or from filling in one of its templates."
    );
    [
        (Operation::ListResources, define("list_resources", list, "cursor", &[])),
        (Operation::ReadResource, define("read_resource", read, "uri", &["uri"])),
    ]
}

struct Remote {
    server: McpServer,
    listed_version: String,
    operation: Operation,
}

impl Handler for Remote {
    fn needs_sandbox(&self) -> bool {
        runs_in_sandbox(&self.server)
    }

    fn work(&self, state: &State, _: &Turn, call: &Call) -> Option<effect::Work> {
        let call = McpCall {
            call_id: call.id().into(),
            name: call.tool.name().into(),
            server: self.server.clone(),
            listed_version: self.listed_version.clone(),
            boot: call.boot().cloned(),
            operation: self.operation.clone(),
            arguments_json: call.exact().ok()?.to_string(),
            exchange: call.open.exchange.clone(),
            read_only: call.tool.read_only,
            is_nested: call.open.parent.is_some(),
            timeout: limits::request_timeout(state),
        };
        Some(Work::Call(call.into()).into())
    }
}
