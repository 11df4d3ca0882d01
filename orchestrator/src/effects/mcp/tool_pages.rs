//! Gets a page of tools through the MCP client's HTTP transport whole.
//!
//! That transport learns which arguments go in headers only from a page whose every tool it can
//! parse, and it silently drops a tool whose `x-mcp-header` is invalid. So it is given each tool's
//! name and schema alone, and the server's own list travels beside them.

use std::collections::HashMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use rmcp::transport::streamable_http_client::StreamableHttpPostResponse as Response;
use serde_json::{Value, json};

const ORIGINAL: &str = "berth/tools";

/// The schema of each name in a connection's latest listing. Of two tools with one name Berth keeps
/// the first, while the transport would keep the last.
#[derive(Clone, Default)]
pub struct Pages(Arc<Mutex<HashMap<String, Value>>>);

impl Pages {
    /// For the response to a `tools/list`.
    pub fn protect(&self, response: Response, is_first: bool) -> serde_json::Result<Response> {
        if is_first {
            self.0.lock().clear();
        }
        Ok(match response {
            Response::Json(message, session) => {
                let message = self.rewrite(serde_json::to_value(message)?);
                Response::Json(serde_json::from_value(message)?, session)
            }
            Response::Sse(events, session) => {
                let pages = self.clone();
                let events = events.map_ok(move |mut event| {
                    if let Some(Ok(message)) = event.data.as_deref().map(serde_json::from_str) {
                        event.data = Some(pages.rewrite(message).to_string());
                    }
                    event
                });
                Response::Sse(events.boxed(), session)
            }
            other => other,
        })
    }

    fn rewrite(&self, mut message: Value) -> Value {
        if let Some(tools) = message["result"]["tools"].as_array().cloned() {
            let mut schemas = self.0.lock();
            let bare =
                tools.iter().filter(|tool| tool["inputSchema"].is_object()).filter_map(|tool| {
                    let name = tool["name"].as_str()?;
                    let schema = schemas.entry(name.into()).or_insert(tool["inputSchema"].clone());
                    Some(json!({ "name": name, "inputSchema": schema }))
                });
            message["result"]["tools"] = bare.collect();
            message["result"]["_meta"] = json!({ ORIGINAL: tools });
        }
        message
    }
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
        let page = json!({ "result": { "tools": tools, "nextCursor": "2" } });
        let message = Pages::default().rewrite(page);
        let parsed = serde_json::from_value(message["result"].clone()).unwrap();
        let ServerResult::ListToolsResult(mut list) = parsed else { panic!("{parsed:?}") };

        let page = serde_json::to_value(&list).unwrap();
        assert_eq!((listed(&page), &page["nextCursor"]), (Some(&tools), &json!("2")));
        assert!(!was_dropped(&page, &json!("a")));
        list.tools.clear();
        assert!(was_dropped(&serde_json::to_value(&list).unwrap(), &json!("a")));
    }

    #[test]
    fn a_second_tool_of_one_name_does_not_change_the_headers_of_the_first() {
        let pages = Pages::default();
        let schema_given = |title: &str| {
            let tools = json!([{ "name": "a", "inputSchema": { "title": title } }]);
            let message = pages.rewrite(json!({ "result": { "tools": tools } }));
            message["result"]["tools"][0]["inputSchema"]["title"].clone()
        };
        assert_eq!([schema_given("first"), schema_given("second")], ["first", "first"]);
        pages.protect(Response::Accepted, true).unwrap();
        assert_eq!(schema_given("listed again"), "listed again");
    }
}
