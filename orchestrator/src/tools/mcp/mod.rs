//! Tools that MCP servers offer.

use berth_api::v1::McpServer;
use berth_machine::{Boot, CallEnd, McpCall, Outcome};

use crate::runtime::Job;

pub async fn list(_: Job, _: McpServer, _: Option<Boot>) -> Outcome {
    Outcome::McpListed(Err("MCP is not available".into()))
}

pub async fn call(_: Job, _: McpCall) -> Outcome {
    Outcome::ToolEnded { end: CallEnd::Unknown, fault: None }
}
