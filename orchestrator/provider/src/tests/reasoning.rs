//! Which reasoning goes back to a model after an epoch ends, or after a change of model.

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContentBlock, Reasoning, ToolCall};
use serde_json::{Value, json};

use super::{answered, encode, plain, request, user};
use crate::Reply;
use crate::protocol::Protocol::{self, Anthropic, Chat, Responses};
use crate::reasoning::attribute;

/// A request to `model` in a new epoch. `author` made a call with `kept`, and then one with nothing.
fn after_pruning(protocol: Protocol, author: &str, model: &str, mut kept: Value) -> Value {
    let call = Block::ToolCall(ToolCall::default());
    let thought = Block::Reasoning(Reasoning { text: "Hm".into() });
    let is_on_call = kept.get("extra_content").is_some();
    kept["protocol"] = protocol.name().into();
    let with = |block| ContentBlock {
        block: Some(block),
        provider_json: kept.to_string(),
        ..Default::default()
    };
    let first = if is_on_call {
        vec![with(call.clone())]
    } else {
        vec![with(thought), plain(call.clone())]
    };
    let replies = [first, vec![plain(call)]].into_iter().flat_map(|content| {
        let reply = Reply { content, stop: Default::default(), usage: Default::default() };
        answered(attribute(reply, author))
    });
    let mut request = request([user("Hi")].into_iter().chain(replies));
    request.settings.name = model.into();
    request.context_sequence = 99;
    encode(protocol, &request, &[])
}

#[test]
fn only_claudes_reasoning_ends_with_its_epoch() {
    let details =
        |format| json!({ "reasoning_details": [{ "signature": "KEPT", "format": format }] });
    for (protocol, model, kept, is_sent) in [
        (Anthropic, "p/alias", json!({ "signature": "KEPT" }), false),
        (Anthropic, "p/deepseek-v4", json!({ "signature": "KEPT" }), true),
        (Responses, "p/gpt", json!({ "block": { "id": "KEPT" } }), true),
        (Chat, "p/alias", details("anthropic-claude-v1"), false),
        (Chat, "p/anthropic/claude", details("other"), false),
        (Chat, "p/alias", details("google-gemini-v1"), true),
    ] {
        let has = |author| {
            after_pruning(protocol, author, model, kept.clone()).to_string().contains("KEPT")
        };
        assert_eq!((has(model), has("p/other")), (is_sent, false), "{model} {kept}");
    }
}

#[test]
fn every_call_to_gemini_has_a_signature_or_its_stand_in() {
    let kept = json!({ "extra_content": { "google": { "thought_signature": "own" } } });
    let signatures = |author, model| {
        let body = after_pruning(Chat, author, model, kept.clone());
        let of =
            |index: usize| &body["messages"][index]["tool_calls"][0]["extra_content"]["google"];
        json!([of(1)["thought_signature"], of(3)["thought_signature"]])
    };
    let skip = "skip_thought_signature_validator";
    assert_eq!(signatures("p/alias", "p/alias"), json!(["own", skip]));
    assert_eq!(signatures("p/other", "p/google/Gemini-3"), json!([skip, skip]));
    assert_eq!(signatures("p/gemini-3", "p/other"), json!([null, null]));
}

#[test]
fn every_message_with_calls_to_deepseek_has_reasoning_even_if_empty() {
    let reasoning = |author, model| {
        let body =
            after_pruning(Chat, author, model, json!({ "reasoning_field": "reasoning_content" }));
        json!([body["messages"][1]["reasoning_content"], body["messages"][3]["reasoning_content"]])
    };
    assert_eq!(reasoning("p/alias", "p/alias"), json!(["Hm", ""]));
    assert_eq!(reasoning("p/other", "p/deepseek-v4"), json!(["", ""]));
    assert_eq!(reasoning("p/other", "p/deepseek-r1-distill-llama"), json!([null, null]));
}
