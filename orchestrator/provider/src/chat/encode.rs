//! Encodes a [`Conversation`] as a Chat Completions request, applying the server's quirks.

use std::borrow::Cow;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::Request;
use crate::config::Quirk;
use crate::conversation::{
    CallResult, Conversation, Input, Output, ProviderData, Side, is_all_text, joined, literal,
};
use crate::media::Media;
use crate::protocol::{Protocol, options};
use crate::reasoning::Recipient;

/// What Gemini accepts in place of the signature of a call that it did not make.
const NO_SIGNATURE: &str = r#"{"google":{"thought_signature":"skip_thought_signature_validator"}}"#;

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    options: Value,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Tool<'a>>,
    messages: Vec<Message<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Tool<'a> {
    function: Definition<'a>,
}

#[derive(Serialize)]
struct Definition<'a> {
    name: &'a str,
    description: &'a str,
    parameters: &'a RawValue,
}

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "snake_case")]
enum Message<'a> {
    System { content: &'a str },
    User { content: Content<'a> },
    Assistant(Assistant<'a>),
    Tool { tool_call_id: &'a str, content: Cow<'a, str> },
}

/// Plain text where possible, since not every server takes parts.
#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(Cow<'a, str>),
    Parts(Vec<Part<'a>>),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    Text { text: &'a str },
    ImageUrl { image_url: Url<'a> },
    File { file: File<'a> },
}

#[derive(Serialize)]
struct File<'a> {
    filename: &'a str,
    file_data: Media<'a>,
}

#[derive(Serialize)]
struct Url<'a> {
    url: Media<'a>,
}

#[derive(Default, Serialize)]
struct Assistant<'a> {
    content: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_details: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Call<'a> {
    id: &'a str,
    function: Function<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extra_content: Option<&'a RawValue>,
}

#[derive(Serialize)]
struct Function<'a> {
    name: &'a str,
    arguments: &'a str,
}

/// What the model requires of every message that has calls.
struct Needs {
    signature: bool,
    reasoning: bool,
}

impl Needs {
    /// Fills in what `message` lacks. A model that has sent either is taken to need it from then on.
    fn meet<'a>(&mut self, mut message: Assistant<'a>) -> Assistant<'a> {
        let extras = || message.tool_calls.iter().filter_map(|call| call.extra_content);
        let is_signed = extras().next().is_some() || message.reasoning_details.is_some();
        self.signature |= extras().any(|extra| extra.get().contains("thought_signature"));
        self.reasoning |= message.reasoning_content.is_some();
        if self.signature && !is_signed {
            for call in &mut message.tool_calls {
                call.extra_content = Some(literal(NO_SIGNATURE));
            }
        }
        if self.reasoning && !message.tool_calls.is_empty() {
            message.reasoning_content.get_or_insert(message.reasoning.unwrap_or_default());
        }
        message
    }
}

pub(crate) fn encode(
    request: &Request,
    conversation: &Conversation,
    quirks: &[Quirk],
) -> serde_json::Result<Vec<u8>> {
    let mut all = Vec::from_iter(conversation.system.map(|content| Message::System { content }));
    let recipient = Recipient::new(&request.settings.name, Protocol::Chat);
    let mut needs = Needs { signature: recipient.is_gemini(), reasoning: recipient.is_deepseek() };
    for side in &conversation.sides {
        match side {
            Side::User { results, messages } => {
                add_inputs(&mut all, results, messages, quirks.contains(&Quirk::AlternateRoles));
            }
            Side::Assistant(outputs) => {
                all.push(Message::Assistant(needs.meet(assistant(outputs))))
            }
        }
    }
    let tools = conversation.tools.iter().map(|tool| Tool {
        function: Definition {
            name: tool.name,
            description: tool.description,
            parameters: tool.schema,
        },
    });

    let settings = &request.settings;
    let is_renamed = quirks.contains(&Quirk::MaxCompletionTokens);
    let limit = if is_renamed { "max_completion_tokens" } else { "max_tokens" };
    let mut own = json!({ limit: settings.max_output_tokens });
    if !settings.reasoning_effort.is_empty() {
        own["reasoning_effort"] = json!(settings.reasoning_effort);
    }
    if !quirks.contains(&Quirk::NoStreamOptions) {
        own["stream_options"] = json!({ "include_usage": true });
    }
    let options = options(request, own);
    serde_json::to_vec(&Body { options, tools: tools.collect(), messages: all })
}

fn add_inputs<'a>(
    all: &mut Vec<Message<'a>>,
    results: &'a [CallResult],
    messages: &'a [Vec<Input>],
    must_alternate: bool,
) {
    all.extend(results.iter().map(|result| Message::Tool {
        tool_call_id: &result.id,
        content: joined(&result.content),
    }));
    // A tool message can hold only text, so its images follow in a user message.
    let inputs = results.iter().flat_map(|result| &result.content).copied();
    let mut images: Vec<_> = inputs.filter(|input| matches!(input, Input::Image(_))).collect();
    if !images.is_empty() {
        images.insert(0, Input::Text("The tool results above came with these images."));
    }
    for inputs in [&images].into_iter().chain(messages).filter(|inputs| !inputs.is_empty()) {
        if must_alternate && matches!(all.last(), Some(Message::User { .. } | Message::Tool { .. }))
        {
            // Merging the two would change a message that was already sent.
            let content = Some(Cow::Borrowed("(no reply)"));
            all.push(Message::Assistant(Assistant { content, ..Assistant::default() }));
        }
        all.push(Message::User { content: content(inputs) });
    }
}

fn content<'a>(inputs: &[Input<'a>]) -> Content<'a> {
    if is_all_text(inputs) {
        return Content::Text(joined(inputs));
    }
    let parts = inputs.iter().map(|input| match *input {
        Input::Text(text) => Part::Text { text },
        Input::Image(url) => Part::ImageUrl { image_url: Url { url } },
        Input::Document { name, pages } => {
            Part::File { file: File { filename: name, file_data: pages } }
        }
    });
    Content::Parts(parts.collect())
}

fn assistant<'a>(outputs: &'a [(Output, ProviderData)]) -> Assistant<'a> {
    let mut message = Assistant::default();
    for (output, kept) in outputs {
        match output {
            Output::Text(text) => match &mut message.content {
                Some(content) => content.to_mut().push_str(text),
                None => message.content = Some(Cow::Borrowed(text)),
            },
            // Reasoning goes back in the field that it came in.
            Output::Reasoning(text) => match (kept.reasoning_details, kept.reasoning_field) {
                (Some(details), _) => message.reasoning_details = Some(details),
                (None, Some("reasoning")) => message.reasoning = Some(text),
                (None, _) => message.reasoning_content = Some(text),
            },
            Output::Call { id, name, arguments } => message.tool_calls.push(Call {
                id,
                function: Function { name, arguments: arguments.get() },
                extra_content: kept.extra_content,
            }),
            Output::Opaque => {}
        }
    }
    message
}
