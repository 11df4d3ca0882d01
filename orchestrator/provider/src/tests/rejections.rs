//! Which errors reject the conversation, and what they name in it.

use std::sync::Arc;
use std::time::SystemTime;

use berth_api::v1::RejectionCause::{
    ContentFilter, Media, Reasoning, TooMuchMedia, Tool, Unspecified,
};
use berth_api::v1::content_block::Block;
use berth_api::v1::{
    ContextOpened, Document, Image, ModelFailure, RequestRejection, Role, ToolCall, ToolDefinition,
    ToolResult,
};
use serde_json::{Value, json};

use super::{explain, plain, request, user};
use crate::error::ApiError;
use crate::protocol::Protocol::{self, Anthropic, Chat, Responses};
use crate::{Request, media};

fn image(blob_id: &str) -> Image {
    Image { media_type: "image/gif".into(), blob_id: blob_id.into() }
}

/// An image and a question, a call, and its result with two more images.
fn conversation() -> Request {
    let call = ToolCall { call_id: "c".into(), name: "plot".into(), ..Default::default() };
    let images = vec![image("b"), image("c")];
    let result =
        ToolResult { call_id: "c".into(), text: "Done".into(), images, ..Default::default() };
    let mut request = request([
        (Role::User, vec![plain(Block::Image(image("a"))), plain(Block::Text("Look".into()))]),
        (Role::Assistant, vec![plain(Block::ToolCall(call))]),
        (Role::Tool, vec![plain(Block::ToolResult(result))]),
    ]);
    request.images.extend(["a", "b", "c"].map(|id| (id.into(), id.into())));
    request.settings.accepts_images = Some(true);
    request.settings.extra_json = r#"{"seed":1,"thinking":{}}"#.into();
    let tool = |name: &str| ToolDefinition { name: name.into(), ..Default::default() };
    let tools = vec![tool("read"), tool("plot")];
    Request { context: Arc::new(ContextOpened { tools, ..Default::default() }), ..request }
}

fn error(status: u16, error: Value) -> ApiError {
    let error = if error.is_string() { json!({ "message": error }) } else { error };
    let body = json!({ "error": error }).to_string();
    ApiError::from_response(status, &Default::default(), &body, SystemTime::UNIX_EPOCH)
}

fn examine(protocol: Protocol, status: u16, said: Value) -> Option<RequestRejection> {
    error(status, said).examine(&conversation(), protocol, &[])
}

fn places(rejection: &RequestRejection) -> Vec<(i64, i32, Option<i32>)> {
    let mut places =
        Vec::from_iter(rejection.parts.iter().map(|it| (it.sequence, it.block, it.image)));
    places.sort();
    places
}

#[test]
fn a_path_names_a_part_in_each_protocol() {
    let paths = ["messages.0.content.0", "messages.2.content.0.content.2"];
    let details = json!({ "error_code": "media_processing_failed", "paths": paths });
    let (first, second, third) = ((1, 0, None), (3, 0, Some(0)), (3, 0, Some(1)));
    for (protocol, said, expected) in [
        (Anthropic, json!({ "message": "No", "details": details }), vec![first, third]),
        (
            Anthropic,
            json!("messages.2.content.0.tool_result.content.1.image.source: no"),
            vec![second],
        ),
        (Anthropic, json!("messages.0.content.1.text: no"), vec![(1, 1, None)]),
        (Anthropic, json!("messages.9.content.0: Could not process image"), vec![]),
        (
            Responses,
            json!({ "message": "No", "param": "input[2].output[2].image_url" }),
            vec![third],
        ),
        (Responses, json!("Invalid 'input[2]'"), vec![second, third]),
        (Responses, json!("Invalid 'input[1].arguments'"), vec![]),
        (Chat, json!({ "message": "No", "param": "messages.[3].content.[1]" }), vec![second]),
        (
            Chat,
            json!({ "detail": [{ "loc": ["body", "messages", 2, "content"] }] }),
            vec![(3, 0, None)],
        ),
        (Chat, json!("{'loc': ('body', 'messages', 0, 'content', 0)}"), vec![first]),
    ] {
        assert_eq!(places(&examine(protocol, 400, said.clone()).unwrap()), expected, "{said}");
    }
}

#[test]
fn a_tool_is_named_by_its_place_or_its_name() {
    for said in [
        "tools.1.custom.input_schema: JSON schema is invalid",
        "Invalid schema for function 'plot': 'temperature' is not valid",
        "Invalid schema for function 'plot': '#/$defs/billing' does not exist",
        "GenerateContentRequest.tools[0].function_declarations[1].parameters: missing field",
    ] {
        let rejection = examine(Chat, 400, json!(said)).unwrap();
        assert_eq!((rejection.cause(), rejection.tools), (Tool, vec!["plot".into()]), "{said}");
    }
}

