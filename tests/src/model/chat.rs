//! The scripted server's implementation of Chat Completions. Reasoning is signed in the way that
//! OpenRouter does it.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::Stop;
use super::reply::{Block, Usage};
use super::rules::{Reader, list, not_blank, parts};
use super::stream::Writer;

pub(super) fn read(body: &Value, reader: &mut Reader) -> Result<()> {
    for tool in list(body, "tools")? {
        ensure!(tool["type"] == "function", "a tool is not a function");
        reader.tool(&tool["function"]["name"], &tool["function"]["parameters"])?;
        reader.bind(tool);
    }
    for (place, message) in list(body, "messages")?.iter().enumerate() {
        let (content, calls) = (parts(message, "content", "text")?, list(message, "tool_calls")?);
        ensure!(content.len() + calls.len() > 0, "a message has no content");
        match message["role"].as_str().unwrap_or_default() {
            "system" if place == 0 => reader.system.push_str(not_blank(&message["content"])?),
            "user" => {
                reader.all_answered()?;
                content.iter().try_for_each(|part| match part["type"].as_str() {
                    Some("image_url") => reader.image_url(&part["image_url"]["url"]),
                    Some("file") => reader.file(&part["file"]),
                    _ => reader.user(&part["text"]),
                })?;
            }
            "assistant" => {
                for detail in list(message, "reasoning_details")? {
                    let text = detail["text"].as_str().unwrap_or_default();
                    reader.reasoning(text, &detail["signature"])?;
                }
                content.iter().try_for_each(|part| reader.text(&part["text"]))?;
                for call in calls {
                    ensure!(call["type"] == "function", "a call is not of a function");
                    reader.function_call(&call["id"], &call["function"])?;
                }
            }
            "tool" => {
                let text = not_blank(&message["content"])?.to_owned();
                reader.result(&message["tool_call_id"], text, false)?;
            }
            role => bail!("message {place} cannot have the role {role:?}"),
        }
        reader.bind(message);
    }
    Ok(())
}

/// Responses uses the same envelope.
pub(super) fn error(status: u16, code: Option<&str>, message: &str) -> Value {
    let kind = if status < 500 { "invalid_request_error" } else { "server_error" };
    json!({ "error": { "type": kind, "code": code, "message": message } })
}

pub(super) struct Events {
    pub wants_usage: bool,
    pub calls: usize,
}

fn chunk(delta: Value, finish_reason: Option<&str>) -> Value {
    let choice = json!({ "index": 0, "delta": delta, "finish_reason": finish_reason });
    json!({ "id": "chatcmpl-scripted", "object": "chat.completion.chunk", "choices": [choice] })
}

fn detail(index: usize, field: &str, value: &str) -> Value {
    json!([{ "type": "reasoning.text", "index": index, field: value }])
}

impl Writer for Events {
    fn start(&mut self, _: Usage) -> Vec<Value> {
        vec![chunk(json!({ "role": "assistant", "content": null }), None)]
    }

    fn open(&mut self, _: usize, block: &Block) -> Vec<Value> {
        let Block::Call { id, name, .. } = block else { return Vec::new() };
        let function = json!({ "name": name, "arguments": "" });
        let call =
            json!({ "index": self.calls, "id": id, "type": "function", "function": function });
        vec![chunk(json!({ "tool_calls": [call] }), None)]
    }

    fn delta(&mut self, index: usize, block: &Block, piece: &str) -> Value {
        let delta = match block {
            Block::Text(_) => json!({ "content": piece }),
            Block::Reasoning(_) => {
                json!({ "reasoning": piece, "reasoning_details": detail(index, "text", piece) })
            }
            Block::Call { .. } => {
                json!({ "tool_calls": [{ "index": self.calls, "function": { "arguments": piece } }] })
            }
        };
        chunk(delta, None)
    }

    fn close(&mut self, index: usize, block: &Block, signature: &str) -> Vec<Value> {
        self.calls += usize::from(matches!(block, Block::Call { .. }));
        let signed = json!({ "reasoning_details": detail(index, "signature", signature) });
        Vec::from_iter(matches!(block, Block::Reasoning(_)).then(|| chunk(signed, None)))
    }

    fn end(&mut self, stop: Stop, has_calls: bool, usage: Usage) -> Vec<Value> {
        let reason = match stop {
            Stop::Finished if has_calls => "tool_calls",
            Stop::Finished => "stop",
            Stop::MaxTokens => "length",
            Stop::Refusal => "content_filter",
        };
        let usage = json!({
            "prompt_tokens": usage.input + usage.cached,
            "prompt_tokens_details": { "cached_tokens": usage.cached },
            "completion_tokens": usage.output,
        });
        let usage = self.wants_usage.then(|| json!({ "choices": [], "usage": usage }));
        [chunk(json!({}), Some(reason))].into_iter().chain(usage).chain(["[DONE]".into()]).collect()
    }

    fn overload(&self) -> Value {
        error(503, None, "Overloaded")
    }
}
