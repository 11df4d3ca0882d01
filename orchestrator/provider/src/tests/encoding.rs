//! The request bodies that each protocol's encoder produces.

use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContextOpened, Image, ModelSettings, Role, ToolCall, ToolDefinition};
use bytes::Bytes;
use serde_json::{Value, json};

use super::{answered, encode, plain, request, user};
use crate::config::Quirk;
use crate::protocol::Protocol::{Anthropic, Chat, Responses};
use crate::{Reply, Request};

fn configured(extra_json: &str) -> Request {
    let mut request = request([user("hi")]);
    request.cache_key = "session".into();
    request.settings = ModelSettings {
        max_output_tokens: Some(100),
        reasoning_effort: "low".into(),
        temperature: Some(0.5),
        top_p: Some(1.0),
        extra_json: extra_json.into(),
        ..request.settings
    };
    let tool = ToolDefinition {
        name: "f".into(),
        description: "d".into(),
        input_schema_json: r#"{"type":"object"}"#.into(),
    };
    let context =
        ContextOpened { system_prompt: "s".into(), tools: vec![tool], model_name: "".into() };
    Request { context: Arc::new(context), ..request }
}

fn with_calls(ids: &[&str]) -> Request {
    let call = |id: &&str| ToolCall { provider_call_id: id.to_string(), ..ToolCall::default() };
    let content = ids.iter().map(|id| plain(Block::ToolCall(call(id)))).collect();
    let reply = Reply { content, stop: Default::default(), usage: Default::default() };
    request([user("hi")].into_iter().chain(answered(reply)).chain([user("more")]))
}

fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn settings_are_encoded_with_each_protocols_field_names() {
    let (request, schema) = (configured(""), json!({ "type": "object" }));
    let cached =
        |t| json!([{ "type": "text", "text": t, "cache_control": { "type": "ephemeral" } }]);
    let anthropic = json!({
        "model": "some/model", "stream": true, "temperature": 0.5, "top_p": 1.0,
        "max_tokens": 100, "thinking": { "type": "adaptive" }, "output_config": { "effort": "low" },
        "tools": [{ "name": "f", "description": "d", "input_schema": schema }],
        "system": cached("s"),
        "messages": [{ "role": "user", "content": cached("hi") }],
    });
    assert_eq!(encode(Anthropic, &request, &[]), anthropic);

    let content = json!([{ "type": "input_text", "text": "hi" }]);
    let responses = json!({
        "model": "some/model", "stream": true, "temperature": 0.5, "top_p": 1.0,
        "max_output_tokens": 100, "reasoning": { "effort": "low" }, "prompt_cache_key": "session",
        "store": false, "include": ["reasoning.encrypted_content"],
        "tools": [{
            "type": "function", "name": "f", "description": "d", "parameters": schema,
            "strict": false,
        }],
        "instructions": "s",
        "input": [{ "type": "message", "role": "user", "content": content }],
    });
    assert_eq!(encode(Responses, &request, &[]), responses);

    let function = json!({ "name": "f", "description": "d", "parameters": schema });
    let chat = json!({
        "model": "some/model", "stream": true, "temperature": 0.5, "top_p": 1.0,
        "max_tokens": 100, "reasoning_effort": "low", "stream_options": { "include_usage": true },
        "tools": [{ "type": "function", "function": function }],
        "messages": [{ "role": "system", "content": "s" }, { "role": "user", "content": "hi" }],
    });
    assert_eq!(encode(Chat, &request, &[]), chat);
}

#[test]
fn what_is_not_set_is_not_sent() {
    let messages = json!([{ "role": "user", "content": "hi" }]);
    let expected = json!({ "model": "some/model", "stream": true, "messages": messages });
    assert_eq!(encode(Chat, &request([user("hi")]), &[Quirk::NoStreamOptions]), expected);
}

