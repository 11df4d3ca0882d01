//! The scripted server's implementation of Anthropic Messages.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::Stop;
use super::reply::{Block, Usage};
use super::rules::{Reader, list, not_blank, parts};
use super::stream::Writer;

pub(super) fn read(body: &Value, reader: &mut Reader) -> Result<()> {
    ensure!(body["max_tokens"].as_u64() > Some(0), "max_tokens is required");
    let mut cache_marks = 0;
    let mut bind = |reader: &mut Reader, block: &Value| {
        cache_marks += usize::from(block.get("cache_control").is_some());
        reader.bind(block);
    };
    for tool in list(body, "tools")? {
        reader.tool(&tool["name"], &tool["input_schema"])?;
        bind(reader, tool);
    }
    for block in parts(body, "system", "text")? {
        reader.system.push_str(not_blank(&block["text"])?);
        bind(reader, &block);
    }
    let mut last_role = "";
    for message in list(body, "messages")? {
        let role = message["role"].as_str().unwrap_or_default();
        ensure!(role != last_role, "two messages in a row have the role {role:?}");
        last_role = role;
        let blocks = parts(message, "content", "text")?;
        ensure!(!blocks.is_empty(), "a message has no content");
        for block in &blocks {
            read_block(role, block, reader)?;
            bind(reader, block);
        }
    }
    ensure!(cache_marks <= 4, "{cache_marks} blocks have cache_control, and the limit is 4");
    Ok(())
}

fn read_block(role: &str, block: &Value, reader: &mut Reader) -> Result<()> {
    let image = |reader: &mut Reader, image: &Value| {
        ensure!(image["source"]["type"] == "base64", "an image has no source");
        reader.image(image["source"]["data"].as_str().unwrap_or_default())
    };
    match (role, block["type"].as_str().unwrap_or_default()) {
        ("user", "text") => reader.user(&block["text"]),
        ("user", "image") => reader.all_answered().and_then(|()| image(reader, block)),
        ("user", "document") => {
            let source = &block["source"];
            ensure!(source["type"] == "base64", "a document has no source");
            ensure!(source["media_type"] == "application/pdf", "a document has another type");
            reader.document(&block["title"], source["data"].as_str().unwrap_or_default())
        }
        ("user", "tool_result") => {
            let content = parts(block, "content", "text")?;
            let (images, texts): (Vec<_>, _) = content.iter().partition(|b| b["type"] == "image");
            let texts = texts.iter().map(|block| not_blank(&block["text"]));
            let text = texts.collect::<Result<Vec<_>>>()?.join("\n\n");
            ensure!(block["is_error"] != true || images.is_empty(), "an error may hold only text");
            reader.result(&block["tool_use_id"], text, block["is_error"] == true)?;
            images.into_iter().try_for_each(|block| image(reader, block))
        }
        ("assistant", "text") => reader.text(&block["text"]),
        ("assistant", "thinking") => {
            reader.reasoning(block["thinking"].as_str().unwrap_or_default(), &block["signature"])
        }
        ("assistant", "tool_use") => {
            reader.call(&block["id"], &block["name"], block["input"].clone())
        }
        (role, kind) => bail!("a {role:?} message cannot hold a {kind:?} block"),
    }
}

pub(super) fn error(status: u16, message: &str) -> Value {
    let kind = match status {
        401 => "authentication_error",
        404 => "not_found_error",
        429 => "rate_limit_error",
        529 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({ "type": "error", "error": { "type": kind, "message": message } })
}

pub(super) struct Events;

impl Writer for Events {
    fn start(&mut self, usage: Usage) -> Vec<Value> {
        let message = json!({
            "id": "msg_scripted", "type": "message", "role": "assistant", "model": "scripted",
            "content": [], "stop_reason": null, "stop_sequence": null,
            "usage": {
                "input_tokens": usage.input,
                "cache_read_input_tokens": usage.cached,
                "output_tokens": 0,
            },
        });
        vec![json!({ "type": "message_start", "message": message }), json!({ "type": "ping" })]
    }

    fn open(&mut self, index: usize, block: &Block) -> Vec<Value> {
        let block = match block {
            Block::Text(_) => json!({ "type": "text", "text": "" }),
            Block::Reasoning(_) => json!({ "type": "thinking", "thinking": "", "signature": "" }),
            Block::Call { id, name, .. } => {
                json!({ "type": "tool_use", "id": id, "name": name, "input": {} })
            }
        };
        vec![json!({ "type": "content_block_start", "index": index, "content_block": block })]
    }

    fn delta(&mut self, index: usize, block: &Block, piece: &str) -> Value {
        let delta = match block {
            Block::Text(_) => json!({ "type": "text_delta", "text": piece }),
            Block::Reasoning(_) => json!({ "type": "thinking_delta", "thinking": piece }),
            Block::Call { .. } => json!({ "type": "input_json_delta", "partial_json": piece }),
        };
        json!({ "type": "content_block_delta", "index": index, "delta": delta })
    }

    fn close(&mut self, index: usize, block: &Block, signature: &str) -> Vec<Value> {
        let signed = matches!(block, Block::Reasoning(_)).then(|| {
            let delta = json!({ "type": "signature_delta", "signature": signature });
            json!({ "type": "content_block_delta", "index": index, "delta": delta })
        });
        signed
            .into_iter()
            .chain([json!({ "type": "content_block_stop", "index": index })])
            .collect()
    }

    fn end(&mut self, stop: Stop, has_calls: bool, usage: Usage) -> Vec<Value> {
        let reason = match stop {
            Stop::Finished if has_calls => "tool_use",
            Stop::Finished => "end_turn",
            Stop::MaxTokens => "max_tokens",
            Stop::Refusal => "refusal",
        };
        let delta = json!({
            "type": "message_delta",
            "delta": { "stop_reason": reason, "stop_sequence": null },
            "usage": { "output_tokens": usage.output },
        });
        vec![delta, json!({ "type": "message_stop" })]
    }

    fn overload(&self) -> Value {
        error(529, "Overloaded")
    }
}
