//! Turns logged messages into a conversation that a provider will accept.
//!
//! The log holds whatever happened: interrupted replies, invalid arguments, another provider's ids.
//! A provider that rejects one such message would reject every later request of the session, so
//! they are all repaired here, once for the three protocols.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use berth_api::v1::content_block::Block;
use berth_api::v1::{Aside, ContentBlock, Document, Image, Message, Role, ToolCall};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::Request;
use crate::config::Quirk;
use crate::media::{Blobs, Media};
use crate::protocol::Protocol;
use crate::reasoning::Recipient;

const MAX_TOOL_NAME_BYTES: usize = 64;

pub(crate) struct Conversation<'a> {
    pub system: Option<&'a str>,
    pub tools: Vec<Tool<'a>>,
    /// The sides alternate.
    pub sides: Vec<Side<'a>>,
}

pub(crate) struct Tool<'a> {
    pub name: &'a str,
    pub description: &'a str,
    pub schema: &'a RawValue,
}

/// Consecutive messages from one side of the conversation.
pub(crate) enum Side<'a> {
    /// Every protocol requires tool results to come directly after their calls.
    User {
        results: Vec<CallResult<'a>>,
        messages: Vec<Vec<Input<'a>>>,
    },
    Assistant(Vec<(Output<'a>, ProviderData<'a>)>),
}

