//! Formats the API's values as text for a person to read. Nothing here does I/O.

use std::time::{Duration, SystemTime};

use berth_api::v1::{Evaluation, Image, StopReason, ToolCall, TurnResult, Usage};
use serde_json::{Map, Value};

use crate::schema;

/// Sets a tool's output apart from its call and from the model's text.
pub const OUTPUT_MARGIN: &str = "  │ ";
const ARGUMENT_LINES: usize = 40;
pub(super) const LINE_CHARACTERS: usize = 400;

/// Collapses whitespace and control characters, and truncates to `limit` characters.
pub fn one_line(text: &str, limit: usize) -> String {
    let words = text.split(|it: char| it.is_whitespace() || it.is_control());
    truncate(&words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" "), limit)
}

/// Like [`one_line`], but ends with a whole word, since a guardrail would not recognise half of
/// one.
pub fn title(text: &str, limit: usize) -> String {
    let line = one_line(text, limit);
    match line.strip_suffix('…') {
        Some(cut) => format!("{}…", cut.rsplit_once(' ').unwrap_or_default().0),
        None => line,
    }
}

pub(super) fn truncate(line: &str, limit: usize) -> String {
    match line.chars().nth(limit) {
        Some(_) => line.chars().take(limit - 1).chain(['…']).collect(),
        None => line.to_owned(),
    }
}

pub fn indent(margin: &str, text: &str) -> String {
    text.lines().map(|line| format!("{margin}{line}")).collect::<Vec<_>>().join("\n")
}

/// The tool's name with its short arguments, and below it those that have several lines.
pub fn tool_call(call: &ToolCall) -> String {
    let Ok(mut arguments) = serde_json::from_str::<Map<String, Value>>(&call.arguments_json) else {
        return format!("→ {} {}", call.name, one_line(&call.arguments_json, LINE_CHARACTERS));
    };
    let mut head = format!("→ {}", call.name);
    if call.name == "bash"
        && let Some(Value::String(description)) = arguments.shift_remove("description")
        && !description.trim().is_empty()
    {
        head += &format!(" ({})", one_line(&description, LINE_CHARACTERS));
    }
    let mut body = String::new();
    for (name, value) in &arguments {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        let lines = text.lines().count();
        if lines <= 1 {
            let label = if arguments.len() > 1 { format!("{name}=") } else { String::new() };
            head += &format!(" {label}{}", truncate(text.trim_end(), LINE_CHARACTERS));
            continue;
        }
        if arguments.len() > 1 {
            body += &format!("\n  {name}:");
        }
        for line in text.lines().take(ARGUMENT_LINES) {
            body += &format!("\n    {}", truncate(line, LINE_CHARACTERS));
        }
        if lines > ARGUMENT_LINES {
            body += &format!("\n    … {} more lines", lines - ARGUMENT_LINES);
        }
    }
    head + &body
}

pub fn image(image: &Image) -> String {
    format!("{OUTPUT_MARGIN}[{}]", image.media_type)
}

pub fn stop_reason(reason: StopReason) -> String {
    schema::short_name("StopReason", reason.as_str_name()).replace('_', " ")
}

pub fn cost(usage: Usage) -> String {
    match (usage.cost > 0.0, usage.unpriced_tokens) {
        (_, 0) => format!("{:.4}", usage.cost),
        (false, _) => "unknown".into(),
        (true, _) => format!("at least {:.4}", usage.cost),
    }
}

pub fn tokens(usage: Option<Usage>) -> String {
    let usage = usage.unwrap_or_default();
    let input = usage.prompt_tokens();
    let cost = match (usage.cost > 0.0, usage.unpriced_tokens) {
        (false, 0) => String::new(),
        (false, _) => ", cost unknown".into(),
        (true, 0) => format!(", costing {:.4}", usage.cost),
        (true, rest) => format!(", costing {:.4} and {rest} tokens of unknown price", usage.cost),
    };
    format!("{input} in, {} out{cost}", usage.output_tokens)
}

pub fn time(timestamp: Option<prost_types::Timestamp>) -> String {
    let time = timestamp.and_then(|timestamp| SystemTime::try_from(timestamp).ok());
    time.map(|time| humantime::format_rfc3339_seconds(time).to_string()).unwrap_or_default()
}

pub(super) fn turn_result(result: &TurnResult) -> String {
    let time = result.execution_time.and_then(|time| Duration::try_from(time).ok());
    let summary = format!(
        "{} after {:.1} s; steps: {}; tool calls: {}; tokens: {}",
        stop_reason(result.stop_reason()),
        time.unwrap_or_default().as_secs_f64(),
        result.steps,
        result.tool_calls,
        tokens(result.usage),
    );
    let files = result.evaluation.iter().flat_map(touched_files);
    let error = Some(result.error.clone()).filter(|error| !error.is_empty());
    Vec::from_iter(files.chain([format!("[{summary}]")]).chain(error)).join("\n")
}

/// A line for each existing file that the agent changed or deleted.
fn touched_files(evaluation: &Evaluation) -> Vec<String> {
    let changed = evaluation.changed_files.iter().map(|path| format!("[changed {path}]"));
    let deleted = evaluation.deleted_files.iter().map(|path| format!("[deleted {path}]"));
    let unlisted = evaluation.unlisted_files;
    let more = (unlisted > 0).then(|| format!("[changed or deleted {unlisted} more files]"));
    changed.chain(deleted).chain(more).collect()
}
