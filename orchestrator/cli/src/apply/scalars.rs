//! Parses a YAML scalar according to its field's type, in the forms that people write: `512MiB`,
//! `5m`, `limited`.

use prost_reflect::{
    DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor, Value,
};

use super::error::{FieldProblem, Hint};
use crate::{schema, view};

pub fn parse(field: &FieldDescriptor, text: &str) -> Result<Value, FieldProblem> {
    let trimmed = text.trim();
    let digits = trimmed.replace('_', "");
    let (value, expected) = match field.kind() {
        Kind::String => return Ok(Value::String(text.into())),
        Kind::Enum(choices) => return choice(&choices, trimmed),
        Kind::Bool => (boolean(trimmed).map(Value::Bool), "true or false"),
        Kind::Int64 if field.name().ends_with("_bytes") => {
            (size(trimmed).map(Value::I64), "a size such as 512MiB or 2GB")
        }
        Kind::Int64 => (digits.parse().ok().map(Value::I64), "a whole number such as 1000"),
        Kind::Int32 => {
            (digits.parse().ok().map(Value::I32), "a whole number such as 1000, below 2^31")
        }
        Kind::Double => {
            let number = digits.parse().ok().filter(|number: &f64| number.is_finite());
            (number.map(Value::F64), "a number such as 0.5")
        }
        Kind::Message(it) if it.name() == "Duration" => (
            duration(trimmed).and_then(|duration| embed(it, &duration)),
            "a time such as 90s, 5m or 1h30m",
        ),
        Kind::Message(it) if it.name() == "Timestamp" => {
            let time = trimmed.parse::<prost_types::Timestamp>().ok();
            (time.and_then(|time| embed(it, &time)), "a time such as 2026-01-31T12:00:00Z")
        }
        _ => return Err(FieldProblem::UnsupportedType),
    };
    value.ok_or_else(|| FieldProblem::BadScalar { expected, found: view::one_line(text, 60) })
}

fn boolean(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// A bare `512m` is refused: Docker reads it as MiB and Kubernetes as thousandths of a byte.
fn size(text: &str) -> Option<i64> {
    if !text.ends_with(|last: char| last.is_ascii_digit() || "bBi".contains(last)) {
        return None;
    }
    parse_size::parse_size(text).ok()?.try_into().ok()
}

/// A number without a unit is refused. That includes zero, which humantime accepts.
fn duration(text: &str) -> Option<prost_types::Duration> {
    if text == "0" {
        return None;
    }
    humantime::parse_duration(text).ok()?.try_into().ok()
}

fn embed(descriptor: MessageDescriptor, message: &impl prost::Message) -> Option<Value> {
    DynamicMessage::decode(descriptor, &message.encode_to_vec()[..]).ok().map(Value::Message)
}

fn choice(choices: &EnumDescriptor, text: &str) -> Result<Value, FieldProblem> {
    let mut names = Vec::new();
    for choice in choices.values().filter(|choice| choice.number() != 0) {
        let name = schema::short_name(choices.name(), choice.name());
        if text.eq_ignore_ascii_case(&name) || text == choice.name() {
            return Ok(Value::EnumNumber(choice.number()));
        }
        names.push(name);
    }
    let hint = Hint::for_name(text, names);
    Err(FieldProblem::UnknownChoice { found: view::one_line(text, 60), hint })
}