#[test]
fn extra_fields_merge_with_ours_and_null_removes_one() {
    let request = configured(r#"{"reasoning":{"summary":"auto"},"include":null,"seed":1}"#);
    let body = encode(Responses, &request, &[]);
    assert_eq!(body["reasoning"], json!({ "effort": "low", "summary": "auto" }));
    assert_eq!((body.get("include"), &body["seed"]), (None, &json!(1)));
}

#[test]
fn quirks_rename_the_limit_and_turn_off_caching() {
    let body = encode(Chat, &configured(""), &[Quirk::MaxCompletionTokens]);
    assert_eq!((body.get("max_tokens"), &body["max_completion_tokens"]), (None, &json!(100)));
    for protocol in [Anthropic, Responses] {
        let body = encode(protocol, &configured(""), &[Quirk::NoPromptCaching]);
        assert!(!body.to_string().contains("cache"), "{body}");
    }
}

#[test]
fn a_call_keeps_its_id_unless_that_is_invalid_or_taken() {
    let request = with_calls(&["call_1", "call_1", "a.b:0", "b00000001", "abcDEF123"]);
    let ids = |quirks| each(&encode(Chat, &request, quirks)["messages"][1]["tool_calls"], "id");
    assert_eq!(ids(&[]), json!(["call_1", "b00000001", "b00000002", "b00000003", "abcDEF123"]));
    let short = json!(["b00000001", "b00000002", "b00000003", "b00000004", "abcDEF123"]);
    assert_eq!(ids(&[Quirk::ShortCallIds]), short);
}

#[test]
fn roles_alternate_for_a_server_that_needs_it() {
    let body = encode(Chat, &with_calls(&["a"]), &[Quirk::AlternateRoles]);
    let roles = json!(["user", "assistant", "tool", "assistant", "user"]);
    assert_eq!(each(&body["messages"], "role"), roles);
}

#[test]
fn an_image_that_would_be_refused_becomes_text() {
    let image = |media_type: &str, blob_id: &str| {
        plain(Block::Image(Image { media_type: media_type.into(), blob_id: blob_id.into() }))
    };
    let mut images = vec![
        image("image/svg+xml", "small"),
        image("image/png", "large"),
        image("image/png", "lost"),
    ];
    images.push(image("image/png", "small"));
    let mut request = request([(Role::User, images)]);
    request.images.insert("small".into(), Bytes::from("png"));
    request.images.insert("large".into(), Bytes::from(vec![0; 4 << 20]));

    let content = encode(Anthropic, &request, &[])["messages"][0]["content"].take();
    assert_eq!(each(&content, "type"), json!(["text", "text", "text", "image"]));
    let source = json!({ "type": "base64", "media_type": "image/png", "data": "cG5n" });
    assert_eq!(content[3]["source"], source);
}

#[test]
fn results_are_sent_in_the_order_of_their_calls() {
    let mut shuffled = with_calls(&["a", "b", "c"]);
    shuffled.messages[2..5].rotate_left(1);
    for protocol in [Anthropic, Responses, Chat] {
        let ordered = encode(protocol, &with_calls(&["a", "b", "c"]), &[]);
        assert_eq!(encode(protocol, &shuffled, &[]), ordered);
    }
}

#[test]
fn a_document_that_would_be_refused_becomes_text() {
    let document = |media_type: &str, blob_id: &str| {
        let (media_type, blob_id) = (media_type.into(), blob_id.into());
        plain(Block::Document(berth_api::v1::Document {
            media_type,
            blob_id,
            name: "a.pdf".into(),
        }))
    };
    let pdf = |blob_id| document("application/pdf", blob_id);
    let documents = vec![document("text/csv", "small"), pdf("lost"), pdf("huge"), pdf("small")];
    let mut request = request([(Role::User, documents)]);
    request.images.insert("small".into(), Bytes::from("pdf"));
    request.images.insert("huge".into(), Bytes::from(vec![0; 19 << 20]));

    let content = encode(Anthropic, &request, &[])["messages"][0]["content"].take();
    assert_eq!(each(&content, "type"), json!(["text", "text", "text", "document"]));
    let source = json!({ "type": "base64", "media_type": "application/pdf", "data": "cGRm" });
    assert_eq!(content[3]["source"], source);
}
