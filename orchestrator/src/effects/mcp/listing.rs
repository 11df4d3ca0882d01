//! Lists a server's tools, within fixed limits. Every schema returned is one that Berth can
//! validate arguments against.

use berth_api::v1::{McpTool, ToolDefinition};
use berth_machine::patterns;
use prost::Message;
use rmcp::model::{PaginatedRequestParams, Tool};
use serde_json::Value;

use super::{Link, ServerError};

pub const MAX_TOOLS: usize = 256;
pub const MAX_BYTES: usize = 1 << 20;
pub const MAX_PAGES: usize = 256;

pub async fn tools(link: &Link) -> Result<Vec<McpTool>, ServerError> {
    let (mut tools, mut cursor) = (Vec::new(), None);
    for _ in 0..MAX_PAGES {
        let request = PaginatedRequestParams::default().with_cursor(cursor);
        let page = link.peer().list_tools(Some(request)).await;
        let page = page.map_err(|error| link.explain(&error))?;
        tools.extend(page.tools.into_iter().take(MAX_TOOLS + 1).map(convert));
        if tools.len() > MAX_TOOLS {
            return Err(ServerError::TooManyTools);
        }
        if tools.iter().map(Message::encoded_len).sum::<usize>() > MAX_BYTES {
            return Err(ServerError::ToolsTooLarge);
        }
        cursor = page.next_cursor.filter(|cursor| !cursor.is_empty());
        if cursor.is_none() {
            return Ok(tools);
        }
    }
    Err(ServerError::TooManyPages)
}

fn convert(tool: Tool) -> McpTool {
    let mut description = String::from(tool.description.unwrap_or_default());
    let mut schema = (*tool.input_schema).clone();
    schema.insert("type".into(), "object".into());
    let mut input_schema_json = Value::Object(schema).to_string();
    // An unusable schema still guides the model as part of the description, and the server checks
    // the arguments itself.
    if input_schema_json.len() > MAX_BYTES || patterns::schema(&input_schema_json).is_err() {
        description += &format!("\nArguments: {input_schema_json}");
        input_schema_json = r#"{"type":"object","properties":{}}"#.into();
    }
    McpTool {
        definition: Some(ToolDefinition { name: tool.name.into(), description, input_schema_json }),
        read_only: tool.annotations.and_then(|hints| hints.read_only_hint).unwrap_or(false),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn definition(schema: &Value) -> ToolDefinition {
        let tool = json!({ "name": "t", "description": "Does.", "inputSchema": schema });
        convert(serde_json::from_value(tool).unwrap()).definition.unwrap()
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
}
