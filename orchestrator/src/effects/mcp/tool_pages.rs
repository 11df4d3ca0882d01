//! Gets a page of tools through the MCP client's HTTP transport whole.
//!
//! That transport learns which arguments go in headers only from a page whose every tool it can
//! parse, and it silently drops a tool whose `x-mcp-header` is invalid. So it is given each tool's
//! name and schema alone, and the server's own list travels beside them.

use futures::{StreamExt, TryStreamExt};
use rmcp::transport::streamable_http_client::StreamableHttpPostResponse as Response;
use serde_json::{Value, json};

const ORIGINAL: &str = "berth/tools";

/// For the response to a `tools/list`.
pub fn protect(response: Response) -> serde_json::Result<Response> {
    Ok(match response {
        Response::Json(message, session) => {
            let message = rewrite(serde_json::to_value(message)?);
            Response::Json(serde_json::from_value(message)?, session)
        }
        Response::Sse(events, session) => {
            let events = events.map_ok(|mut event| {
                if let Some(Ok(message)) = event.data.as_deref().map(serde_json::from_str) {
                    event.data = Some(rewrite(message).to_string());
                }
                event
            });
            Response::Sse(events.boxed(), session)
        }
        other => other,
    })
}

fn rewrite(mut message: Value) -> Value {
    if let Some(tools) = message["result"]["tools"].as_array().cloned() {
        let parsable =
            tools.iter().filter(|it| it["name"].is_string() && it["inputSchema"].is_object());
        let bare =
            parsable.map(|it| json!({ "name": it["name"], "inputSchema": it["inputSchema"] }));
        message["result"]["tools"] = bare.collect();
        message["result"]["_meta"] = json!({ ORIGINAL: tools });
    }
    message
}

/// The tools as the server listed them.
pub fn listed(page: &Value) -> Option<&Vec<Value>> {
    page["_meta"][ORIGINAL].as_array().or(page["tools"].as_array())
}

/// Whether the transport has dropped the well-formed tool `name`.
pub fn was_dropped(page: &Value, name: &Value) -> bool {
    !page["tools"].as_array().is_some_and(|kept| kept.iter().any(|tool| tool["name"] == *name))
}

#[cfg(test)]
mod tests {
    use rmcp::model::ServerResult;

    use super::*;

    #[test]
    fn a_page_with_malformed_tools_is_still_a_tool_list_to_the_client_and_loses_nothing() {
        let good = json!({ "name": "a", "inputSchema": {}, "description": 1 });
        let tools = vec![json!({ "name": "bare" }), Value::Null, good];
        let message = rewrite(json!({ "result": { "tools": tools, "nextCursor": "2" } }));
        let parsed = serde_json::from_value(message["result"].clone()).unwrap();
        let ServerResult::ListToolsResult(mut list) = parsed else { panic!("{parsed:?}") };

        let page = serde_json::to_value(&list).unwrap();
        assert_eq!((listed(&page), &page["nextCursor"]), (Some(&tools), &json!("2")));
        assert!(!was_dropped(&page, &json!("a")));
        list.tools.clear();
        assert!(was_dropped(&serde_json::to_value(&list).unwrap(), &json!("a")));
    }
}
