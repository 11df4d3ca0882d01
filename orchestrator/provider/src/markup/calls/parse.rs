//! Reads the printed calls that are safe to run: those that have a marker of their own, and whose
//! arguments are a whole JSON object. The arguments are copied byte for byte.

use berth_api::v1::ToolCall;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::split_name;
use crate::draft::MAX_PARTS;

const HERMES: &str = "<tool_call>";
const MISTRAL: &str = "[TOOL_CALLS]";
const LLAMA: &str = "<|python_tag|>";
pub(crate) const RUNNABLE_STARTS: [&str; 3] = [HERMES, MISTRAL, LLAMA];

/// Any other field could be a misplaced argument, which must not be dropped.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Printed<'a> {
    name: &'a str,
    #[serde(borrow, alias = "parameters")]
    arguments: &'a RawValue,
    #[serde(default, rename = "id")]
    _id: IgnoredAny,
    #[serde(default, rename = "type")]
    _type: IgnoredAny,
}

/// Some calls, and the text after them.
type Parsed<'a> = Option<(Vec<ToolCall>, &'a str)>;

/// The calls that `text` consists of. `None` if it holds anything else, or no call.
pub(super) fn calls(text: &str) -> Option<Vec<ToolCall>> {
    let mut all = Vec::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        let formats = [hermes, mistral, llama, harmony];
        let (calls, after) = formats.iter().find_map(|parse| parse(rest))?;
        all.extend(calls);
        rest = after.trim_start();
    }
    (1..=MAX_PARTS).contains(&all.len()).then_some(all)
}

fn hermes(text: &str) -> Parsed<'_> {
    let (calls, rest) = named(text.strip_prefix(HERMES)?)?;
    Some((calls, skip(rest, "</tool_call>")))
}

fn mistral(text: &str) -> Parsed<'_> {
    let text = text.strip_prefix(MISTRAL)?;
    match split_name(text) {
        ("", _) => named(text),
        (name, rest) => {
            let (arguments, rest) = json(skip(rest, "[ARGS]"))?;
            Some((vec![call(name, arguments)?], rest))
        }
    }
}

fn llama(text: &str) -> Parsed<'_> {
    let (calls, rest) = named(text.strip_prefix(LLAMA)?)?;
    Some((calls, skip(rest, "<|eom_id|>")))
}

fn harmony(text: &str) -> Parsed<'_> {
    let (header, body) = text.split_once("<|message|>")?;
    let (before, recipient) = header.split_once("to=functions.")?;
    let (name, after) = split_name(recipient);
    let words = ["start", "assistant", "channel", "commentary", "analysis", "constrain", "json"];
    let mut others = [before, after].into_iter().flat_map(|text| text.split([' ', '<', '|', '>']));
    if !others.all(|word| word.is_empty() || words.contains(&word)) {
        return None;
    }
    let (arguments, rest) = json(body)?;
    Some((vec![call(name, arguments)?], skip(rest, "<|call|>")))
}

/// An object with a name and arguments, or a list of them.
fn named(text: &str) -> Parsed<'_> {
    let (value, rest) = json(text)?;
    let printed: Vec<Printed> = if value.get().starts_with('[') {
        serde_json::from_str(value.get()).ok()?
    } else {
        vec![serde_json::from_str(value.get()).ok()?]
    };
    let calls = printed.into_iter().map(|printed| call(printed.name, printed.arguments));
    Some((calls.collect::<Option<_>>()?, rest))
}

fn call(name: &str, arguments: &RawValue) -> Option<ToolCall> {
    (!name.is_empty() && arguments.get().starts_with('{')).then(|| ToolCall {
        name: name.into(),
        arguments_json: arguments.get().into(),
        ..Default::default()
    })
}

/// The JSON value that `text` starts with, and the text after it.
fn json(text: &str) -> Option<(&RawValue, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    Some((value, text.get(values.byte_offset()..)?))
}

/// Servers remove some tokens, such as those that they stop at, so `token` is optional.
fn skip<'a>(text: &'a str, token: &str) -> &'a str {
    text.trim_start().strip_prefix(token).unwrap_or(text)
}
