//! Reads one value as people write it: `512MiB`, `5m`, `limited`.

use prost_reflect::{
    DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor, Value,
};

use crate::{schema, view};

pub fn parse(field: &FieldDescriptor, text: &str) -> Result<Value, String> {
    let trimmed = text.trim();
    let digits = trimmed.replace('_', "");
    let (value, expected) = match field.kind() {
        Kind::String => return Ok(Value::String(text.into())),
        Kind::Enum(choices) => return choice(&choices, trimmed),
        Kind::Bool => (truth(trimmed).map(Value::Bool), "true or false"),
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
        Kind::Message(it) if it.name() == "Duration" => {
            // A bare number has no unit, even where it is zero.
            let duration = humantime::parse_duration(trimmed).ok().filter(|_| trimmed != "0");
            let duration = duration.and_then(|it| prost_types::Duration::try_from(it).ok());
            (duration.and_then(|duration| embed(it, &duration)), "a time such as 90s, 5m or 1h30m")
        }
        Kind::Message(it) if it.name() == "Timestamp" => {
            let time = trimmed.parse::<prost_types::Timestamp>().ok();
            (time.and_then(|time| embed(it, &time)), "a time such as 2026-01-31T12:00:00Z")
        }
        _ => return Err("cannot be set from a file".into()),
    };
    value.ok_or_else(|| format!("expected {expected}, not `{}`", view::gist(text, 60)))
}

fn truth(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// A bare `512m` is refused: Docker reads it as MiB and Kubernetes as thousandths of a byte.
fn size(text: &str) -> Option<i64> {
    let clear = text.ends_with(|last: char| last.is_ascii_digit() || "bBi".contains(last));
    parse_size::parse_size(text).ok().filter(|_| clear)?.try_into().ok()
}

fn embed(descriptor: MessageDescriptor, message: &impl prost::Message) -> Option<Value> {
    DynamicMessage::decode(descriptor, &message.encode_to_vec()[..]).ok().map(Value::Message)
}

fn choice(choices: &EnumDescriptor, text: &str) -> Result<Value, String> {
    let mut names = Vec::new();
    for choice in choices.values().filter(|choice| choice.number() != 0) {
        let name = schema::short_name(choices.name(), choice.name());
        if text.eq_ignore_ascii_case(&name) || text == choice.name() {
            return Ok(Value::EnumNumber(choice.number()));
        }
        names.push(name);
    }
    Err(format!("`{}` is unknown; {}", view::gist(text, 60), suggest(text, &names)))
}

pub fn suggest(wrong: &str, known: &[String]) -> String {
    let wrong = view::gist(wrong, 60).to_lowercase();
    let scored = known.iter().map(|name| (strsim::jaro_winkler(&wrong, name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, nearest)) if score > 0.8 => format!("did you mean `{nearest}`?"),
        _ => format!("the choices are {}", known.join(", ")),
    }
}