#[test]
fn words_give_the_cause() {
    for (status, said, cause) in [
        (400, json!("Could not process image"), Media),
        (422, json!("The PDF specified was not valid"), Media),
        (500, json!("Failed to load image or audio file"), Media),
        (200, json!({ "code": "invalid_image", "message": "No" }), Media),
        (400, json!("messages.2.content.0: At most 2 images may be provided"), TooMuchMedia),
        (200, json!("That image is unreadable"), Media),
        (200, json!({ "type": "BadRequestError", "message": "No" }), Unspecified),
        (413, json!("Request too large"), TooMuchMedia),
        (400, json!("messages.1.content.0: Invalid `signature` in `thinking` block"), Reasoning),
        (400, json!("The `reasoning_content` in the thinking mode must be passed back"), Reasoning),
        (
            400,
            json!({ "code": "content_filter", "param": "prompt", "message": "No" }),
            ContentFilter,
        ),
        (403, json!("Your input was flagged for violence"), ContentFilter),
        (400, json!("The upstream model must include less; see the documentation"), Unspecified),
    ] {
        assert_eq!(
            examine(Anthropic, status, said.clone()).map(|it| it.cause()),
            Some(cause),
            "{said}"
        );
    }
}

#[test]
fn an_error_about_something_else_is_no_rejection() {
    for (status, said) in [
        (400, json!("temperature: range: 0..1")),
        (400, json!("max_tokens: 99999 > 64000, which is the maximum")),
        (400, json!("seed must be even")),
        (400, json!("adaptive thinking is not supported on this model")),
        (400, json!("thinking.type: Field required")),
        (400, json!("Unknown parameter: 'image_quality'")),
        (400, json!({ "message": "Out of range", "param": "seed" })),
        (400, json!("Your credit balance is too low")),
        (400, json!("prompt is too long")),
        (401, json!("Bad image")),
        (429, json!("Too many images a minute")),
        (500, json!("Internal error")),
        (500, json!("Traceback: role = messages[0].role; the pool is closed")),
        (200, json!({ "type": "server_error", "message": "The image service is down" })),
    ] {
        assert_eq!(examine(Anthropic, status, said.clone()), None, "{said}");
    }
    assert_eq!(error(413, json!("")).examine(&request([user("Hi")]), Chat, &[]), None);
}

#[test]
fn every_known_wording_of_an_overflow_is_recognised() {
    for said in [
        "Input is too long for requested model.",
        "This model's maximum prompt length is 8 but the request contains 9 tokens.",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "The number of tokens to keep is greater than the context length",
        "Cannot truncate prompt with n_keep (9) >= n_ctx (8)",
        "Your request exceeded model token limit: 8",
        "prompt too long; exceeded max context length by 1 tokens",
        "The input token count (9) exceeds the maximum (8)",
    ] {
        let routed = json!({ "message": "Provider returned error", "metadata": { "raw": said } });
        for said in [json!(said), routed] {
            assert_eq!(
                explain(error(400, said.clone())).kind,
                ModelFailure::ContextOverflow,
                "{said}"
            );
        }
    }
}

/// The sequences of what must go, if each of `blobs` is in a message that has a reply, but for the
/// last `new`.
fn excess(blobs: &[&str], new: usize) -> Vec<i64> {
    let messages = blobs.iter().enumerate().flat_map(|(index, id)| {
        let pdf = Document {
            media_type: "application/pdf".into(),
            blob_id: "pdf".into(),
            name: "".into(),
        };
        let block = if *id == "pdf" { Block::Document(pdf) } else { Block::Image(image(id)) };
        let next = if index + new < blobs.len() { Role::Assistant } else { Role::User };
        [(Role::User, vec![plain(block)]), (next, user("Text").1)]
    });
    let mut request = request(messages);
    let gif = |width: u16| [b"GIF89a", &width.to_le_bytes()[..], &[1, 0, 0, 0, 0, 0]].concat();
    let all = [
        ("small", gif(2_000)),
        ("wide", gif(2_001)),
        ("heavy", vec![0; 3 << 20]),
        ("pdf", vec![1]),
    ];
    request.images.extend(all.map(|(id, data)| (id.into(), data.into())));
    let rejection = media::check_limits(&request, Anthropic).err().and_then(|it| it.rejection);
    places(&rejection.unwrap_or_default()).into_iter().map(|(sequence, ..)| sequence / 2).collect()
}

#[test]
fn past_a_limit_the_oldest_images_go_until_half_of_it_is_free() {
    for (blob, limit) in [("small", 100), ("wide", 20), ("heavy", 6)] {
        assert!(excess(&vec![blob; limit], 1).is_empty());
        assert_eq!(excess(&vec![blob; limit + 1], 1), Vec::from_iter(0..=limit as i64 / 2));
        assert_eq!(excess(&vec![blob; limit + 2], limit + 2), [0, 1]);
    }
    assert_eq!(excess(&[vec!["wide"], vec!["small"; 20]].concat(), 1), [0]);
    assert_eq!(excess(&[vec!["small"; 30], vec!["wide"]].concat(), 1), Vec::from_iter(0..21));
    assert_eq!(excess(&[vec!["pdf"], vec!["wide"; 20]].concat(), 1), Vec::from_iter(1..12));
}
