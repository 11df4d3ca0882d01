//! Accumulates a reply as it streams in. The decoders write to a [`Draft`], which bounds the
//! reply's size and number of blocks, separates thinking from text, and passes both on as live
//! deltas.

use berth_api::v1::content_block::Block;
use berth_api::v1::{Aside, ContentBlock, ModelStop, Reasoning, ToolCall, Usage};
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::error::CallError;
use crate::markup::thinking::{self, Channel, Piece, Splitter};
use crate::protocol::{Protocol, text};
use crate::usage::AnthropicReports;
use crate::{Delta, Reply};

pub(crate) const MAX_REPLY_BYTES: usize = 2 << 20;
pub(crate) const MAX_PARTS: usize = 4096;

pub(crate) struct Draft<'a> {
    /// In the order in which they began.
    pub parts: Vec<Part>,
    pub usage: Usage,
    pub usage_reports: AnthropicReports,
    /// Set once the server has said why the reply ends.
    pub stop: Option<ModelStop>,
    /// Whether the stream's final event has arrived.
    pub ended: bool,
    bytes: usize,
    /// The position of the text that is streaming, and what splits it for the live deltas.
    live: Option<(usize, Splitter)>,
    on_delta: &'a mut (dyn FnMut(Delta<'_>) + Send),
}

pub(crate) struct Part {
    /// The server's number for it.
    pub index: Option<u64>,
    pub kind: Kind,
    /// Text, reasoning or arguments.
    pub text: String,
    pub call_id: String,
    pub name: String,
    /// Whether the server said that the call is unfinished.
    pub truncated: bool,
    /// Becomes `provider_json`, and comes back as `conversation::ProviderData`.
    pub kept: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Text,
    Reasoning,
    Call,
    Opaque,
}

impl<'a> Draft<'a> {
    pub fn new(on_delta: &'a mut (dyn FnMut(Delta<'_>) + Send)) -> Self {
        Self {
            parts: Vec::new(),
            usage: Usage::default(),
            usage_reports: AnthropicReports::default(),
            stop: None,
            ended: false,
            bytes: 0,
            live: None,
            on_delta,
        }
    }

    /// Starts a part and returns its position.
    pub fn begin(&mut self, index: Option<u64>, kind: Kind) -> Result<usize, CallError> {
        if self.parts.len() == MAX_PARTS {
            return Err(CallError::TooLarge);
        }
        self.parts.push(Part {
            index,
            kind,
            text: String::new(),
            call_id: String::new(),
            name: String::new(),
            truncated: false,
            kept: Map::new(),
        });
        Ok(self.parts.len() - 1)
    }

    /// The position of the latest part with this index.
    pub fn find(&self, index: Option<u64>) -> Option<usize> {
        self.parts.iter().rposition(|part| part.index == index)
    }

    pub fn find_or_begin(&mut self, index: Option<u64>, kind: Kind) -> Result<usize, CallError> {
        let found = self.parts.iter().rposition(|part| part.index == index && part.kind == kind);
        found.map_or_else(|| self.begin(index, kind), Ok)
    }

    pub fn append(&mut self, position: usize, text: &str) -> Result<(), CallError> {
        self.count_bytes(text.len())?;
        let part = &mut self.parts[position];
        part.text.push_str(text);
        match part.kind {
            Kind::Text if !text.is_empty() => self.stream_text(position, text),
            Kind::Reasoning if !text.is_empty() => (self.on_delta)(Delta::Reasoning(text)),
            _ => {}
        }
        Ok(())
    }

    fn stream_text(&mut self, position: usize, text: &str) {
        if self.live.as_ref().is_some_and(|(streaming, _)| *streaming != position) {
            self.end_text();
        }
        let begin =
            || (position, Splitter::new(self.parts[..position].iter().any(Part::is_reasoning)));
        let (_, splitter) = self.live.get_or_insert_with(begin);
        let pieces = splitter.push(text);
        self.show(position, pieces);
    }

    fn end_text(&mut self) {
        if let Some((position, splitter)) = self.live.take() {
            self.show(position, splitter.finish());
        }
    }

    fn show(&mut self, position: usize, pieces: Vec<Piece>) {
        let is_commentary = self.parts[position].is_commentary();
        for piece in &pieces {
            (self.on_delta)(match piece {
                Piece::Text(Channel::Answer, text) if !is_commentary => Delta::Text(text),
                Piece::Text(Channel::Answer | Channel::Commentary, text) => Delta::Commentary(text),
                Piece::Text(Channel::Reasoning, text) => Delta::Reasoning(text),
                Piece::Text(Channel::Call, _) => continue,
                Piece::Retraction => Delta::Retraction,
            });
        }
    }

    /// Fills in a call's id and name, where they are given.
    pub fn identify(
        &mut self,
        position: usize,
        call_id: &str,
        name: &str,
    ) -> Result<(), CallError> {
        for given in [call_id, name] {
            let part = &self.parts[position];
            if given != part.call_id && given != part.name {
                self.count_bytes(given.len())?;
            }
        }
        let part = &mut self.parts[position];
        for (field, given) in [(&mut part.call_id, call_id), (&mut part.name, name)] {
            if !given.is_empty() {
                given.clone_into(field);
            }
        }
        Ok(())
    }

    /// Keeps a value that must be sent back with the part, unless it is one that servers would
    /// reject.
    pub fn keep(&mut self, position: usize, field: &str, value: &Value) -> Result<(), CallError> {
        let is_valid = match field {
            "block" => !text(&value["type"]).is_empty(),
            "id" | "phase" | "signature" => value.is_string(),
            _ => !value.is_null(),
        };
        if is_valid && self.parts[position].kept.get(field) != Some(value) {
            self.count_bytes(value.to_string().len())?;
            self.parts[position].kept.insert(field.to_owned(), value.clone());
        }
        Ok(())
    }

    /// Appends to a list that must be sent back with the part.
    pub fn keep_in_list(
        &mut self,
        position: usize,
        field: &str,
        item: &Value,
    ) -> Result<(), CallError> {
        self.count_bytes(item.to_string().len())?;
        let list = self.parts[position].kept.entry(field).or_insert(Value::Array(Vec::new()));
        if let Value::Array(items) = list {
            items.push(item.clone());
        }
        Ok(())
    }

    /// A number that changes whenever the reply grows.
    pub fn progress(&self) -> usize {
        self.bytes + self.parts.len()
    }

    /// Counts bytes toward the reply's limit.
    pub fn count_bytes(&mut self, bytes: usize) -> Result<(), CallError> {
        self.bytes += bytes;
        if self.bytes > MAX_REPLY_BYTES { Err(CallError::TooLarge) } else { Ok(()) }
    }

    /// The reply, once the stream is over.
    pub fn finish(&mut self, protocol: Protocol) -> Result<Reply, CallError> {
        // Not every Chat Completions server sends `[DONE]`.
        if !self.ended && protocol != Protocol::Chat {
            return Err(CallError::Unfinished);
        }
        let stop = self.stop.ok_or(CallError::Unfinished)?;
        self.end_text();
        let last_call = self.parts.iter().rposition(|part| part.kind == Kind::Call);
        let first_reasoning = self.parts.iter().position(Part::is_reasoning);
        let content = self.parts.drain(..).enumerate().flat_map(|(position, mut part)| {
            let stopped_here = stop != ModelStop::Finished && Some(position) == last_call;
            part.truncated |=
                stop == ModelStop::Refusal || (stopped_here && part.text.trim().is_empty());
            let follows_reasoning = first_reasoning.is_some_and(|first| first < position);
            part.take_asides(follows_reasoning).into_iter().chain(part.into_block(protocol))
        });
        Ok(Reply { content: content.collect(), stop, usage: self.usage })
    }
}

