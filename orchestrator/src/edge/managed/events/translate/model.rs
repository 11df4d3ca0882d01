//! Model calls, and what the model says.

use berth_api::v1::content_block::Block;
use berth_api::v1::*;
use serde_json::{Value, json};

use super::status::{Retry, Status};
use super::{Translator, content};

// A preview has these ids before the reply is logged, so they come from the call's start.
pub const MESSAGE_PART: &str = "message";
pub const THINKING_PART: &str = "thinking";
const REQUEST_PART: &str = "request";

pub fn usage(usage: Option<Usage>) -> Value {
    let usage = usage.unwrap_or_default();
    json!({
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
    })
}

impl Translator {
    pub(super) fn model_call_started(&mut self) {
        self.resume();
        self.emit_part(REQUEST_PART, json!({ "type": "span.model_request_start" }));
    }

    pub(super) fn model_call_finished(&mut self, reply: ModelCallFinished) {
        let (mut text, mut has_reasoning) = (String::new(), false);
        for block in reply.content.into_iter().filter_map(|part| part.block) {
            match block {
                Block::Text(part) => text += &part,
                Block::Reasoning(_) => has_reasoning = true,
                Block::ToolCall(call) => self.note_call(call),
                Block::Image(_) | Block::ToolResult(_) | Block::Document(_) => {}
            }
        }
        if has_reasoning {
            let id = self.scope.ids.part(reply.start_sequence, THINKING_PART);
            self.emit(id, json!({ "type": "agent.thinking" }));
        }
        self.agent_message(reply.start_sequence, &text);
        self.end_request(reply.start_sequence, reply.usage, false);
    }

    pub(super) fn agent_message(&mut self, sequence: i64, text: &str) {
        if !text.is_empty() {
            let id = self.scope.ids.part(sequence, MESSAGE_PART);
            self.emit(id, json!({ "type": "agent.message", "content": [content::text(text)] }));
        }
    }

    /// A failure that is not retried is reported when it ends the turn.
    pub(super) fn model_call_failed(&mut self, failed: &ModelCallFailed) {
        self.end_request(failed.start_sequence, failed.usage, true);
        let kind = match failed.failure() {
            ModelFailure::Queued => "model_rate_limited_error",
            _ => "model_request_failed_error",
        };
        if failed.retry.is_some() || failed.failure() == ModelFailure::Abandoned {
            self.error(json!({ "type": kind, "message": failed.error }), Retry::Retrying);
            self.set_status(Status::Rescheduled, None);
        }
    }

    pub(super) fn mcp_listing_finished(&mut self, listing: &McpListingFinished) {
        if !listing.error.is_empty() {
            let kind = "mcp_connection_failed_error";
            let error = json!({ "type": kind, "message": listing.error, "mcp_server_name": listing.server });
            self.error(error, Retry::Retrying);
        }
    }

    fn end_request(&mut self, start_sequence: i64, used: Option<Usage>, is_error: bool) {
        let end = json!({
            "type": "span.model_request_end",
            "model_request_start_id": self.scope.ids.part(start_sequence, REQUEST_PART),
            "model_usage": usage(used),
            "is_error": is_error,
        });
        self.emit_part("request_end", end);
    }
}
