//! Accumulates a reply as it streams in. The decoders write to a [`Draft`], which bounds the
//! reply's size and number of blocks, and passes text on as live deltas.

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContentBlock, ModelStop, Reasoning, ToolCall, Usage};
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::error::CallError;
use crate::protocol::{Protocol, text};
use crate::{Delta, Reply};

pub(crate) const MAX_REPLY_BYTES: usize = 2 << 20;
pub(crate) const MAX_PARTS: usize = 4096;

pub(crate) struct Draft<'a> {
    /// In the order in which they began.
    pub parts: Vec<Part>,
    pub usage: Usage,
    /// Set once the server has said why the reply ends.
    pub stop: Option<ModelStop>,
    /// Whether the stream's final event has arrived.
    pub ended: bool,
    bytes: usize,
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
        let usage = Usage::default();
        Self { parts: Vec::new(), usage, stop: None, ended: false, bytes: 0, on_delta }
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
            Kind::Text if !text.is_empty() => (self.on_delta)(Delta::Text(text)),
            Kind::Reasoning if !text.is_empty() => (self.on_delta)(Delta::Reasoning(text)),
            _ => {}
        }
        Ok(())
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

    /// Sets the usage from OpenAI's figures, whose input includes cached tokens.
    pub fn set_inclusive_usage(&mut self, input: &Value, details: &Value, output: &Value) {
        let count = |value| tokens(value).unwrap_or_default();
        let read = &details["cached_tokens"];
        let written = &details["cache_write_tokens"];
        self.usage = Usage {
            input_tokens: (count(input) - count(read) - count(written)).max(0),
            output_tokens: count(output),
            cache_read_tokens: count(read),
            cache_write_tokens: count(written),
            ..Usage::default()
        };
    }

    /// The reply, once the stream is over.
    pub fn finish(&mut self, protocol: Protocol) -> Result<Reply, CallError> {
        // Not every Chat Completions server sends `[DONE]`.
        if !self.ended && protocol != Protocol::Chat {
            return Err(CallError::Unfinished);
        }
        let stop = self.stop.ok_or(CallError::Unfinished)?;
        let last_call = self.parts.iter().rposition(|part| part.kind == Kind::Call);
        let content = self.parts.drain(..).enumerate().filter_map(|(position, mut part)| {
            let stopped_here = stop != ModelStop::Finished && Some(position) == last_call;
            part.truncated |=
                stop == ModelStop::Refusal || (stopped_here && part.text.trim().is_empty());
            part.into_block(protocol)
        });
        Ok(Reply { content: content.collect(), stop, usage: self.usage })
    }
}

impl Part {
    fn into_block(mut self, protocol: Protocol) -> Option<ContentBlock> {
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
        Some(ContentBlock { block, provider_json })
    }
}

/// A count of tokens, small enough that sums of them cannot overflow.
pub(crate) fn tokens(value: &Value) -> Option<i64> {
    value.as_i64().map(|count| count.clamp(0, i32::MAX.into()))
}
