//! Rewrites a client's or a server's tool into a form that every provider accepts, since one refused
//! schema would fail every request.
//!
//! That form is JSON Schema 2020-12 with no references, whose top level is a plain object. If it says
//! less than the schema as it was written, that goes in the description. Arguments are still checked
//! against the schema as it was written.

mod rewrite;
#[cfg(test)]
mod tests;

use berth_api::v1::ToolDefinition;
use serde_json::{Value, json};

use self::rewrite::Rewriter;
use super::arguments::{self, Object};

/// Anthropic and OpenAI allow these anywhere but at the top.
const NOT_AT_THE_TOP: [&str; 5] = ["allOf", "anyOf", "oneOf", "const", "enum"];

pub fn definition(mut tool: ToolDefinition) -> ToolDefinition {
    let Ok(written) = arguments::parse(&tool.input_schema_json).map(Value::Object) else {
        return simplest(tool);
    };
    let mut rewriter = Rewriter::new(&written);
    let mut schema = rewriter.schema(&written);
    let is_flattened = flatten(&mut schema);
    if is_flattened || rewriter.has_lost_meaning() {
        describe_arguments(&mut tool);
    }
    tool.input_schema_json = Value::Object(schema).to_string();
    tool
}

/// For a provider that rejects even the result of [`definition`]: only the names and types of the
/// arguments stay in the schema. Without those, some servers let the model write no arguments.
pub fn simplest(mut tool: ToolDefinition) -> ToolDefinition {
    let written = Value::Object(arguments::parse(&tool.input_schema_json).unwrap_or_default());
    let mut schema = Rewriter::new(&written).schema(&written);
    flatten(&mut schema);
    let outline = |(name, schema): (&String, &Value)| {
        let outline = match schema["type"].as_str() {
            Some("array") => json!({ "type": "array", "items": {} }),
            Some(kind) => json!({ "type": kind }),
            None => json!({}),
        };
        (name.clone(), outline)
    };
    let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    let properties: Object = properties.map(outline).collect();
    describe_arguments(&mut tool);
    tool.input_schema_json = json!({ "type": "object", "properties": properties }).to_string();
    tool
}

fn describe_arguments(tool: &mut ToolDefinition) {
    tool.description += &format!("\nArguments: {}", tool.input_schema_json);
}

/// Makes the top level a plain object, with the arguments of all its alternatives. Returns whether
/// that lost anything.
fn flatten(schema: &mut Object) -> bool {
    let mut properties =
        schema.get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
    let mut is_lossy = false;
    for keyword in NOT_AT_THE_TOP {
        let Some(removed) = schema.shift_remove(keyword) else { continue };
        is_lossy = true;
        let is_choice = keyword.ends_with("Of");
        for branch in removed.as_array().into_iter().flatten().filter(|_| is_choice) {
            for (name, wanted) in branch["properties"].as_object().into_iter().flatten() {
                let known = properties.entry(name).or_insert_with(|| wanted.clone());
                if known != wanted {
                    *known = json!({});
                }
            }
        }
    }
    let count = properties.len();
    properties.retain(|name, _| is_plain(name));
    is_lossy |= properties.len() < count;
    if is_lossy {
        schema.shift_remove("additionalProperties");
    }
    if let Some(Value::Array(required)) = schema.get_mut("required") {
        required.retain(|name| name.as_str().is_some_and(|name| properties.contains_key(name)));
    }
    schema.shift_remove("items");
    schema.insert("type".into(), "object".into());
    schema.insert("properties".into(), properties.into());
    is_lossy
}

/// What Anthropic accepts as an argument's name.
fn is_plain(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}
