//! Describes a limit on one field of a request, and builds values of any size for that field.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

pub struct Row {
    /// Where the value goes in the request, such as `agent.hooks[0].timeout`.
    pub path: &'static str,
    /// The field that the error names.
    pub field: &'static str,
    /// How the error states the limit.
    pub limit: String,
    pub accepted: Value,
    pub refused: Value,
}

impl Row {
    pub fn new(path: &'static str, limit: impl ToString, accepted: Value, refused: Value) -> Self {
        Self { path, field: path, limit: limit.to_string(), accepted, refused }
    }

    pub fn naming(self, field: &'static str) -> Self {
        Self { field, ..self }
    }

    pub fn stated(self, limit: &str) -> Self {
        Self { limit: limit.into(), ..self }
    }
}

pub fn most(path: &'static str, limit: usize, value: fn(usize) -> Value) -> Row {
    Row::new(path, limit, value(limit), value(limit + 1))
}

pub fn least(path: &'static str, limit: usize, value: fn(usize) -> Value) -> Row {
    Row::new(path, limit, value(limit), value(limit - 1))
}

pub fn highest(path: &'static str, limit: f64) -> Row {
    Row::new(path, limit, json!(limit), json!(limit.next_up()))
}

pub fn lowest(path: &'static str, limit: f64) -> Row {
    Row::new(path, limit, json!(limit), json!(limit.next_down()))
}

/// A copy of `request` with `value` at `path`.
pub fn with(request: &Value, path: &str, value: Value) -> Value {
    let mut request = request.clone();
    let steps = path.split(['.', '[', ']']).filter(|step| !step.is_empty());
    *steps.fold(&mut request, |parent, step| match step.parse::<usize>() {
        Ok(index) => &mut parent[index],
        Err(_) => &mut parent[step],
    }) = value;
    request
}

pub fn x(bytes: usize) -> String {
    "x".repeat(bytes)
}

pub fn text(bytes: usize) -> Value {
    x(bytes).into()
}

/// An absolute path whose names are all short enough for a file system.
pub fn folder(bytes: usize) -> String {
    padded(&"/folder".repeat(bytes / 7 - 1), bytes, "")
}

/// `start` and `end`, with padding between them.
pub fn padded(start: &str, bytes: usize, end: &str) -> String {
    [start, &x(bytes - start.len() - end.len()), end].concat()
}

/// The length of a text whose protobuf field takes `bytes` bytes, including its tag and length.
pub fn payload(bytes: usize) -> usize {
    bytes - 1 - prost::length_delimiter_len(bytes)
}

pub fn number(value: usize) -> Value {
    value.into()
}

pub fn seconds(count: usize) -> Value {
    format!("{count}s").into()
}

pub fn base64(data: &[u8]) -> Value {
    BASE64_STANDARD.encode(data).into()
}

/// A list whose items are each built from a distinct name.
pub fn list(count: usize, item: impl Fn(String) -> Value) -> Value {
    (0..count).map(|index| item(format!("n{index}"))).collect()
}

pub fn names(count: usize) -> Value {
    list(count, Value::String)
}

pub fn map(count: usize) -> Value {
    (0..count).map(|index| (format!("n{index}"), "")).collect()
}

/// Only the part of a PNG that Berth reads.
pub fn png(width: usize, bytes: usize) -> Vec<u8> {
    let size = [width as u32, 1].map(u32::to_be_bytes).concat();
    [&b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"[..], &size, &vec![0; bytes - 24]].concat()
}
