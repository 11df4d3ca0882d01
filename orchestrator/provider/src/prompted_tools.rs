//! Gives tools to a model whose server cannot show it the tools, or its own earlier calls.
//!
//! What the server would drop is sent as text. The model prints its calls, which `markup::calls` reads.

use std::borrow::Cow;
use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContentBlock, ContextOpened, Message, ModelSettings, Role, ToolDefinition};
use serde_json::{Value, json};

use crate::protocol::Protocol;
use crate::{Request, settings};

const HOW_TO_CALL: &str = "To call a tool, reply with only this, and no other words:\n\
    <tool_call>\n{\"name\": \"TOOL\", \"arguments\": {\"ARGUMENT\": \"VALUE\"}}\n</tool_call>\n\
    Leave out the arguments that you do not need. Make one call, and wait for its result. When \
    the task is done, answer in plain words.";
/// With the line break, which a JSON string cannot hold, so no argument is mistaken for it.
const CALL_END: &str = "\n</tool_call>";
/// A small model sometimes closes a call with this instead.
const RESULT_END: &str = "\n</tool_response>";

/// The request as its server can take it.
pub(crate) fn adapt(request: &Request, protocol: Protocol) -> Cow<'_, Request> {
    let facts = request.settings.facts.unwrap_or_default();
    let drops_tools = facts.accepts_tools == Some(false);
    if !drops_tools && facts.accepts_tool_history != Some(false) {
        return Cow::Borrowed(request);
    }
    let mut request = request.clone();
    put_results_in_call_order(&mut request.messages);
    for message in &mut request.messages {
        make_text(Arc::make_mut(message));
    }
    if !request.context.tools.is_empty() {
        stop_after_a_call(&mut request.settings, protocol);
        if drops_tools {
            move_tools_to_prompt(Arc::make_mut(&mut request.context));
        }
    }
    Cow::Owned(request)
}

/// Such a server lets the model write on, and make up the call's result.
fn stop_after_a_call(settings: &mut ModelSettings, protocol: Protocol) {
    let field = match protocol {
        Protocol::Anthropic => "stop_sequences",
        Protocol::Chat => "stop",
        Protocol::Responses => return,
    };
    let mut extra = settings::extra_fields(settings).unwrap_or_default();
    extra.entry(field).or_insert(json!([CALL_END, RESULT_END]));
    settings.extra_json = Value::Object(extra).to_string();
}

fn move_tools_to_prompt(context: &mut ContextOpened) {
    let tools = Vec::from_iter(context.tools.drain(..).map(describe)).join("\n");
    context.system_prompt +=
        &format!("\n\nYou have these tools:\n<tools>\n{tools}\n</tools>\n\n{HOW_TO_CALL}");
}

fn describe(tool: ToolDefinition) -> String {
    let parameters: Value = serde_json::from_str(&tool.input_schema_json).unwrap_or_default();
    json!({ "name": tool.name, "description": tool.description, "parameters": parameters })
        .to_string()
}

/// Parallel calls finish in any order, and as text only its place ties a result to its call.
fn put_results_in_call_order(messages: &mut [Arc<Message>]) {
    for step in messages.chunk_by_mut(|_, next| next.role() == Role::Tool) {
        let Some((reply, results)) = step.split_first_mut() else { continue };
        results.sort_by_cached_key(|message| {
            let answered = message.content.iter().find_map(|part| match &part.block {
                Some(Block::ToolResult(result)) => Some(&result.call_id),
                _ => None,
            });
            reply.content.iter().position(|part| {
                matches!(&part.block, Some(Block::ToolCall(call)) if Some(&call.call_id) == answered)
            })
        });
    }
}

fn make_text(message: &mut Message) {
    let mut images = Vec::new();
    for part in &mut message.content {
        let text = match &mut part.block {
            Some(Block::ToolCall(call)) => format!(
                "<tool_call>\n{{\"name\": {}, \"arguments\": {}}}{CALL_END}",
                json!(call.name),
                call.arguments_json
            ),
            Some(Block::ToolResult(result)) => {
                images.append(&mut result.images);
                format!("<tool_response>\n{}{RESULT_END}", result.text.trim_end())
            }
            _ => continue,
        };
        *part = content(Block::Text(text));
    }
    message.content.extend(images.into_iter().map(Block::Image).map(content));
}

fn content(block: Block) -> ContentBlock {
    ContentBlock { block: Some(block), ..Default::default() }
}
