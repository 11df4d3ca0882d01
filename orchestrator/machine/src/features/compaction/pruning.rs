//! Pruning: replaces long, old tool results with a short note.

use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContentBlock, Message, ResultsPruned, ToolResult};

use crate::core::block;
use crate::core::context::size;

const NOTE: &str = "[This old result was removed to save room.]";
/// A shorter result is not worth pruning.
const MIN_BYTES: i32 = 200;

pub fn through(through_sequence: i64) -> ResultsPruned {
    ResultsPruned { through_sequence, note: NOTE.into(), min_bytes: MIN_BYTES }
}

pub fn tokens_saved(pruning: &ResultsPruned, messages: &[Arc<Message>]) -> i64 {
    let saved = |message: &Arc<Message>| {
        Some(size::of_message(message) - size::of_message(&pruned(pruning, message)?))
    };
    messages.iter().filter_map(saved).sum()
}

pub fn apply(pruning: &ResultsPruned, messages: &mut [Arc<Message>]) {
    for message in messages {
        if let Some(pruned) = pruned(pruning, message) {
            *message = Arc::new(pruned);
        }
    }
}

/// The message with the note in place of its result, if the pruning covers it.
fn pruned(pruning: &ResultsPruned, message: &Message) -> Option<Message> {
    let [ContentBlock { block: Some(Block::ToolResult(result)), .. }] = &message.content[..] else {
        return None;
    };
    let is_long = result.text.len() >= pruning.min_bytes as usize || !result.images.is_empty();
    if message.sequence > pruning.through_sequence || !is_long {
        return None;
    }
    let note = ToolResult {
        call_id: result.call_id.clone(),
        is_error: result.is_error,
        text: pruning.note.clone(),
        ..Default::default()
    };
    let content = vec![block(Block::ToolResult(note))];
    Some(Message { content, author: message.author.clone(), ..*message })
}