impl Part {
    fn is_reasoning(&self) -> bool {
        self.kind == Kind::Reasoning
    }

    fn is_commentary(&self) -> bool {
        self.kind == Kind::Text && self.kept.get("phase").is_some_and(|it| it == "commentary")
    }

    /// Moves the thinking and commentary that are marked up in a text into blocks of their own.
    fn take_asides(&mut self, follows_reasoning: bool) -> Vec<ContentBlock> {
        let mut blocks = Vec::new();
        if self.kind != Kind::Text {
            return blocks;
        }
        let split = thinking::split(&self.text, follows_reasoning);
        self.text = split.answer;
        if !split.reasoning.trim().is_empty() {
            let block = Some(Block::Reasoning(Reasoning { text: split.reasoning.trim().into() }));
            blocks.push(ContentBlock { block, ..Default::default() });
        }
        if !split.commentary.is_empty() {
            let (block, aside) = (Some(Block::Text(split.commentary)), Aside::Commentary.into());
            blocks.push(ContentBlock { block, aside, ..Default::default() });
        }
        blocks
    }

    fn into_block(mut self, protocol: Protocol) -> Option<ContentBlock> {
        let aside = if self.is_commentary() { Aside::Commentary } else { Aside::Unspecified };
        let block = match self.kind {
            Kind::Text if self.text.is_empty() => return None,
            Kind::Reasoning if self.text.is_empty() && self.kept.is_empty() => return None,
            Kind::Opaque if !self.kept.contains_key("block") => return None,
            Kind::Text => Some(Block::Text(self.text)),
            Kind::Reasoning => Some(Block::Reasoning(Reasoning { text: self.text })),
            Kind::Opaque => None,
            Kind::Call => {
                // Some servers encode the arguments twice, as a JSON string that holds the object.
                while let Ok(inner) = serde_json::from_str::<String>(&self.text)
                    && (inner.trim().is_empty() || inner.trim_start().starts_with(['{', '"']))
                {
                    self.text = inner;
                }
                if !self.truncated && matches!(self.text.trim(), "" | "null") {
                    self.text = "{}".to_owned();
                }
                // Whether the call is incomplete is decided by parsing its arguments, since servers
                // misreport why they stopped.
                let parsed = serde_json::from_str::<IgnoredAny>(&self.text);
                Some(Block::ToolCall(ToolCall {
                    name: self.name,
                    incomplete: self.truncated || parsed.is_err_and(|error| error.is_eof()),
                    arguments_json: self.text,
                    provider_call_id: self.call_id,
                    ..Default::default()
                }))
            }
        };
        let mut provider_json = String::new();
        if !self.kept.is_empty() {
            self.kept.insert("protocol".to_owned(), protocol.name().into());
            provider_json = Value::Object(self.kept).to_string();
        }
        Some(ContentBlock { block, provider_json, aside: aside.into() })
    }
}
