//! Tells whether a text holds an attempt at a tool call, whole or not, and does not just quote one.
//! Nothing that is found here runs, so a mistake costs only another try.

use berth_api::v1::ToolDefinition;

use super::{is_name_character, split_name};
use crate::markup::quoting::{Place, Quoting, continues_sentence};

/// What a call starts with. Those of a format with no marker are known by a tool's name.
const MARKERS: &[&str] = &[
    // Hermes, Qwen, GLM and their relatives.
    "<tool_call>",
    "<tool_calls>",
    "<tool_use>",
    "<TOOLCALL>",
    "<function=",
    "<function_call>",
    "<arg_key>",
    "<seed:tool_call>",
    "<longcat_tool_call>",
    // A model may also print a result, which it copies or invents.
    "<tool_response>",
    // Claude, MiniMax.
    "<function_calls>",
    "<minimax:tool_call>",
    "<invoke name",
    ":invoke name",
    // Mistral, LM Studio.
    "[TOOL_CALLS]",
    "[TOOL_REQUEST]",
    // Llama.
    "<|python_tag|>",
    "<|python_start|>",
    // DeepSeek.
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<|tool▁call▁begin|>",
    "<｜DSML｜",
    // Kimi.
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    // Harmony.
    "to=functions.",
    "<|start|>assistant",
    "<|channel|>",
    // Granite, Gemma, LFM, Command.
    "<|tool_call|>",
    "<|tool_call>",
    "<start_function_call>",
    "<|tool_call_start|>",
    "<|START_ACTION|>",
];

/// The words that come before a tool's name in a call, those that come after it, and those of the
/// objects and tags around it.
const NAME_KEYS: &[&str] = &["name", "tool", "tool_name", "function", "action", "Action"];
const ARGUMENT_KEYS: &[&str] =
    &["arguments", "parameters", "args", "params", "input", "tool_input", "action_input", "Action"];
const WRAPPERS: &[&str] =
    &["id", "type", "tools", "tool_call", "tool_calls", "tool_use", "function_call", "response"];
/// A call names its tool within this many bytes.
const HEAD_BYTES: usize = 256;

const INTENTS: [&str; 6] = ["let me ", "let's ", "i'll ", "i will ", "i need to ", "going to "];

pub(super) fn holds_call(text: &str, tools: &[ToolDefinition]) -> bool {
    let text = text.trim();
    if fenced_call(text, tools) {
        return true;
    }
    let mut quoting = Quoting::default();
    let mut start = 0;
    for line in text.split_inclusive('\n') {
        let is_prose = ends_sentence(line);
        for (offset, c) in line.char_indices() {
            let rest = &text[start + offset..];
            let is_call = match quoting.place() {
                Place::LineStart if offset == 0 => starts_call(rest, tools),
                // Indented, a call with no marker is a part of something else.
                Place::LineStart => starts_with_marker(rest),
                Place::MidLine if !is_prose => after_marker(rest).is_some_and(starts_payload),
                Place::MidLine | Place::Inline | Place::Block => false,
            };
            if is_call {
                return true;
            }
            quoting.push(c);
        }
        start += line.len();
    }
    false
}

/// Whether the text breaks off in a code block that quotes a call, as a stop sequence can make it.
pub(super) fn ends_in_quoted_call(text: &str) -> bool {
    let mut quoting = Quoting::default();
    let mut is_in_call = false;
    for line in text.lines() {
        line.chars().chain(['\n']).for_each(|c| quoting.push(c));
        let has_marker = after_marker(line.trim_start()).is_some();
        is_in_call = quoting.place() == Place::Block && (is_in_call || has_marker);
    }
    is_in_call
}

/// Whether the text ends in a code block that is a call, and either has nothing else or announces it.
fn fenced_call(text: &str, tools: &[ToolDefinition]) -> bool {
    let Some((before, block)) = text.split_once("```") else { return false };
    let (language, inside) = split_name(block);
    if matches!(language, "tool_code" | "tool_call") && !before.ends_with('`') {
        return true;
    }
    let lead = before.trim_end().lines().last().unwrap_or_default();
    let lead = lead.to_lowercase().replace('’', "'");
    let is_announced = INTENTS.iter().any(|intent| lead.contains(intent))
        && !["example", "show", "format"].iter().any(|word| lead.contains(word));
    let is_last = inside.ends_with("```") || !inside.contains("```");
    (lead.is_empty() || is_announced) && is_last && starts_call(inside.trim_start(), tools)
}

fn starts_call(text: &str, tools: &[ToolDefinition]) -> bool {
    let is_tool = |name: &str| {
        let name = name.strip_prefix("functions.").unwrap_or(name);
        tools.iter().any(|tool| tool.name == name)
    };
    starts_with_marker(text) || starts_object(text, is_tool) || starts_python(text, is_tool)
}

fn starts_with_marker(text: &str) -> bool {
    // A server may remove the opening tag, and leave the closing one.
    let after = after_marker(text).or_else(|| text.strip_prefix("</tool_call>"));
    after.is_some_and(|after| after.is_empty() || !continues_sentence(after))
}

fn after_marker(text: &str) -> Option<&str> {
    if !text.starts_with(['<', '[', ':', 't']) {
        return None;
    }
    MARKERS.iter().find_map(|marker| text.strip_prefix(marker))
}

/// Whether what follows a marker is JSON or more markup, perhaps after a name.
fn starts_payload(after: &str) -> bool {
    let rest = split_name(after.trim_start()).1.trim_start();
    rest.strip_prefix("json").unwrap_or(rest).starts_with(['{', '[', '<', '>', '='])
}

/// Such as `{"name": "bash", "arguments": …`. Only the words count, since the JSON may be invalid.
fn starts_object(text: &str, is_tool: impl Fn(&str) -> bool) -> bool {
    if !text.starts_with(['{', '[', '<']) && !text.starts_with("Action:") {
        return false;
    }
    let mut head = words(&text[..text.floor_char_boundary(HEAD_BYTES)]);
    let mut previous = "";
    while let Some(word) = head.next() {
        if NAME_KEYS.contains(&previous) && is_tool(word) {
            return head.next().is_some_and(|key| ARGUMENT_KEYS.contains(&key));
        }
        if word == "arguments" && previous.is_empty() {
            let tail = text.floor_char_boundary(text.len().saturating_sub(HEAD_BYTES));
            let mut tail = words(&text[tail..]).rev();
            return tail.next().is_some_and(is_tool) && tail.next() == Some("name");
        }
        if previous != "id" && !WRAPPERS.contains(&word) && !NAME_KEYS.contains(&word) {
            return false;
        }
        previous = word;
    }
    false
}

/// Such as `[bash(command="ls")]`. With no bracket, only a keyword argument shows that it is a call.
fn starts_python(text: &str, is_tool: impl Fn(&str) -> bool) -> bool {
    let listed = text.strip_prefix('[').map(str::trim_start);
    let (name, rest) = split_name(listed.unwrap_or(text));
    let Some(arguments) = rest.strip_prefix('(') else { return false };
    let (keyword, rest) = split_name(arguments.trim_start());
    let has_keyword = !keyword.is_empty() && rest.trim_start().starts_with('=');
    is_tool(name)
        && (listed.is_some() || has_keyword)
        && !text.lines().next().is_some_and(ends_sentence)
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c| !is_name_character(c)).filter(|word| !word.is_empty())
}

fn ends_sentence(line: &str) -> bool {
    line.trim_end().ends_with(['.', '!', '?', ':', '。'])
}
