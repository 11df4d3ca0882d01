//! Decodes the stream events of OpenAI Responses into a [`Draft`]. Unknown events are ignored.

use berth_api::v1::ModelStop;
use serde_json::Value;

use crate::draft::{Draft, Kind};
use crate::error::{ApiError, CallError};
use crate::protocol::text;
use crate::usage;

pub(crate) fn decode(event: &Value, draft: &mut Draft) -> Result<(), CallError> {
    let index = event["output_index"].as_u64();
    let mut append = |kind, text| {
        let position = draft.find_or_begin(index, kind)?;
        draft.append(position, text)
    };
    match text(&event["type"]).strip_prefix("response.").unwrap_or_default() {
        "output_text.delta" | "refusal.delta" => append(Kind::Text, text(&event["delta"])),
        "reasoning_summary_text.delta" | "reasoning_text.delta" => {
            append(Kind::Reasoning, text(&event["delta"]))
        }
        "reasoning_summary_part.added" if event["summary_index"].as_u64() > Some(0) => {
            append(Kind::Reasoning, "\n\n")
        }
        "function_call_arguments.delta" => append(Kind::Call, text(&event["delta"])),
        "output_item.added" => {
            let item = &event["item"];
            let position = draft.begin(index, kind(item))?;
            if kind(item) == Kind::Text {
                draft.keep(position, "phase", &item["phase"])?;
            }
            draft.identify(position, text(&item["call_id"]), text(&item["name"]))
        }
        "output_item.done" => finish_item(index, &event["item"], draft),
        ending @ ("completed" | "incomplete" | "failed") => end(ending, &event["response"], draft),
        _ => Ok(()),
    }
}

fn kind(item: &Value) -> Kind {
    match text(&item["type"]) {
        "message" => Kind::Text,
        "reasoning" => Kind::Reasoning,
        "function_call" => Kind::Call,
        _ => Kind::Opaque,
    }
}

/// Applies an item's final form, which overrides its deltas.
fn finish_item(index: Option<u64>, item: &Value, draft: &mut Draft) -> Result<(), CallError> {
    let kind = kind(item);
    let position = draft.find_or_begin(index, kind)?;
    let parts = || item["content"].as_array().into_iter().flatten();
    let whole = match kind {
        Kind::Text => {
            if parts().any(|part| part["type"] == "refusal") {
                draft.stop = Some(ModelStop::Refusal);
            }
            draft.keep(position, "id", &item["id"])?;
            draft.keep(position, "phase", &item["phase"])?;
            parts().flat_map(|part| [text(&part["text"]), text(&part["refusal"])]).collect()
        }
        Kind::Call => {
            draft.identify(position, text(&item["call_id"]), text(&item["name"]))?;
            draft.keep(position, "id", &item["id"])?;
            draft.parts[position].truncated = item["status"] == "incomplete";
            text(&item["arguments"]).to_owned()
        }
        // The server stores nothing, so it would not find an item that is only an id.
        Kind::Reasoning if item["encrypted_content"].is_null() && parts().next().is_none() => {
            return Ok(());
        }
        Kind::Reasoning | Kind::Opaque => return draft.keep(position, "block", item),
    };
    match whole.strip_prefix(&draft.parts[position].text) {
        Some(rest) => draft.append(position, rest),
        None if whole.is_empty() => Ok(()),
        None => {
            draft.count_bytes(whole.len())?;
            draft.parts[position].text = whole;
            Ok(())
        }
    }
}

fn end(ending: &str, response: &Value, draft: &mut Draft) -> Result<(), CallError> {
    draft.usage = usage::from_openai(&response["usage"]);
    if ending == "failed" {
        return Err(ApiError::from_json(&response["error"]).into());
    }
    // Some compatible servers give the items only here.
    if draft.parts.is_empty() {
        for (index, item) in (0..).zip(response["output"].as_array().into_iter().flatten()) {
            finish_item(Some(index), item, draft)?;
        }
    }
    draft.stop.get_or_insert(match text(&response["incomplete_details"]["reason"]) {
        "content_filter" => ModelStop::Refusal,
        "" if ending == "completed" => ModelStop::Finished,
        _ => ModelStop::MaxOutputTokens,
    });
    draft.ended = true;
    Ok(())
}
