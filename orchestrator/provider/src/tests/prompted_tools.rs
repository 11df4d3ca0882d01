//! Tools for a model whose server shows it none.

use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContextOpened, Image, ModelFacts, Role, ToolCall, ToolDefinition, ToolResult};

use super::{encode, plain, request};
use crate::prompted_tools::adapt;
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

    for accepts_tools in [None, Some(true), Some(false)] {
        request.settings.facts = Some(ModelFacts { accepts_tools, ..Default::default() });
        for protocol in [Anthropic, Chat, Responses] {
            let body = encode(protocol, &adapt(&request), &[]);
            let (text, is_prompted) = (body.to_string(), accepts_tools == Some(false));
            assert_eq!(body.get("tools").is_none(), is_prompted);
            for markup in ["<tools>", "1.10}}</tool_call>", r"The tool returned:\nDrawn"] {
                assert_eq!(text.contains(markup), is_prompted, "{text}");
            }
            assert!(text.contains("Plots.") && text.contains("image not shown"), "{text}");
        }
    }
}
