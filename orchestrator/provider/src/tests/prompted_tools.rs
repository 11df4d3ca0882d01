//! Tools for a model whose server drops them, or its earlier calls.

use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContextOpened, Image, ModelFacts, Role, ToolCall, ToolDefinition, ToolResult};

use super::{encode, plain, request};
use crate::protocol::Protocol::{Anthropic, Chat, Responses};

#[test]
fn tools_calls_and_results_become_text_only_if_the_server_is_known_to_drop_them() {
    let arguments_json = r#"{"n":1.10}"#.into();
    let call =
        ToolCall { call_id: "c".into(), name: "plot".into(), arguments_json, ..Default::default() };
    let images = vec![Image::default()];
    let result =
        ToolResult { call_id: "c".into(), text: "Drawn".into(), images, ..Default::default() };
    let mut request = request([
        (Role::User, vec![plain(Block::Text("Draw".into()))]),
        (Role::Assistant, vec![plain(Block::ToolCall(call))]),
        (Role::Tool, vec![plain(Block::ToolResult(result))]),
    ]);
    let tools = vec![ToolDefinition {
        name: "plot".into(),
        description: "Plots.".into(),
        ..Default::default()
    }];
    request.context = Arc::new(ContextOpened { tools, ..Default::default() });

    let (no, yes) = (Some(false), Some(true));
    for (accepts_tools, accepts_tool_history) in [(None, None), (yes, yes), (yes, no), (no, None)] {
        let facts = ModelFacts { accepts_tools, accepts_tool_history, ..Default::default() };
        request.settings.facts = Some(facts);
        let is_history_text = accepts_tools == no || accepts_tool_history == no;
        for (protocol, stop) in [(Anthropic, "stop_sequences"), (Chat, "stop"), (Responses, "")] {
            let body = encode(protocol, &request, &[]);
            let text = body.to_string();
            assert_eq!(body.get("tools").is_none(), accepts_tools == no);
            assert_eq!(text.contains("<tools>"), accepts_tools == no, "{text}");
            for markup in [r"1.10}}\n</tool_call>", r"<tool_response>\nDrawn"] {
                assert_eq!(text.contains(markup), is_history_text, "{text}");
            }
            assert_eq!(body[stop][0] == "\n</tool_call>", is_history_text && protocol != Responses);
            assert!(text.contains("Plots.") && text.contains("image not shown"), "{text}");
        }
    }
}

#[test]
fn results_that_become_text_are_in_the_order_of_their_calls() {
    let call = |id: &str| {
        let arguments_json = "{}".into();
        plain(Block::ToolCall(ToolCall {
            call_id: id.into(),
            arguments_json,
            ..Default::default()
        }))
    };
    let result = |id: &str| {
        let text = format!("from {id}");
        let result = ToolResult { call_id: id.into(), text, ..Default::default() };
        (Role::Tool, vec![plain(Block::ToolResult(result))])
    };
    let mut request = request([
        (Role::User, vec![plain(Block::Text("Read".into()))]),
        (Role::Assistant, vec![call("a"), call("b")]),
        result("b"),
        result("a"),
    ]);
    request.settings.facts =
        Some(ModelFacts { accepts_tool_history: Some(false), ..Default::default() });
    let text = encode(Chat, &request, &[]).to_string();
    assert!(text.find("from a").unwrap() < text.find("from b").unwrap(), "{text}");
}
