//! The sizes of context windows and requests, in tokens. Estimates err on the large side, and the
//! provider's own count corrects them after each reply.

use berth_api::v1::content_block::Block;
use berth_api::v1::{Message, ModelSettings, TokenCounts};

use crate::core::State;

pub const BYTES_PER_TOKEN: usize = 3;
const BLOCK_TOKENS: i64 = 8;
const PICTURE_TOKENS: i64 = 1_600;
const DOCUMENT_TOKENS: i64 = 3_000;
const UNKNOWN_WINDOW: i64 = 32_000;
const REPLY_TOKENS: i64 = 4_096;

pub fn window(model: &ModelSettings) -> i64 {
    let known = model.context_window.or(model.facts.and_then(|facts| facts.context_window));
    known.map_or(UNKNOWN_WINDOW, i64::from)
}

/// Whether a request that seems too large must not be sent. Otherwise the provider is left to judge,
/// since its count is exact.
pub fn is_window_enforced(model: &ModelSettings) -> bool {
    model.context_window.is_some() || model.facts.is_some_and(|facts| facts.enforce_window)
}

/// The tokens that a request may hold: the context window, less a reserve for the reply.
pub fn input_budget(model: &ModelSettings) -> i64 {
    let window = window(model);
    window - model.max_output_tokens.map_or(REPLY_TOKENS, i64::from).min(window / 4)
}

pub fn of_text(text: &str) -> i64 {
    text.len().div_ceil(BYTES_PER_TOKEN) as i64
}

pub fn of_message(message: &Message) -> i64 {
    let of_block = |block: &Block| match block {
        Block::Text(text) => of_text(text),
        Block::Reasoning(reasoning) => of_text(&reasoning.text),
        Block::ToolCall(call) => of_text(&call.name) + of_text(&call.arguments_json),
        Block::ToolResult(result) => {
            of_text(&result.text) + PICTURE_TOKENS * result.images.len() as i64
        }
        Block::Image(_) => PICTURE_TOKENS,
        Block::Document(_) => DOCUMENT_TOKENS,
    };
    message.content.iter().map(|part| BLOCK_TOKENS + part.block.as_ref().map_or(0, of_block)).sum()
}

/// The next request to `model`.
pub fn of_request(state: &State, model: &ModelSettings) -> TokenCounts {
    let opened = &state.lineage.context;
    let tools = opened
        .tools
        .iter()
        .map(|tool| BLOCK_TOKENS + of_text(&tool.description) + of_text(&tool.input_schema_json));
    let (system_prompt, tools, messages) =
        (of_text(&opened.system_prompt), tools.sum(), state.conversation.tokens());
    let estimate = system_prompt + tools + messages;
    // A server that silently truncates long requests reports only what it kept.
    let corrected = |correction: i64| messages.saturating_add(correction).max(estimate / 2);
    let total = state.conversation.correction().map_or(estimate, corrected);
    TokenCounts { system_prompt, tools, messages, total, window: window(model) }
}
