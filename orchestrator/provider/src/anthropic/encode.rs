//! Encodes a [`Conversation`] as an Anthropic Messages request, with prompt cache breakpoints.

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::Request;
use crate::config::Quirk;
use crate::conversation::{Conversation, Input, Output, ProviderData, Side, is_all_text};
use crate::media::Media;
use crate::protocol::options;

/// The protocol requires a limit, and every current model allows this one.
const DEFAULT_MAX_TOKENS: i32 = 32_000;

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    options: Value,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Tool<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    system: Vec<Entry<'a>>,
    messages: Vec<Message<'a>>,
}

#[derive(Serialize)]
struct Tool<'a> {
    name: &'a str,
    description: &'a str,
    input_schema: &'a RawValue,
}

#[derive(Serialize)]
struct Message<'a> {
    role: &'static str,
    content: Vec<Entry<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Entry<'a> {
    Plain(Block<'a>),
    Cached {
        #[serde(flatten)]
        block: Block<'a>,
        cache_control: Value,
    },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block<'a> {
    Text {
        text: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        citations: Option<&'a RawValue>,
    },
    Image {
        source: Source<'a>,
    },
    Document {
        source: Source<'a>,
        title: &'a str,
    },
    Thinking {
        thinking: &'a str,
        signature: &'a RawValue,
    },
    ToolUse {
        id: &'a str,
        name: &'a str,
        input: &'a RawValue,
    },
    ToolResult {
        tool_use_id: &'a str,
        content: Vec<Block<'a>>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        is_error: bool,
    },
    #[serde(untagged)]
    Verbatim(&'a RawValue),
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "base64")]
struct Source<'a> {
    media_type: &'a str,
    #[serde(serialize_with = "Media::as_base64")]
    data: Media<'a>,
}

pub(crate) fn encode(
    request: &Request,
    conversation: &Conversation,
    quirks: &[Quirk],
) -> serde_json::Result<Vec<u8>> {
    let system = conversation.system.map(|text| input(&Input::Text(text)));
    let mut system = Vec::from_iter(system.map(Entry::Plain));
    let mut messages: Vec<_> = conversation.sides.iter().map(message).collect();
    if !quirks.contains(&Quirk::NoPromptCaching) {
        // The breakpoint after the system prompt is shared by an agent's sessions, and the last one
        // is for the next step. The one before it is where the previous step wrote to the cache,
        // which only looks back 20 blocks.
        mark_for_caching(&mut system);
        for message in messages.iter_mut().rev().filter(|message| message.role == "user").take(2) {
            mark_for_caching(&mut message.content);
        }
    }
    let tools = conversation.tools.iter().map(|tool| Tool {
        name: tool.name,
        description: tool.description,
        input_schema: tool.schema,
    });

    let settings = &request.settings;
    let max_tokens = crate::settings::max_output_tokens(settings, DEFAULT_MAX_TOKENS);
    let mut own = json!({ "max_tokens": max_tokens });
    match settings.reasoning_effort.as_str() {
        "" => {}
        "none" => own["thinking"] = json!({ "type": "disabled" }),
        effort => {
            own["thinking"] = json!({ "type": "adaptive" });
            own["output_config"] = json!({ "effort": effort });
        }
    }
    let options = options(request, own);
    serde_json::to_vec(&Body { options, tools: tools.collect(), system, messages })
}

fn message<'a>(side: &'a Side) -> Message<'a> {
    match side {
        Side::User { results, messages } => {
            let results = results.iter().map(|result| Block::ToolResult {
                tool_use_id: &result.id,
                content: result.content.iter().map(input).collect(),
                // An error may hold only text.
                is_error: result.is_error && is_all_text(&result.content),
            });
            let content = results.chain(messages.iter().flatten().map(input));
            Message { role: "user", content: content.map(Entry::Plain).collect() }
        }
        Side::Assistant(outputs) => {
            let content = outputs.iter().filter_map(output);
            Message { role: "assistant", content: content.map(Entry::Plain).collect() }
        }
    }
}

fn input<'a>(input: &Input<'a>) -> Block<'a> {
    match *input {
        Input::Text(text) => Block::Text { text, citations: None },
        Input::Image(data) => Block::Image { source: Source { media_type: data.media_type, data } },
        Input::Document { name: title, pages: data } => {
            Block::Document { source: Source { media_type: data.media_type, data }, title }
        }
    }
}

fn output<'a>((output, kept): &'a (Output, ProviderData)) -> Option<Block<'a>> {
    Some(match (output, kept.block) {
        (_, Some(block)) => Block::Verbatim(block),
        (Output::Text(text), _) => Block::Text { text, citations: kept.citations },
        (Output::Reasoning(thinking), _) => {
            Block::Thinking { thinking, signature: kept.signature? }
        }
        (Output::Call { id, name, arguments }, _) => Block::ToolUse { id, name, input: arguments },
        (Output::Opaque, None) => return None,
    })
}

fn mark_for_caching(entries: &mut Vec<Entry>) {
    if let Some(Entry::Plain(block) | Entry::Cached { block, .. }) = entries.pop() {
        let cache_control = json!({ "type": "ephemeral" });
        entries.push(Entry::Cached { block, cache_control });
    }
}
