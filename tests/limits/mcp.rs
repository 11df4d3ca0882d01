//! Tests the limits on what an MCP server may send.

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Json, Redirect, Response};
use axum::routing::post;
use berth_api::v1::{McpTool, ToolDefinition};
use berth_tests::Launch;
use prost::Message;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::MIB;
use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;

/// A server with the tool `n0`, which answers a call with a line of `bytes` bytes.
const STDIO_SERVER: &str = r#"exec python3 -c '
import json, sys
for request in map(json.loads, sys.stdin):
    params = request.get("params") or {}
    result = {
        "initialize": {**params, "serverInfo": params.get("clientInfo"), "capabilities": {}},
        "tools/list": {"tools": [{"name": "n0", "inputSchema": {}}]},
        "tools/call": {"content": []},
    }.get(request["method"])
    if result:
        line = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})
        print(line.ljust(params.get("arguments", {}).get("bytes", 0) - 1), flush=True)
'"#;

/// A description that makes the tool `n0` take `bytes` bytes as Berth stores it.
fn description(bytes: usize) -> String {
    let input_schema_json = r#"{"type":"object"}"#.into();
    let definition = ToolDefinition { name: "n0".into(), description: x(bytes), input_schema_json };
    x(2 * bytes - McpTool { definition: Some(definition), ..Default::default() }.encoded_len())
}

/// Starts a server that is ordinary except that it has `n` of one kind of item.
async fn serve(Path((kind, n)): Path<(String, usize)>, Json(request): Json<Value>) -> Response {
    let params = &request["params"];
    let tool = |name: String| json!({ "name": name, "inputSchema": {} });
    let image = json!({ "type": "image", "mimeType": "image/png", "data": base64(&png(1, 100)) });
    let page = params["cursor"].as_str().map_or(1, |cursor| cursor.parse().unwrap());
    let result = match (request["method"].as_str().unwrap(), kind.as_str()) {
        (_, "redirects") if n > 0 => {
            return Redirect::temporary(&(n - 1).to_string()).into_response();
        }
        ("initialize", _) => json!({
            "protocolVersion": params["protocolVersion"], "capabilities": {},
            "serverInfo": params["clientInfo"],
        }),
        ("tools/list", "tools") => json!({ "tools": list(n, tool) }),
        ("tools/list", "pages") if page < n => {
            json!({ "tools": [], "nextCursor": (page + 1).to_string() })
        }
        ("tools/list", "listing") => {
            let described = |name: &str, bytes| {
                with(&tool(name.into()), "description", description(bytes).into())
            };
            json!({ "tools": [described("n0", MIB / 2), described("n1", n - MIB / 2)] })
        }
        ("tools/list", _) => json!({ "tools": list(1, tool) }),
        ("tools/call", "images") => json!({ "content": vec![image; n] }),
        ("tools/call", _) => json!({ "content": [] }),
        ("server/discover", _) => return StatusCode::BAD_REQUEST.into_response(),
        _ => return StatusCode::ACCEPTED.into_response(),
    };
    let mut body = json!({ "jsonrpc": "2.0", "id": request["id"], "result": result }).to_string();
    if kind == "message" && request["method"] == "tools/call" {
        body += &" ".repeat(n - body.len());
    }
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

#[tokio::test]
async fn listings_and_results_are_limited() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let router = Router::new().route("/{kind}/{n}", post(serve));
    tokio::spawn(axum::serve(listener, router).into_future());
    let sandbox = Launch::sandbox().start().await;
    let (stack, mut tally) = (Stack::of(Launch::orchestrator(&sandbox)).await, Tally::default());
    let connect = async |kind: &str, n: usize| {
        let server = json!({ "name": "s", "url": format!("http://{address}/{kind}/{n}") });
        stack.agent(json!({ "mcp_servers": [server] })).await;
    };

    for (kind, limit, words) in [
        ("tools", 256, "over 256 tools"),
        ("pages", 256, "over 256 pages"),
        ("listing", MIB, "over 1 MiB"),
        ("redirects", 3, "307"),
    ] {
        let listing = async |n| {
            connect(kind, n).await;
            let session = json!({ "session_id": stack.turn([]).await?["session_id"] });
            let is_listed = stack.model.last_request().tools.contains(&"s__n0".into());
            let log = stack.api.must("ListEvents", session).await;
            let mut events = log["events"].as_array().unwrap().iter();
            let error = events.find_map(|event| event["mcp_listing_finished"]["error"].as_str());
            is_listed.then_some(()).ok_or(error.unwrap_or_default().to_owned())
        };
        tally.refuses(kind, limit, &[words], listing).await;
    }

    let call = async |kind, n| {
        connect(kind, n).await;
        stack.tool("s__n0", json!({})).await
    };
    tally
        .refuses("a message", 16 * MIB, &["16777216 bytes"], async |n| call("message", n).await)
        .await;
    let images = async |n| !call("images", n).await.unwrap().contains("may have 10 images");
    tally.cuts("a result's images", 10, images).await;

    let server = json!({ "name": "s", "command": STDIO_SERVER, "protocol_version": "2025-11-25" });
    stack.agent(json!({ "toolset": {}, "mcp_servers": [server] })).await;
    let line = async |n| stack.tool("s__n0", json!({ "bytes": n })).await;
    tally.refuses("a line", 16 * MIB, &["16 MiB"], line).await;
}
