//! Rewrites a client's or a server's tool into a form that every provider accepts, since one refused
//! schema would fail every request.
//!
//! Arguments are still checked against the schema as it was written.

use berth_api::v1::ToolDefinition;
use serde_json::{Value, json};

use super::arguments::{self, Object};

pub fn definition(mut tool: ToolDefinition) -> ToolDefinition {
    let mut schema = arguments::parse(&tool.input_schema_json).unwrap_or_default();
    let is_choice = ["oneOf", "anyOf", "allOf"].iter().any(|key| schema.contains_key(*key));
    let properties = schema.entry("properties").or_insert_with(|| json!({})).as_object();
    if is_choice || !properties.is_some_and(|all| all.keys().all(|name| is_plain(name))) {
        tool.description += &format!("\nArguments: {}", tool.input_schema_json);
        tool.input_schema_json = json!({ "type": "object", "properties": {} }).to_string();
    } else {
        add_items(&mut schema);
        tool.input_schema_json = Value::Object(schema).to_string();
    }
    tool
}

/// What Anthropic accepts as an argument's name.
fn is_plain(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

/// OpenAI wants `items` on every array.
fn add_items(schema: &mut Object) {
    if schema.get("type").is_some_and(|kind| kind == "array") {
        schema.entry("items").or_insert_with(|| json!({}));
    }
    for (keyword, value) in schema {
        let inner = match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().collect()
            }
            ("oneOf" | "anyOf" | "allOf", Value::Array(listed)) => listed.iter_mut().collect(),
            ("items" | "additionalProperties", one) => vec![one],
            _ => continue,
        };
        inner.into_iter().filter_map(Value::as_object_mut).for_each(add_items);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(schema: &Value) -> (String, String) {
        let input_schema_json = schema.to_string();
        let tool = definition(ToolDefinition { input_schema_json, ..Default::default() });
        (tool.description, tool.input_schema_json)
    }

    #[test]
    fn what_is_missing_is_added_and_what_would_be_refused_becomes_prose() {
        let (bare, array) = (r#"{"type":"object","properties":{}}"#, json!({ "type": "array" }));
        assert_eq!(shown(&json!({ "type": "object" })), (String::new(), bare.into()));
        let nested = |array| json!({ "properties": { "a": { "anyOf": [array] } } });
        let whole = nested(json!({ "type": "array", "items": {} }));
        assert_eq!(shown(&nested(array.clone())), (String::new(), whole.to_string()));
        for schema in [json!({ "oneOf": [] }), json!({ "properties": { "$filter": array } })] {
            assert_eq!(shown(&schema), (format!("\nArguments: {schema}"), bare.into()));
        }
    }
}
