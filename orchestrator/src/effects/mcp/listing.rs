//! Asks a server what it offers, within fixed limits. Each tool is parsed alone, so that a malformed
//! one costs only itself. Every schema returned is one that Berth can validate arguments against.

use berth_api::v1::{McpListingFinished, McpTool, ToolDefinition};
use berth_machine::patterns;
use prost::Message;
use rmcp::ServiceError;
use rmcp::model::{ClientRequest, ListToolsRequest, PaginatedRequestParams};
use serde_json::Value;

use super::{Link, ServerError, tool_pages};

pub const MAX_TOOLS: usize = 256;
pub const MAX_BYTES: usize = 1 << 20;
pub const MAX_PAGES: usize = 256;
const MAX_QUOTED_BYTES: usize = 200;

/// Each message follows the tool's name.
#[derive(Debug, thiserror::Error)]
enum Malformed {
    #[error("has no name")]
    Nameless,
    #[error("has no object as its inputSchema")]
    NoSchema,
    #[error("takes over {} MiB to describe", MAX_BYTES >> 20)]
    TooLarge,
    #[error("has an invalid x-mcp-header")]
    Header,
}

pub async fn of(link: &Link) -> Result<McpListingFinished, ServerError> {
    let info = link.peer().peer_info().expect("the handshake has set it");
    let mut listing = McpListingFinished {
        protocol_version: info.protocol_version.as_str().into(),
        instructions: info.instructions.clone().unwrap_or_default(),
        has_resources: info.capabilities.resources.is_some(),
        ..Default::default()
    };
    let mut cursor = None;
    for _ in 0..MAX_PAGES {
        let params = PaginatedRequestParams::default().with_cursor(cursor);
        let request = ClientRequest::ListToolsRequest(ListToolsRequest::with_param(params));
        let page = match link.request(request).await {
            Ok(page) => page,
            // It is asked even so, since some servers have tools that they do not declare.
            Err(ServiceError::McpError(_)) if info.capabilities.tools.is_none() => {
                return Ok(listing);
            }
            Err(error) => return Err(link.explain(&error)),
        };
        add_page(&mut listing, &page)?;
        cursor = page["nextCursor"].as_str().filter(|next| !next.is_empty()).map(String::from);
        if cursor.is_none() {
            return Ok(listing);
        }
    }
    Err(ServerError::TooManyPages)
}

fn add_page(listing: &mut McpListingFinished, page: &Value) -> Result<(), ServerError> {
    let McpListingFinished { tools, problems, .. } = listing;
    for tool in tool_pages::listed(page).ok_or(ServerError::NoToolList)? {
        let position = tools.len() + problems.len() + 1;
        if position > MAX_TOOLS {
            return Err(ServerError::TooManyTools);
        }
        let converted = match convert(tool) {
            Ok(_) if tool_pages::was_dropped(page, &tool["name"]) => Err(Malformed::Header),
            other => other,
        };
        match (converted, tool["name"].as_str()) {
            (Ok(tool), _) => tools.push(tool),
            (Err(problem), Some(name)) if name.len() <= MAX_QUOTED_BYTES => {
                problems.push(format!("the tool {name:?} {problem}"))
            }
            (Err(problem), _) => problems.push(format!("tool number {position} {problem}")),
        }
    }
    if tools.iter().map(Message::encoded_len).sum::<usize>() > MAX_BYTES {
        return Err(ServerError::ToolsTooLarge);
    }
    Ok(())
}

fn convert(tool: &Value) -> Result<McpTool, Malformed> {
    let name = tool["name"].as_str().filter(|name| !name.is_empty()).ok_or(Malformed::Nameless)?;
    let mut description = tool["description"].as_str().unwrap_or_default().to_owned();
    let mut schema = tool["inputSchema"].as_object().ok_or(Malformed::NoSchema)?.clone();
    schema.insert("type".into(), "object".into());
    let mut input_schema_json = Value::Object(schema).to_string();
    // An unusable schema still guides the model as part of the description, and the server checks
    // the arguments itself.
    if input_schema_json.len() > MAX_BYTES || patterns::schema(&input_schema_json).is_err() {
        description += &format!("\nArguments: {input_schema_json}");
        input_schema_json = r#"{"type":"object","properties":{}}"#.into();
    }
    let tool = McpTool {
        definition: Some(ToolDefinition { name: name.into(), description, input_schema_json }),
        read_only: tool["annotations"]["readOnlyHint"] == true,
        ..Default::default()
    };
    if tool.encoded_len() > MAX_BYTES { Err(Malformed::TooLarge) } else { Ok(tool) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn definition(schema: &Value) -> ToolDefinition {
        let tool = json!({ "name": "t", "description": "Does.", "inputSchema": schema });
        convert(&tool).unwrap().definition.unwrap()
    }

    #[test]
    fn an_invalid_schema_moves_to_the_description() {
        assert_eq!(definition(&json!({})).input_schema_json, r#"{"type":"object"}"#);
        for schema in [json!({ "required": "id" }), json!({ "properties": ["id"] })] {
            let ToolDefinition { description, input_schema_json, .. } = definition(&schema);
            assert!(description.starts_with("Does.\nArguments: ") && description.contains("id"));
            assert_eq!(input_schema_json, r#"{"type":"object","properties":{}}"#);
        }
    }

    #[test]
    fn a_malformed_tool_costs_only_itself() {
        let page = json!({ "tools": [
            null,
            { "name": 7, "inputSchema": {} },
            { "name": "bare" },
            { "name": "text", "inputSchema": "{}" },
            { "name": "huge", "inputSchema": {}, "description": "x".repeat(MAX_BYTES) },
            { "name": "odd", "inputSchema": {}, "description": 1, "annotations": { "readOnlyHint": "yes" } },
        ]});
        let mut listing = McpListingFinished::default();
        add_page(&mut listing, &page).unwrap();
        assert_eq!(
            listing.problems,
            [
                "tool number 1 has no name",
                "tool number 2 has no name",
                r#"the tool "bare" has no object as its inputSchema"#,
                r#"the tool "text" has no object as its inputSchema"#,
                r#"the tool "huge" takes over 1 MiB to describe"#,
            ]
        );
        assert!(matches!(&listing.tools[..], [McpTool { read_only: false, .. }]));
    }
}
