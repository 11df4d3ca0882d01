//! Decodes the stream chunks of Chat Completions into a [`Draft`], including the variations that
//! compatible servers send.

use berth_api::v1::ModelStop;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::draft::{Draft, Kind, Part};
use crate::error::{ApiError, CallError};
use crate::protocol::text;
use crate::usage;

pub(crate) fn decode(chunk: &Value, draft: &mut Draft) -> Result<(), CallError> {
    let choice = &chunk["choices"][0];
    // Kimi reports usage in the choice, and Groq in a field of its own.
    let reports = [&chunk["usage"], &choice["usage"], &chunk["x_groq"]["usage"]];
    if let Some(report) = reports.into_iter().find(|report| report.is_object()) {
        draft.usage = usage::from_openai(report);
    }
    let delta = &choice["delta"];
    add_reasoning(delta, draft)?;
    add(Kind::Text, text(&delta["content"]), draft)?;
    // Mistral's reasoning models send parts in place of text.
    for part in items(&delta["content"]) {
        add(Kind::Text, text(&part["text"]), draft)?;
        add(Kind::Reasoning, text(&part["thinking"]), draft)?;
        for thought in items(&part["thinking"]) {
            add(Kind::Reasoning, text(&thought["text"]), draft)?;
        }
    }
    if !text(&delta["refusal"]).is_empty() {
        draft.stop = Some(ModelStop::Refusal);
        add(Kind::Text, text(&delta["refusal"]), draft)?;
    }
    for call in items(&delta["tool_calls"]) {
        add_to_call(call, draft)?;
    }

    let stop = match text(&choice["finish_reason"]) {
        "" => return Ok(()),
        "error" | "insufficient_system_resource" => return Err(ApiError::from_json(choice).into()),
        "length" => ModelStop::MaxOutputTokens,
        "model_length" => ModelStop::ContextFull,
        "content_filter" => ModelStop::Refusal,
        _ => ModelStop::Finished,
    };
    draft.stop.get_or_insert(stop);
    Ok(())
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn add(kind: Kind, text: &str, draft: &mut Draft) -> Result<(), CallError> {
    if text.is_empty() {
        return Ok(());
    }
    let position = draft.find_or_begin(None, kind)?;
    draft.append(position, text)
}

fn add_reasoning(delta: &Value, draft: &mut Draft) -> Result<(), CallError> {
    // A server that fills both fields puts the same text in them.
    let mut fields = ["reasoning_content", "reasoning"].into_iter();
    if let Some(field) = fields.find(|field| !text(&delta[field]).is_empty()) {
        let position = draft.find_or_begin(None, Kind::Reasoning)?;
        draft.keep(position, "reasoning_field", &field.into())?;
        draft.append(position, text(&delta[field]))?;
    }
    for detail in items(&delta["reasoning_details"]) {
        let position = draft.find_or_begin(None, Kind::Reasoning)?;
        add_detail(position, detail, draft)?;
    }
    Ok(())
}

/// OpenRouter streams each entry of `reasoning_details` in pieces, and expects it back in one.
fn add_detail(position: usize, piece: &Value, draft: &mut Draft) -> Result<(), CallError> {
    let details = draft.parts[position].kept.get_mut("reasoning_details");
    let entry = details.and_then(|details| details.as_array_mut()?.last_mut()).filter(|entry| {
        let is_same = entry["type"] == piece["type"] && entry["index"] == piece["index"];
        is_same && piece["type"] != "reasoning.encrypted"
    });
    let (Some(Value::Object(entry)), Value::Object(fields)) = (entry, piece) else {
        return draft.keep_in_list(position, "reasoning_details", piece);
    };
    let mut bytes = 0;
    for (name, value) in fields {
        match (name.as_str(), entry.get_mut(name)) {
            ("text" | "summary", Some(Value::String(so_far))) => {
                so_far.push_str(text(value));
                bytes += text(value).len();
            }
            (_, Some(known)) if known == value || value.is_null() || value == "" => {}
            _ => {
                bytes += name.len() + value.to_string().len();
                entry.insert(name.clone(), value.clone());
            }
        }
    }
    draft.count_bytes(bytes)
}

fn add_to_call(delta: &Value, draft: &mut Draft) -> Result<(), CallError> {
    let (index, id) = (delta["index"].as_u64(), text(&delta["id"]));
    let name = text(&delta["function"]["name"]);
    let arguments = match &delta["function"]["arguments"] {
        object @ Value::Object(_) => object.to_string(),
        other => text(other).to_owned(),
    };
    let is_candidate = |part: &Part| {
        let other_index = index.is_some() && part.index != index;
        let other_id = !id.is_empty() && !part.call_id.is_empty() && part.call_id != id;
        part.kind == Kind::Call && !other_index && !other_id
    };
    // If neither index nor id separates two calls, a new one starts when the name changes, or when
    // a name follows complete arguments.
    let is_finished = |part: &Part| {
        let renamed = !part.name.is_empty() && part.name != name;
        let is_whole = || serde_json::from_str::<IgnoredAny>(&part.text).is_ok();
        !name.is_empty() && (renamed || (arguments.starts_with('{') && is_whole()))
    };
    let position = match draft.parts.iter().rposition(is_candidate) {
        Some(position) if !is_finished(&draft.parts[position]) => position,
        _ => draft.begin(index, Kind::Call)?,
    };
    draft.identify(position, id, name)?;
    draft.keep(position, "extra_content", &delta["extra_content"])?;
    draft.append(position, &arguments)
}
