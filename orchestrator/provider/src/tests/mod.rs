//! Tests of the pure parts. Those over HTTP are in `tests/blackbox`.

mod built_in;
mod config;
mod decoding;
mod encoding;
mod errors;
mod outages;
mod printed_calls;
mod prompted_tools;
mod reasoning;
mod recordings;
mod rejections;
mod thinking;
mod usage;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::{
    ContentBlock, ContextOpened, Message, ModelSettings, Role, ToolCall, ToolResult, Usage,
};
use serde_json::Value;

use crate::config::Quirk;
use crate::draft::Draft;
use crate::endpoint::{self, Endpoint};
use crate::error::CallError;
use crate::protocol::Protocol;
use crate::sse::Events;
use crate::{ConfigError, Delta, Failure, Reply, Request};

const KEY: &str = "sk-test-0123456789";

/// The reply in a body that arrives in chunks of `size` bytes, and its live text.
fn decode_chunks(
    protocol: Protocol,
    body: &[u8],
    size: usize,
) -> Result<(Reply, String), CallError> {
    let mut live = String::new();
    let mut on_delta = |delta: Delta| {
        if let Delta::Text(text) = delta {
            live.push_str(text);
        }
    };
    let mut draft = Draft::new(&mut on_delta);
    let mut events = Events::new();
    for chunk in body.chunks(size) {
        events.push(chunk);
        while let Some(data) = events.next()? {
            protocol.decode(&data, &mut draft)?;
        }
    }
    Ok((draft.finish(protocol)?, live))
}

fn decode(protocol: Protocol, events: &[Value]) -> Result<Reply, CallError> {
    let body: String = events.iter().map(|event| format!("data: {event}\n\n")).collect();
    decode_chunks(protocol, body.as_bytes(), usize::MAX).map(|(reply, _)| reply)
}

fn encode(protocol: Protocol, request: &Request, quirks: &[Quirk]) -> Value {
    serde_json::from_slice(&protocol.encode(request, quirks).unwrap()).unwrap()
}

fn endpoints(
    tables: Value,
    variables: &[(&str, &str)],
) -> Result<BTreeMap<String, Endpoint>, ConfigError> {
    let variables = BTreeMap::from_iter(variables.iter().copied());
    let read = |name: &str| variables.get(name).map(ToString::to_string);
    endpoint::all(serde_json::from_value(tables).unwrap(), &read)
}

fn explain(error: impl Into<CallError>) -> Failure {
    let all = endpoints(serde_json::json!({}), &[("OPENAI_API_KEY", KEY)]).unwrap();
    error.into().explain("openai/m", &all["openai"], Usage::default())
}

fn request(messages: impl IntoIterator<Item = (Role, Vec<ContentBlock>)>) -> Request {
    let messages = (1..).zip(messages).map(|(sequence, (role, content))| {
        Arc::new(Message { role: role.into(), content, sequence, ..Message::default() })
    });
    Request {
        settings: ModelSettings { name: "provider/some/model".into(), ..Default::default() },
        context: Arc::new(ContextOpened::default()),
        context_sequence: 0,
        messages: messages.collect(),
        images: HashMap::new(),
        cache_key: String::new(),
        tenant_key: None,
    }
}

fn plain(block: Block) -> ContentBlock {
    ContentBlock { block: Some(block), ..Default::default() }
}

fn user(text: &str) -> (Role, Vec<ContentBlock>) {
    (Role::User, vec![plain(Block::Text(text.into()))])
}

/// A reply as it is logged, then a result for each of its calls.
fn answered(mut reply: Reply) -> Vec<(Role, Vec<ContentBlock>)> {
    let mut results = Vec::new();
    for (position, part) in reply.content.iter_mut().enumerate() {
        if let Some(Block::ToolCall(call)) = &mut part.block {
            call.call_id = position.to_string();
            let result = ToolResult { call_id: call.call_id.clone(), ..Default::default() };
            results.push((Role::Tool, vec![plain(Block::ToolResult(result))]));
        }
    }
    [(Role::Assistant, reply.content)].into_iter().chain(results).collect()
}

fn calls(reply: &Reply) -> impl Iterator<Item = &ToolCall> {
    reply.content.iter().filter_map(|part| match &part.block {
        Some(Block::ToolCall(call)) => Some(call),
        _ => None,
    })
}

fn text_of(reply: &Reply) -> String {
    let texts = reply.content.iter().filter_map(|part| match &part.block {
        Some(Block::Text(text)) => Some(text.as_str()),
        _ => None,
    });
    texts.collect()
}
