//! Checks a model's own text, for the thinking and tool calls that are marked up in it.

use berth_api::v1::content_block::Block;
use berth_api::v1::{Aside, ToolDefinition};
use serde_json::json;

use crate::markup::calls;
use crate::protocol::Protocol;

/// Streams `text` whole, and in pieces of `size` characters.
pub fn check(text: &str, size: usize) {
    let decode = |size| crate::decode(Protocol::Chat, stream(text, size).as_bytes(), usize::MAX);
    let whole = decode(usize::MAX);
    assert_eq!(whole, decode(size));
    let (Ok(reply), live) = whole else { return };

    let texts = reply.content.iter().filter_map(|part| match &part.block {
        Some(Block::Text(text)) if part.aside() == Aside::Unspecified => Some(text.as_str()),
        _ => None,
    });
    let answer: String = texts.collect();
    // A printed call is not shown live.
    assert!(answer.starts_with(&live.text), "{answer:?} {live:?}");
    if !text.contains(['<', '[', '◁']) && !text.contains("assistantfinal") {
        assert_eq!((answer.as_str(), live.text.as_str()), (text, text));
    }

    let tools = [ToolDefinition { name: "bash".into(), ..ToolDefinition::default() }];
    let reply = calls::resolve(reply, &tools);
    for part in &reply.content {
        if let Some(Block::ToolCall(call)) = &part.block {
            assert!(call.arguments_json.starts_with('{'), "{call:?}");
            assert!(text.contains(&call.arguments_json), "altered arguments: {call:?}");
        }
    }
    crate::resend::check(reply);
}

fn stream(text: &str, size: usize) -> String {
    let characters = Vec::from_iter(text.chars());
    let events = characters.chunks(size).map(|piece| {
        let chunk = json!({ "choices": [{ "delta": { "content": String::from_iter(piece) } }] });
        format!("data: {chunk}\n\n")
    });
    events.chain(["data: [DONE]\n\n".to_owned()]).collect()
}
