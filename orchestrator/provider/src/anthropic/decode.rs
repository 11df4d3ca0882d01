//! Decodes the stream events of Anthropic Messages into a [`Draft`]. Unknown events are ignored,
//! and blocks of an unknown type are kept so that they can be sent back.

use berth_api::v1::ModelStop;
use serde_json::Value;

use crate::draft::{Draft, Kind};
use crate::error::{CallError, Malformed};
use crate::protocol::text;

pub(crate) fn decode(event: &Value, draft: &mut Draft) -> Result<(), CallError> {
    let index = event["index"].as_u64();
    match (text(&event["type"]), draft.find(index)) {
        ("message_start", _) => update_usage(&event["message"]["usage"], draft),
        ("content_block_start", _) => begin(index, &event["content_block"], draft)?,
        ("content_block_delta", Some(position)) => extend(position, &event["delta"], draft)?,
        ("content_block_delta", None) => {
            return Err(Malformed::DeltaBeforeBlock.into());
        }
        ("content_block_stop", Some(position)) => close(position, draft),
        ("message_delta", _) => {
            update_usage(&event["usage"], draft);
            if let Some(reason) = event["delta"]["stop_reason"].as_str() {
                draft.stop = Some(stop(reason)?);
            }
        }
        ("message_stop", _) => {
            draft.stop.get_or_insert(ModelStop::Finished);
            draft.ended = true;
        }
        _ => {}
    }
    Ok(())
}

fn begin(index: Option<u64>, block: &Value, draft: &mut Draft) -> Result<(), CallError> {
    let kind = match text(&block["type"]) {
        "text" => Kind::Text,
        "thinking" | "redacted_thinking" => Kind::Reasoning,
        "tool_use" => Kind::Call,
        _ => Kind::Opaque,
    };
    let position = draft.begin(index, kind)?;
    match text(&block["type"]) {
        "text" => draft.append(position, text(&block["text"])),
        "thinking" => {
            draft.keep(position, "signature", &text(&block["signature"]).into())?;
            draft.append(position, text(&block["thinking"]))
        }
        "tool_use" => {
            // Some compatible servers put the whole input here, and send no deltas.
            if block["input"].as_object().is_some_and(|input| !input.is_empty()) {
                draft.keep(position, "input", &block["input"])?;
            }
            draft.identify(position, text(&block["id"]), text(&block["name"]))
        }
        _ => draft.keep(position, "block", block),
    }
}

fn extend(position: usize, delta: &Value, draft: &mut Draft) -> Result<(), CallError> {
    match text(&delta["type"]) {
        "text_delta" => draft.append(position, text(&delta["text"])),
        "thinking_delta" => draft.append(position, text(&delta["thinking"])),
        "input_json_delta" => draft.append(position, text(&delta["partial_json"])),
        "signature_delta" => draft.keep(position, "signature", &delta["signature"]),
        "citations_delta" => draft.keep_in_list(position, "citations", &delta["citation"]),
        _ => Ok(()),
    }
}

fn close(position: usize, draft: &mut Draft) {
    let part = &mut draft.parts[position];
    if let Some(input) = part.kept.remove("input")
        && part.text.is_empty()
    {
        part.text = input.to_string();
    }
    // A tool that the provider runs itself streams its input as ours do.
    if let Some(Value::Object(block)) = part.kept.get_mut("block")
        && let Ok(input) = serde_json::from_str(&part.text)
    {
        block.insert("input".to_owned(), input);
    }
}

fn stop(reason: &str) -> Result<ModelStop, CallError> {
    Ok(match reason {
        "max_tokens" => ModelStop::MaxOutputTokens,
        "model_context_window_exceeded" => ModelStop::ContextFull,
        "refusal" => ModelStop::Refusal,
        "pause_turn" => ModelStop::Paused,
        "schema_enforcement_failed" => {
            return Err(Malformed::SchemaMismatch.into());
        }
        _ => ModelStop::Finished,
    })
}

fn update_usage(report: &Value, draft: &mut Draft) {
    draft.usage = draft.usage_reports.update(report);
}
