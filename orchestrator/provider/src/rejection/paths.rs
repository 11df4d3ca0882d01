//! Finds what a path in an error, such as `messages.3.content.1` or `input[4]`, refers to.
//!
//! The path is followed in the request's body, and what is there is matched to the conversation by
//! its content. So this needs no knowledge of how each protocol lays messages out.

use std::collections::HashSet;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::v1::content_block::Block;
use berth_api::v1::{MessagePart, RejectionCause, RequestRejection};
use regex::Regex;
use serde_json::Value;

use super::because;
use crate::error::ApiError;
use crate::protocol::text;
use crate::{Request, media};

/// As many as a request has images.
const MAX_PATHS: usize = 100;

/// Steps are separated by dots, brackets or slashes, or are the items of a list, as in pydantic's
/// `('body', 'messages', 3, 'content')`.
static PATH: LazyLock<Regex> = LazyLock::new(|| {
    let root = "messages|input|tools|function_declarations";
    let dotted = r"[.\[/]{1,2}[0-9]+(?:\]?[.\[/]{1,2}[0-9a-z_]+)*";
    let listed = r#"\\?['"], ?[0-9]+(?:\\?['"]?, ?\\?['"]?[0-9a-z_]+)*"#;
    Regex::new(&format!(r"\b(?:{root})(?:{dotted}|{listed})")).expect("the pattern is valid")
});

/// What the error's paths name in `body`. `None` if they name nothing.
pub fn named(
    error: &ApiError,
    cause: RejectionCause,
    request: &Request,
    body: &Value,
) -> Option<RequestRejection> {
    let whole = error.json.to_string();
    let mut paths: Vec<_> = PATH.find_iter(&whole).map(|path| path.as_str()).collect();
    paths.sort_unstable();
    paths.dedup();
    let (mut tools, mut nodes) = (Vec::new(), Vec::new());
    for path in paths.into_iter().take(MAX_PATHS) {
        // Gemini has one entry in `tools`, which declares every function.
        let declared = path.split_once("function_declarations");
        let path = declared.map_or(path.to_owned(), |(_, rest)| format!("tools{rest}"));
        if path.starts_with("tools") {
            let index = steps(&path).nth(1).and_then(|step| step.parse::<usize>().ok());
            let tool = index.and_then(|index| request.context.tools.get(index));
            tools.extend(tool.map(|tool| tool.name.clone()));
        } else {
            nodes.extend(follow(&path, body));
        }
    }
    if !tools.is_empty() {
        tools.sort();
        tools.dedup();
        return Some(RequestRejection { tools, ..because(RejectionCause::Tool) });
    }
    if nodes.is_empty() {
        return None;
    }
    let is_reasoning = |node: &&Value| {
        matches!(text(&node["type"]), "thinking" | "redacted_thinking" | "reasoning")
    };
    if cause == RejectionCause::Reasoning || nodes.iter().any(is_reasoning) {
        return Some(because(RejectionCause::Reasoning));
    }
    // The image that passes a limit is the newest, which is the last that should go.
    if cause == RejectionCause::TooMuchMedia {
        return Some(because(cause));
    }
    let mut strings = HashSet::new();
    nodes.into_iter().for_each(|node| collect_strings(node, &mut strings));
    let parts = media_among(&strings, request);
    if cause == RejectionCause::Media || !parts.is_empty() {
        return Some(RequestRejection { parts, ..because(RejectionCause::Media) });
    }
    Some(RequestRejection { parts: texts_among(&strings, request), ..Default::default() })
}

pub fn has_media(body: &Value) -> bool {
    match body {
        Value::Object(fields) => {
            let kinds = ["base64", "file", "image_url", "input_file", "input_image"];
            kinds.contains(&text(&body["type"]))
                || fields.iter().any(|(name, value)| name != "tools" && has_media(value))
        }
        Value::Array(items) => items.iter().any(has_media),
        _ => false,
    }
}

fn steps(path: &str) -> impl Iterator<Item = &str> {
    path.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|step| !step.is_empty())
}

/// The last item of a list that the path reaches, which is a message or one of its blocks. Steps
/// that are not in the body are skipped: validators put the names of types among them.
fn follow<'a>(path: &str, body: &'a Value) -> Option<&'a Value> {
    let (mut node, mut item) = (body, None);
    for step in steps(path) {
        if let (Ok(index), Value::Array(items)) = (step.parse::<usize>(), node) {
            node = items.get(index)?;
            item = Some(node);
        } else if let Some(field) = node.get(step) {
            node = field;
        }
    }
    item
}

fn collect_strings<'a>(node: &'a Value, strings: &mut HashSet<&'a str>) {
    match node {
        Value::String(string) => {
            strings.insert(string);
            // A `data:` URL holds a file, and texts that are sent as one have a blank line between.
            strings.extend(string.split_once(";base64,").map(|(_, data)| data));
            strings.extend(string.split_once("\n\n[image not shown").map(|(first, _)| first));
        }
        Value::Array(items) => items.iter().for_each(|item| collect_strings(item, strings)),
        Value::Object(fields) => {
            let content = fields.iter().filter(|(name, _)| !["type", "role"].contains(&&***name));
            content.for_each(|(_, value)| collect_strings(value, strings));
        }
        _ => {}
    }
}

fn media_among(strings: &HashSet<&str>, request: &Request) -> Vec<MessagePart> {
    let blobs = request.images.iter();
    let named = blobs.filter(|(_, data)| strings.contains(BASE64_STANDARD.encode(data).as_str()));
    let named: HashSet<&str> = named.map(|(blob_id, _)| blob_id.as_str()).collect();
    let all = media::attachments(&request.messages).into_iter();
    all.filter(|found| named.contains(found.blob_id)).map(|found| found.part).collect()
}

fn texts_among(strings: &HashSet<&str>, request: &Request) -> Vec<MessagePart> {
    let mut parts = Vec::new();
    for message in &request.messages {
        for (index, part) in message.content.iter().enumerate() {
            let is_named = match &part.block {
                Some(Block::Text(text)) => strings.contains(text.as_str()),
                Some(Block::ToolResult(result)) => strings.contains(result.text.as_str()),
                Some(Block::ToolCall(call)) => {
                    strings.contains(call.arguments_json.as_str())
                        || (!call.provider_call_id.is_empty()
                            && strings.contains(call.provider_call_id.as_str())
                            && strings.contains(call.name.as_str()))
                }
                _ => false,
            };
            if is_named {
                parts.push(media::part(message, index, None));
            }
        }
    }
    parts
}
