//! Renders messages as plain text, for a side call that reads a conversation.

use std::sync::Arc;

use berth_api::v1::Message;
use berth_api::v1::content_block::Block;

use super::side_calls::Fit;
use super::text::{clip, clip_bytes};

const MAX_TOOL_CHARACTERS: usize = 4_000;
const MIN_ENTRY_BYTES: usize = 120;

/// To fit, the longest entries are truncated first, so that no message is left out.
pub fn of(messages: &[Arc<Message>], fit: Fit) -> String {
    let line = |author: &str, block: &Block| {
        let short = |text: &String| clip(text.clone(), MAX_TOOL_CHARACTERS);
        Some(match block {
            Block::Text(text) => format!("{author}: {text}"),
            Block::ToolCall(call) => {
                format!("{author} calls {} with {}", call.name, short(&call.arguments_json))
            }
            Block::ToolResult(result) if result.is_error => {
                format!("Error: {}", short(&result.text))
            }
            Block::ToolResult(result) => format!("Result: {}", short(&result.text)),
            Block::Image(_) => format!("{author} shows a picture."),
            Block::Document(document) => {
                format!("{author} shows the document {:?}.", document.name)
            }
            Block::Reasoning(_) => return None,
        })
    };
    let lines = messages.iter().flat_map(|message| {
        message.content.iter().filter_map(|part| line(&message.author, part.block.as_ref()?))
    });
    let lines: Vec<String> = lines.collect();
    let size = |cap: usize| lines.iter().map(|line| line.len().min(cap) + 2).sum::<usize>();
    let allowed = fit.allow(size(usize::MAX));
    let mut cap = allowed;
    while cap > MIN_ENTRY_BYTES && size(cap) > allowed {
        cap = cap * 3 / 4;
    }
    clip_bytes(
        lines.into_iter().map(|line| clip_bytes(line, cap)).collect::<Vec<_>>().join("\n\n"),
        allowed,
    )
}
