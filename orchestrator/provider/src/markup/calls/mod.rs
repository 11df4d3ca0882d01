//! Tool calls that a model printed as text, because its server did not parse them.
//!
//! A reply that is nothing but calls, in a format that gives their arguments as exact JSON, becomes
//! those calls (`parse`). Any other that holds a call (`detect`) is marked, and the machine asks the
//! model again. A call among other words never runs, since the model may be quoting a file.

mod detect;
mod parse;

use berth_api::v1::content_block::Block;
use berth_api::v1::{Aside, ContentBlock, ModelStop, ToolDefinition};

pub(super) use self::parse::RUNNABLE_STARTS;
use crate::Reply;

pub(crate) fn resolve(mut reply: Reply, tools: &[ToolDefinition]) -> Reply {
    if tools.is_empty() {
        return reply;
    }
    let answer: String = reply.content.iter().filter_map(answer_text).collect();
    // A server that parses a call may also leave it in the text.
    let has_calls = reply.content.iter().any(|part| matches!(part.block, Some(Block::ToolCall(_))));
    let is_finished = reply.stop == ModelStop::Finished;
    if is_finished
        && !has_calls
        && let Some(calls) = parse::calls(&answer)
    {
        reply.content.retain(|part| answer_text(part).is_none());
        let blocks = calls.into_iter().map(|call| Some(Block::ToolCall(call)));
        reply.content.extend(blocks.map(|block| ContentBlock { block, ..Default::default() }));
    } else if detect::holds_call(&answer, tools)
        || (is_finished && detect::ends_in_quoted_call(&answer))
    {
        for part in reply.content.iter_mut().filter(|part| answer_text(part).is_some()) {
            part.set_aside(Aside::PrintedCall);
        }
    }
    reply
}

fn answer_text(part: &ContentBlock) -> Option<&str> {
    match &part.block {
        Some(Block::Text(text)) if part.aside() == Aside::Unspecified => Some(text),
        _ => None,
    }
}

/// Splits off the tool's or argument's name that `text` starts with, which may be empty.
fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c| !is_name_character(c)).unwrap_or(text.len()))
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')
}
