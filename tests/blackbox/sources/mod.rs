//! Tests MCP servers, the web tools, attachments and large images.

mod attachments;
mod images;
mod mcp_http;
mod mcp_input;
mod mcp_stdio;
mod oauth;
mod web;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::v1::event::Kind;
use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{Agent, McpServer, Toolset};
use berth_tests::model::Message;

use crate::sessions::{Chat, Stack};

/// The two revisions of MCP that the official SDK serves. They differ in every exchange.
const NEW: &str = "2026-07-28";
const OLD: &str = "2025-11-25";

/// Makes two tests of each function, which takes the revision.
macro_rules! in_both_revisions {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn new() {
                super::$test(crate::sources::NEW).await
            }

            #[tokio::test]
            async fn old() {
                super::$test(crate::sources::OLD).await
            }
        }
    )*};
}
use in_both_revisions;

/// One pixel, as a PNG in base64.
const PIXEL: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";

fn pixel() -> Vec<u8> {
    BASE64_STANDARD.decode(PIXEL).unwrap()
}

/// One pixel, after a chunk of this many bytes that decoders skip.
fn padded_pixel(bytes: u32) -> Vec<u8> {
    let pixel = pixel();
    let (header, rest) = pixel.split_at(33);
    [header, &bytes.to_be_bytes(), b"paDd", &vec![0; bytes as usize + 4], rest].concat()
}

/// Asserts that the last request has one new image, which is small enough for any provider.
#[track_caller]
fn assert_image_fits(stack: &Stack) {
    let request = stack.model.last_request();
    let images =
        Vec::from_iter(request.new_messages().iter().filter_map(|message| match message {
            Message::Image(data) => Some(BASE64_STANDARD.decode(data).unwrap()),
            _ => None,
        }));
    assert_eq!(images.len(), 1, "{:?}", request.last_result());
    berth_provider::image::check(&images[0]).unwrap();
}

fn server(name: &str, transport: Transport) -> McpServer {
    McpServer { name: name.into(), transport: Some(transport), ..Default::default() }
}

/// The default agent, with the built-in tools and these servers.
fn agent(mcp_servers: Vec<McpServer>) -> Agent {
    let toolset = Some(Toolset::default());
    Agent { agent_id: "default".into(), toolset, mcp_servers, ..Default::default() }
}

/// Runs a task whose last call must give an error, and returns that.
async fn failure(chat: &Chat, task: &str) -> String {
    chat.ask(task).await;
    let results = chat.logged(|kind| match kind {
        Kind::ToolCallFinished(finished) => finished.result,
        _ => None,
    });
    let result = results.await.pop().unwrap();
    assert!(result.is_error, "{result:?}");
    result.text
}

/// Each listing's error, which is empty if it worked.
async fn listings(chat: &Chat) -> Vec<(String, String)> {
    chat.logged(|kind| match kind {
        Kind::McpListingFinished(finished) => Some((finished.server, finished.error)),
        _ => None,
    })
    .await
}

/// Read-only calls share a connection, and end in any order.
async fn assert_adds_side_by_side(chat: &Chat) {
    let sums = chat.ask("!shop__add {\"a\":1,\"b\":2}\n!shop__add {\"a\":3,\"b\":4}").await;
    assert!(["3\n7", "7\n3"].contains(&sums.as_str()), "{sums}");
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in {text:?}");
}
