//! The scripted server's implementation of OpenAI Responses.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::Stop;
use super::reply::{Block, Usage};
use super::rules::{Reader, list, not_blank, parts};
use super::stream::Writer;

/// Reasoning is bound to its model here, but not to what came before it.
pub(super) fn read(body: &Value, reader: &mut Reader) -> Result<()> {
    ensure!(body["store"] == false, "this server stores nothing, so store must be false");
    for tool in list(body, "tools")? {
        ensure!(tool["type"] == "function", "a tool is not a function");
        reader.tool(&tool["name"], &tool["parameters"])?;
    }
    reader.system.push_str(body["instructions"].as_str().unwrap_or_default());
    for item in list(body, "input")? {
        match item["type"].as_str().unwrap_or("message") {
            "message" => read_message(item, reader)?,
            "function_call" => reader.function_call(&item["call_id"], item)?,
            "function_call_output" => {
                let output = parts(item, "output", "input_text")?;
                let (images, texts): (Vec<_>, _) =
                    output.iter().partition(|part| part["type"] == "input_image");
                let texts = texts.iter().map(|part| not_blank(&part["text"]));
                let text = texts.collect::<Result<Vec<_>>>()?.join("\n\n");
                reader.result(&item["call_id"], text, false)?;
                images.iter().try_for_each(|part| reader.image_url(&part["image_url"]))?;
            }
            "reasoning" => {
                let text = item["summary"][0]["text"].as_str().unwrap_or_default();
                reader.reasoning(text, &item["encrypted_content"])?;
            }
            other => bail!("there are no {other:?} items"),
        }
    }
    Ok(())
}

fn read_message(message: &Value, reader: &mut Reader) -> Result<()> {
    let role = message["role"].as_str().unwrap_or_default();
    let content =
        parts(message, "content", if role == "user" { "input_text" } else { "output_text" })?;
    ensure!(!content.is_empty(), "a message has no content");
    content.iter().try_for_each(|part| match (role, part["type"].as_str().unwrap_or_default()) {
        ("user", "input_text") => reader.user(&part["text"]),
        ("user", "input_image") => reader.image_url(&part["image_url"]),
        ("user", "input_file") => reader.file(part),
        ("assistant", "output_text") => reader.text(&part["text"]),
        (role, kind) => bail!("a {role:?} message cannot hold a {kind:?} part"),
    })
}

pub(super) struct Events {
    /// Makes item ids unique in the conversation.
    pub prefix: u64,
    pub phase: &'static str,
    pub output: Vec<Value>,
}

impl Events {
    fn item(&self, index: usize, block: &Block, content: &str, signature: &str) -> Value {
        let id = format!("item_{:016x}_{index}", self.prefix);
        match block {
            Block::Text(_) => json!({
                "type": "message", "id": id, "role": "assistant", "phase": self.phase,
                "content": [{ "type": "output_text", "text": content, "annotations": [] }],
            }),
            Block::Reasoning(_) => json!({
                "type": "reasoning", "id": id, "encrypted_content": signature,
                "summary": [{ "type": "summary_text", "text": content }],
            }),
            Block::Call { id: call_id, name, .. } => json!({
                "type": "function_call", "id": id, "call_id": call_id, "name": name,
                "arguments": content,
            }),
        }
    }
}

impl Writer for Events {
    fn start(&mut self, _: Usage) -> Vec<Value> {
        let response = json!({ "id": "resp_scripted", "status": "in_progress", "output": [] });
        vec![json!({ "type": "response.created", "response": response })]
    }

    fn open(&mut self, index: usize, block: &Block) -> Vec<Value> {
        let item = self.item(index, block, "", "unfinished");
        vec![json!({ "type": "response.output_item.added", "output_index": index, "item": item })]
    }

    fn delta(&mut self, index: usize, block: &Block, piece: &str) -> Value {
        let kind = match block {
            Block::Text(_) => "response.output_text.delta",
            Block::Reasoning(_) => "response.reasoning_summary_text.delta",
            Block::Call { .. } => "response.function_call_arguments.delta",
        };
        json!({ "type": kind, "output_index": index, "content_index": 0, "delta": piece })
    }

    fn close(&mut self, index: usize, block: &Block, signature: &str) -> Vec<Value> {
        let item = self.item(index, block, block.content(), signature);
        self.output.push(item.clone());
        vec![json!({ "type": "response.output_item.done", "output_index": index, "item": item })]
    }

    fn end(&mut self, stop: Stop, _: bool, usage: Usage) -> Vec<Value> {
        let (status, details) = match stop {
            Stop::Finished => ("completed", Value::Null),
            Stop::MaxTokens => ("incomplete", json!({ "reason": "max_output_tokens" })),
            Stop::Refusal => ("incomplete", json!({ "reason": "content_filter" })),
        };
        let response = json!({
            "id": "resp_scripted", "status": status, "incomplete_details": details,
            "output": self.output,
            "usage": {
                "input_tokens": usage.input + usage.cached,
                "input_tokens_details": { "cached_tokens": usage.cached },
                "output_tokens": usage.output,
            },
        });
        vec![json!({ "type": format!("response.{status}"), "response": response })]
    }

    fn overload(&self) -> Value {
        let error = json!({ "code": "server_error", "message": "Overloaded" });
        json!({ "type": "response.failed", "response": { "status": "failed", "error": error } })
    }
}
