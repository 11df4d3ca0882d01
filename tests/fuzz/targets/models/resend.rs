//! Checks that a decoded reply can be sent back. It is part of every later request, so a reply that
//! a server rejects would break its session for good.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContentBlock, Message, ModelSettings, Role, ToolResult};
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::error::ApiError;
use crate::protocol::{Protocol, text};
use crate::{PROTOCOLS, Reply, Request};

pub fn check(reply: Reply) {
    let request = answered(reply);
    let made = request.messages.iter().filter(|message| message.role() == Role::Tool).count();
    for protocol in PROTOCOLS {
        let body = protocol.encode(&request, &[]).unwrap();
        serde_json::from_slice::<IgnoredAny>(&body).unwrap();
        // A value that was nested almost as deeply as serde allows is now a little deeper.
        let Ok(body) = serde_json::from_slice::<Value>(&body) else { continue };
        let (calls, results) = match protocol {
            Protocol::Anthropic => anthropic(&body),
            Protocol::Responses => responses(&body),
            Protocol::Chat => chat(&body),
        };
        assert_eq!((calls.len(), HashSet::<_>::from_iter(&calls).len()), (made, made), "{body}");
        assert!(calls.iter().all(|id| !id.is_empty() && results.contains(id)), "{body}");
    }
}

pub fn check_rejection(error: &ApiError) {
    let content = vec![ContentBlock { block: Some(Block::Text("!".into())), ..Default::default() }];
    let request = answered(Reply { content, stop: Default::default(), usage: Default::default() });
    for protocol in PROTOCOLS {
        let rejection = error.examine(&request, protocol, &[]).unwrap_or_default();
        assert!(rejection.tools.is_empty() && rejection.parts.len() <= 2, "{rejection:?}");
        assert!(rejection.parts.iter().all(|part| part.block == 0 && part.image.is_none()));
    }
}

/// A question, the reply, and a result for each of its calls.
fn answered(mut reply: Reply) -> Request {
    let message = |role: Role, content| {
        Arc::new(Message { role: role.into(), content, ..Message::default() })
    };
    let only = |block| vec![ContentBlock { block: Some(block), ..Default::default() }];
    let mut results = Vec::new();
    for (position, part) in reply.content.iter_mut().enumerate() {
        assert!(part.block.is_some() || !part.provider_json.is_empty(), "an empty block");
        if let Some(Block::ToolCall(call)) = &mut part.block {
            call.call_id = position.to_string();
            let result = ToolResult { call_id: call.call_id.clone(), ..ToolResult::default() };
            results.push(message(Role::Tool, only(Block::ToolResult(result))));
        }
    }
    let question = message(Role::User, only(Block::Text("?".into())));
    Request {
        settings: ModelSettings::default(),
        context: Arc::default(),
        context_sequence: 0,
        messages: [vec![question, message(Role::Assistant, reply.content)], results].concat(),
        images: HashMap::new(),
        cache_key: String::new(),
    }
}

/// The ids of the calls, and those of the results.
type Ids<'a> = (Vec<&'a str>, Vec<&'a str>);

fn anthropic(body: &Value) -> Ids<'_> {
    let messages = items(&body["messages"]);
    assert!(messages.iter().all(|message| !items(&message["content"]).is_empty()), "{body}");
    let blocks = Vec::from_iter(messages.iter().flat_map(|message| items(&message["content"])));
    for block in &blocks {
        let is_valid = match text(&block["type"]) {
            "text" => !text(&block["text"]).trim().is_empty(),
            "thinking" => block["signature"].is_string(),
            "tool_use" => block["input"].is_object() && !text(&block["name"]).is_empty(),
            other => !other.is_empty(),
        };
        assert!(is_valid, "{block} in {body}");
    }
    (ids(&blocks, "tool_use", "id"), ids(&blocks, "tool_result", "tool_use_id"))
}

fn responses(body: &Value) -> Ids<'_> {
    let all = Vec::from_iter(items(&body["input"]));
    for item in &all {
        let is_valid = match text(&item["type"]) {
            "message" | "function_call" => item.get("id").is_none_or(Value::is_string),
            other => !other.is_empty(),
        };
        assert!(is_valid, "{item} in {body}");
    }
    (ids(&all, "function_call", "call_id"), ids(&all, "function_call_output", "call_id"))
}

fn chat(body: &Value) -> Ids<'_> {
    let messages = items(&body["messages"]);
    for message in messages {
        assert!(message["content"].is_string() || message["tool_calls"].is_array(), "{body}");
    }
    let calls = Vec::from_iter(messages.iter().flat_map(|message| items(&message["tool_calls"])));
    for call in &calls {
        let arguments = serde_json::from_str::<Value>(text(&call["function"]["arguments"]));
        assert!(arguments.is_ok_and(|arguments| arguments.is_object()), "{body}");
    }
    let results = messages.iter().map(|message| text(&message["tool_call_id"]));
    (ids(&calls, "function", "id"), results.collect())
}

fn ids<'a>(all: &[&'a Value], kind: &str, field: &str) -> Vec<&'a str> {
    all.iter().filter(|item| item["type"] == kind).map(|item| text(&item[field])).collect()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