pub(crate) struct CallResult<'a> {
    pub id: Cow<'a, str>,
    pub content: Vec<Input<'a>>,
    pub is_error: bool,
    /// Its call's position among all calls.
    position: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Text(&'a str),
    Image(Media<'a>),
    Document { name: &'a str, pages: Media<'a> },
}

pub(crate) enum Output<'a> {
    Text(&'a str),
    Reasoning(&'a str),
    Call {
        id: Cow<'a, str>,
        name: Cow<'a, str>,
        arguments: &'a RawValue,
    },
    /// Only the provider understands it. It is in `ProviderData::block`.
    Opaque,
}

/// A block's `provider_json`: the data that the decoder kept so that the encoder can send it back.
#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub(crate) struct ProviderData<'a> {
    pub protocol: &'a str,
    /// The model that sent it. Unset in data that 0.1.0 kept.
    pub model: Option<String>,
    /// The whole block, to be sent back as it came.
    pub block: Option<&'a RawValue>,
    pub signature: Option<&'a RawValue>,
    pub citations: Option<&'a RawValue>,
    pub id: Option<&'a RawValue>,
    pub phase: Option<&'a RawValue>,
    pub extra_content: Option<&'a RawValue>,
    pub reasoning_details: Option<&'a RawValue>,
    pub reasoning_field: Option<&'a str>,
}

impl<'a> Conversation<'a> {
    pub fn new(request: &'a Request, protocol: Protocol, quirks: &[Quirk]) -> Self {
        let mut builder = Builder {
            recipient: Recipient::new(&request.settings.name, protocol),
            context_sequence: request.context_sequence,
            media: Blobs::of(request, protocol),
            ids: WireIds { short: quirks.contains(&Quirk::ShortCallIds), ..WireIds::default() },
            sides: Vec::new(),
        };
        for message in &request.messages {
            match message.role() {
                Role::Assistant => builder.add_reply(message),
                Role::User | Role::Tool | Role::Unspecified => builder.add_input(message),
            }
        }
        let tools = request.context.tools.iter().map(|tool| Tool {
            name: &tool.name,
            description: &tool.description,
            schema: raw(&tool.input_schema_json).unwrap_or_else(|| literal(r#"{"type":"object"}"#)),
        });
        Self {
            system: unless_blank(&request.context.system_prompt),
            tools: tools.collect(),
            sides: builder.sides,
        }
    }
}

struct Builder<'a> {
    recipient: Recipient<'a>,
    context_sequence: i64,
    media: Blobs<'a>,
    ids: WireIds<'a>,
    sides: Vec<Side<'a>>,
}

impl<'a> Builder<'a> {
    fn add_reply(&mut self, message: &'a Message) {
        let is_current = message.sequence >= self.context_sequence;
        let mut outputs: Vec<_> =
            message.content.iter().filter_map(|block| self.output(block, is_current)).collect();
        // A truncated reply may end in reasoning, but providers require something to follow it.
        while let Some((Output::Reasoning(_), _)) = outputs.last() {
            outputs.pop();
        }
        match self.sides.last_mut() {
            _ if outputs.is_empty() => {}
            Some(Side::Assistant(earlier)) => earlier.append(&mut outputs),
            _ => self.sides.push(Side::Assistant(outputs)),
        }
    }

    fn output(
        &mut self,
        block: &'a ContentBlock,
        is_current: bool,
    ) -> Option<(Output<'a>, ProviderData<'a>)> {
        let kept = (!block.provider_json.is_empty())
            .then(|| serde_json::from_str::<ProviderData>(&block.provider_json).ok())
            .flatten()
            .filter(|kept| self.recipient.takes(kept, is_current));
        let output = match &block.block {
            Some(Block::Text(text)) => Output::Text(unless_blank(text)?),
            Some(Block::Reasoning(reasoning)) if kept.is_some() => {
                Output::Reasoning(&reasoning.text)
            }
            Some(Block::ToolCall(call)) => Output::Call {
                id: self.ids.assign(call),
                name: tool_name(&call.name),
                arguments: arguments(call),
            },
            None if kept.is_some() => Output::Opaque,
            _ => return None,
        };
        let mut kept = kept.unwrap_or_default();
        // In any epoch, commentary that lost its phase would be read as an answer.
        if block.aside() == Aside::Commentary {
            kept.phase = Some(literal(r#""commentary""#));
        }
        Some((output, kept))
    }

    fn add_input(&mut self, message: &'a Message) {
        let mut new_results = Vec::new();
        let mut inputs = Vec::new();
        for block in message.content.iter().filter_map(|block| block.block.as_ref()) {
            match block {
                Block::Text(text) => inputs.extend(unless_blank(text).map(Input::Text)),
                Block::Image(image) => inputs.push(self.image(image)),
                Block::Document(document) => inputs.push(self.document(document)),
                Block::ToolResult(result) => {
                    let Some((position, id)) = self.ids.unanswered.remove(result.call_id.as_str())
                    else {
                        continue;
                    };
                    let text = unless_blank(&result.text).unwrap_or("(no output)");
                    let mut content = vec![Input::Text(text)];
                    content.extend(result.images.iter().map(|image| self.image(image)));
                    new_results.push(CallResult {
                        id,
                        content,
                        is_error: result.is_error,
                        position,
                    });
                }
                Block::Reasoning(_) | Block::ToolCall(_) => {}
            }
        }
        if inputs.is_empty() && new_results.is_empty() {
            inputs.push(Input::Text("(empty message)"));
        }
        let inputs = (!inputs.is_empty()).then_some(inputs);
        if let Some(Side::User { results, messages }) = self.sides.last_mut() {
            results.append(&mut new_results);
            // Parallel calls finish in any order, and a server's chat template may not show ids.
            results.sort_by_key(|result| result.position);
            messages.extend(inputs);
        } else {
            self.sides.push(Side::User { results: new_results, messages: Vec::from_iter(inputs) });
        }
    }

    fn image(&self, image: &'a Image) -> Input<'a> {
        self.media.image(image).map_or_else(Input::Text, Input::Image)
    }

    fn document(&self, document: &'a Document) -> Input<'a> {
        let name = unless_blank(&document.name).unwrap_or("document.pdf");
        let pages = self.media.document(document);
        pages.map_or_else(Input::Text, |pages| Input::Document { name, pages })
    }
}

/// Gives each call an id that is valid and unique. An id depends only on earlier calls, so it is
/// the same in every request.
#[derive(Default)]
struct WireIds<'a> {
    short: bool,
    used: HashSet<Cow<'a, str>>,
    generated: usize,
    /// By Berth's id for the call.
    unanswered: HashMap<&'a str, (usize, Cow<'a, str>)>,
}

impl<'a> WireIds<'a> {
    fn assign(&mut self, call: &'a ToolCall) -> Cow<'a, str> {
        let mut id = Cow::Borrowed(call.provider_call_id.as_str());
        while !(self.is_valid(&id) && self.used.insert(id.clone())) {
            self.generated += 1;
            id = Cow::Owned(format!("b{:08x}", self.generated));
        }
        self.unanswered.insert(&call.call_id, (self.used.len(), id.clone()));
        id
    }

    /// Anthropic Messages limits the characters, and Chat Completions the length.
    fn is_valid(&self, id: &str) -> bool {
        if self.short {
            id.len() == 9 && id.chars().all(|c| c.is_ascii_alphanumeric())
        } else {
            (1..=40).contains(&id.len()) && id.chars().all(is_name_character)
        }
    }
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

/// Repairs a tool's name. A model can invent one that its own provider rejects in a later request.
fn tool_name(name: &str) -> Cow<'_, str> {
    if name.is_empty() {
        return Cow::Borrowed("unnamed");
    }
    if name.len() <= MAX_TOOL_NAME_BYTES && name.chars().all(is_name_character) {
        return Cow::Borrowed(name);
    }
    let characters = name.chars().take(MAX_TOOL_NAME_BYTES);
    Cow::Owned(characters.map(|c| if is_name_character(c) { c } else { '_' }).collect())
}

/// The arguments as the model wrote them if they are an object, since servers parse them again.
fn arguments(call: &ToolCall) -> &RawValue {
    // A raw value alone would let through lone surrogates and any depth.
    let is_object = serde_json::from_str::<Map<String, Value>>(&call.arguments_json).is_ok();
    is_object.then(|| raw(&call.arguments_json)).flatten().unwrap_or_else(|| literal("{}"))
}

fn raw(json: &str) -> Option<&RawValue> {
    serde_json::from_str(json).ok()
}

pub(crate) fn literal(json: &'static str) -> &'static RawValue {
    raw(json).unwrap_or(RawValue::NULL)
}

fn unless_blank(text: &str) -> Option<&str> {
    (!text.trim().is_empty()).then_some(text)
}

/// The texts among `inputs`, as one.
pub(crate) fn joined<'a>(inputs: &[Input<'a>]) -> Cow<'a, str> {
    if let [Input::Text(text)] = inputs {
        return Cow::Borrowed(text);
    }
    let texts = inputs.iter().filter_map(|input| match input {
        Input::Text(text) => Some(*text),
        Input::Image(_) | Input::Document { .. } => None,
    });
    Cow::Owned(texts.collect::<Vec<_>>().join("\n\n"))
}

pub(crate) fn is_all_text(inputs: &[Input]) -> bool {
    inputs.iter().all(|input| matches!(input, Input::Text(_)))
}
