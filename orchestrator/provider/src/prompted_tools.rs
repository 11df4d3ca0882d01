//! Gives tools to a model whose server cannot show it any.
//!
//! The system prompt describes the tools, and earlier calls and results are sent as text. The model
//! prints its calls, which `markup::calls` reads.

use std::borrow::Cow;
use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContentBlock, ContextOpened, Message, ToolDefinition};
use serde_json::{Value, json};

use crate::Request;

const HOW_TO_CALL: &str = "To call a tool, reply with only this, and no other words:\n\
    <tool_call>{\"name\": \"TOOL\", \"arguments\": {\"ARGUMENT\": \"VALUE\"}}</tool_call>\n\
    Leave out the arguments that you do not need. Make one call, and wait for its result. When \
    the task is done, answer in plain words.";
/// Plain words, because a small model that is shown a tag starts its own replies with it.
pub(crate) const RESULT_HEADING: &str = "The tool returned:";

pub(crate) fn is_used(request: &Request) -> bool {
    request.settings.facts.unwrap_or_default().accepts_tools == Some(false)
}

/// The request as its server can take it.
pub(crate) fn adapt(request: &Request) -> Cow<'_, Request> {
    if !is_used(request) {
        return Cow::Borrowed(request);
    }
    let mut context = ContextOpened::clone(&request.context);
    if !context.tools.is_empty() {
        let tools = Vec::from_iter(context.tools.drain(..).map(describe)).join("\n");
        context.system_prompt +=
            &format!("\n\nYou have these tools:\n<tools>\n{tools}\n</tools>\n\n{HOW_TO_CALL}");
    }
    let messages = request.messages.iter().map(|message| Arc::new(as_text(message))).collect();
    Cow::Owned(Request { context: Arc::new(context), messages, ..request.clone() })
}

fn describe(tool: ToolDefinition) -> String {
    let parameters: Value = serde_json::from_str(&tool.input_schema_json).unwrap_or_default();
    json!({ "name": tool.name, "description": tool.description, "parameters": parameters })
        .to_string()
}

/// Each block keeps its position, since a rejection names a part by that.
fn as_text(message: &Message) -> Message {
    let mut message = message.clone();
    let mut images = Vec::new();
    for part in &mut message.content {
        let text = match &mut part.block {
            Some(Block::ToolCall(call)) => format!(
                "<tool_call>{{\"name\": {}, \"arguments\": {}}}</tool_call>",
                json!(call.name),
                call.arguments_json
            ),
            Some(Block::ToolResult(result)) => {
                images.append(&mut result.images);
                format!("{RESULT_HEADING}\n{}", result.text.trim_end())
            }
            _ => continue,
        };
        *part = content(Block::Text(text));
    }
    message.content.extend(images.into_iter().map(Block::Image).map(content));
    message
}

fn content(block: Block) -> ContentBlock {
    ContentBlock { block: Some(block), ..Default::default() }
}
