//! Shows an MCP server's question, and reads a person's answer to it.

use anyhow::{Result, bail};
use berth_api::v1::{InputAction, InputRequested};
use serde_json::{Map, Value, json};

use crate::view;

pub fn describe(question: &InputRequested) -> String {
    let server = question.name.split_once("__").unwrap_or_default().0;
    let mut text = format!("the MCP server {server} asks, during {}:\n", question.name);
    text += view::indent("  | ", &question.message).trim_end();
    if !question.url.is_empty() {
        text += &format!("\n  It wants you to open {}", question.url);
    }
    let schema = schema(question);
    for (name, field) in fields(&schema) {
        let is_required = schema["required"].as_array().is_some_and(|it| it.contains(&json!(name)));
        let optional = if is_required { "" } else { " (optional)" };
        text += &format!("\n  {}{optional}: {field}", json!(name));
    }
    text
}

/// The answers that [`parse`] takes.
pub fn choices(question: &InputRequested) -> &'static str {
    match fields(&schema(question)).len() {
        0 => "accept|decline|cancel",
        1 => "VALUE|decline|cancel",
        _ => "JSON|decline|cancel",
    }
}

/// Gives the action and its `content_json`. The server checks that against the schema.
pub fn parse(question: &InputRequested, text: &str) -> Result<(InputAction, String)> {
    let (text, fields) = (text.trim(), fields(&schema(question)));
    let word = text.to_lowercase();
    let is_yes = ["y", "yes", "true", "accept"].contains(&word.as_str());
    let is_no = ["n", "no", "false"].contains(&word.as_str());
    let content = match (word.as_str(), Vec::from_iter(&fields).as_slice()) {
        ("decline", _) => return Ok((InputAction::Decline, String::new())),
        ("cancel", _) => return Ok((InputAction::Cancel, String::new())),
        (_, []) if is_no => return Ok((InputAction::Decline, String::new())),
        (_, []) if is_yes => if question.url.is_empty() { "{}" } else { "" }.into(),
        _ if serde_json::from_str::<Map<_, _>>(text).is_ok() => text.into(),
        (_, [(name, field)]) => {
            let value = match field["type"].as_str() {
                Some("string") => text.into(),
                Some("boolean") if is_yes || is_no => is_yes.into(),
                _ => serde_json::from_str(text).unwrap_or_else(|_| Value::from(text)),
            };
            json!({ *name: value }).to_string()
        }
        _ => bail!("answer with {}", choices(question)),
    };
    Ok((InputAction::Accept, content))
}

fn schema(question: &InputRequested) -> Value {
    serde_json::from_str(&question.schema_json).unwrap_or_default()
}

fn fields(schema: &Value) -> Map<String, Value> {
    schema["properties"].as_object().cloned().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn form(properties: Value) -> InputRequested {
        let schema_json = json!({ "type": "object", "properties": properties }).to_string();
        InputRequested { schema_json, ..Default::default() }
    }

    #[test]
    fn a_form_with_one_field_takes_a_bare_value() {
        for (kind, text, content) in [
            ("string", "007", r#"{"a":"007"}"#),
            ("string", r#"{"a":"cancel"}"#, r#"{"a":"cancel"}"#),
            ("integer", "7", r#"{"a":7}"#),
            ("boolean", "No", r#"{"a":false}"#),
        ] {
            let answer = parse(&form(json!({ "a": { "type": kind } })), text).unwrap();
            assert_eq!(answer, (InputAction::Accept, content.into()));
        }
    }

    #[test]
    fn words_accept_decline_and_cancel() {
        let page = InputRequested { url: "https://a.example/".into(), ..Default::default() };
        let two = form(json!({ "a": {}, "b": {} }));
        assert_eq!(parse(&page, "yes").unwrap(), (InputAction::Accept, String::new()));
        assert_eq!(parse(&page, "no").unwrap().0, InputAction::Decline);
        assert_eq!(parse(&form(json!({})), "accept").unwrap().1, "{}");
        assert_eq!(parse(&two, "Cancel").unwrap().0, InputAction::Cancel);
        assert!(parse(&two, "yes").is_err() && parse(&page, "maybe").is_err());
    }
}
