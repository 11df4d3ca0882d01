//! Encodes a [`Conversation`] as an OpenAI Responses request. Each request carries the whole
//! conversation, and asks the server to store nothing.

use std::borrow::Cow;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::Request;
use crate::config::Quirk;
use crate::conversation::{Conversation, Input, Output, ProviderData, Side, is_all_text, joined};
use crate::media::Media;
use crate::protocol::options;

const MAX_CACHE_KEY_CHARACTERS: usize = 64;

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    options: Value,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Tool<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    instructions: Option<&'a str>,
    input: Vec<Item<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Tool<'a> {
    name: &'a str,
    description: &'a str,
    parameters: &'a RawValue,
    /// Strict mode would make every optional argument required.
    strict: bool,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item<'a> {
    Message {
        role: &'static str,
        content: Vec<Part<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<&'a RawValue>,
        #[serde(skip_serializing_if = "Option::is_none")]
        status: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        phase: Option<&'a RawValue>,
    },
    FunctionCall {
        call_id: &'a str,
        name: &'a str,
        arguments: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<&'a RawValue>,
    },
    FunctionCallOutput {
        call_id: &'a str,
        output: CallOutput<'a>,
    },
    #[serde(untagged)]
    Verbatim(&'a RawValue),
}

#[derive(Serialize)]
#[serde(untagged)]
enum CallOutput<'a> {
    Text(Cow<'a, str>),
    Parts(Vec<Part<'a>>),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    InputText { text: &'a str },
    InputImage { image_url: Media<'a>, detail: &'static str },
    InputFile { filename: &'a str, file_data: Media<'a> },
    OutputText { text: &'a str, annotations: [(); 0] },
}

pub(crate) fn encode(
    request: &Request,
    conversation: &Conversation,
    quirks: &[Quirk],
) -> serde_json::Result<Vec<u8>> {
    let mut input = Vec::new();
    for side in &conversation.sides {
        match side {
            Side::User { results, messages } => {
                input.extend(results.iter().map(|result| Item::FunctionCallOutput {
                    call_id: &result.id,
                    output: if is_all_text(&result.content) {
                        CallOutput::Text(joined(&result.content))
                    } else {
                        CallOutput::Parts(parts(&result.content))
                    },
                }));
                input.extend(messages.iter().map(|inputs| Item::Message {
                    role: "user",
                    content: parts(inputs),
                    id: None,
                    status: None,
                    phase: None,
                }));
            }
            Side::Assistant(outputs) => input.extend(outputs.iter().filter_map(output)),
        }
    }
    let tools = conversation.tools.iter().map(|tool| Tool {
        name: tool.name,
        description: tool.description,
        parameters: tool.schema,
        strict: false,
    });

    let settings = &request.settings;
    let mut own = json!({
        "store": false,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": settings.max_output_tokens,
    });
    if !settings.reasoning_effort.is_empty() {
        own["reasoning"] = json!({ "effort": settings.reasoning_effort });
    }
    if !request.cache_key.is_empty() && !quirks.contains(&Quirk::NoPromptCaching) {
        let key: String = request.cache_key.chars().take(MAX_CACHE_KEY_CHARACTERS).collect();
        own["prompt_cache_key"] = key.into();
    }
    let options = options(request, own);
    let instructions = conversation.system;
    serde_json::to_vec(&Body { options, tools: tools.collect(), instructions, input })
}

fn parts<'a>(inputs: &[Input<'a>]) -> Vec<Part<'a>> {
    let parts = inputs.iter().map(|input| match *input {
        Input::Text(text) => Part::InputText { text },
        Input::Image(image_url) => Part::InputImage { image_url, detail: "auto" },
        Input::Document { name, pages } => Part::InputFile { filename: name, file_data: pages },
    });
    parts.collect()
}

fn output<'a>((output, kept): &'a (Output, ProviderData)) -> Option<Item<'a>> {
    Some(match output {
        Output::Text(text) => Item::Message {
            role: "assistant",
            content: vec![Part::OutputText { text, annotations: [] }],
            id: kept.id,
            status: kept.id.map(|_| "completed"),
            phase: kept.phase,
        },
        Output::Call { id, name, arguments } => {
            Item::FunctionCall { call_id: id, name, arguments: arguments.get(), id: kept.id }
        }
        Output::Reasoning(_) | Output::Opaque => Item::Verbatim(kept.block?),
    })
}
