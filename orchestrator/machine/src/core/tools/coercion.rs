//! Reads a call's arguments by its tool's schema.
//!
//! Models often send a value in the wrong JSON type, such as `"5"` for `5`. A value that has only one
//! meaning under the schema is converted. Any other is left as it is, for the tool's check to refuse.

use serde_json::{Number, Value};

use super::arguments::Object;

/// Bounds the recursion through `$ref`, `anyOf` and `oneOf`, which may form a cycle.
const MAX_INDIRECTIONS: usize = 4;
/// Whole numbers up to this are exact as floats.
const MAX_EXACT_FLOAT: f64 = (1_u64 << 53) as f64;
const MAX_QUOTED_CHARACTERS: usize = 64;

/// An argument that a built-in tool does not take. The message is for the model.
#[derive(Debug, thiserror::Error)]
#[error("there is no argument {path:?}; call again with only these: {}", .known.join(", "))]
pub struct UnknownArgument {
    path: String,
    known: Vec<String>,
}

pub fn coerce(arguments: &mut Object, schema: &Value) {
    coerce_fields(arguments, schema, schema);
}

fn coerce_fields(fields: &mut Object, schema: &Value, root: &Value) {
    let is_required = |name: &str| {
        schema["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name))
    };
    fields.retain(|name, value| {
        let options = options(&schema["properties"][name], root);
        // Some models fill in every optional argument, with null for those that they mean to omit.
        if value.is_null() && !is_required(name) && !admits(&options, value) {
            return false;
        }
        coerce_value(value, &options, root);
        true
    });
}

fn coerce_value(value: &mut Value, schemas: &[&Value], root: &Value) {
    if !admits(schemas, value)
        && let Some(meant) = readings(value).into_iter().find(|meant| admits(schemas, meant))
    {
        *value = meant;
    }
    // With several alternatives of its type, the value's parts could mean different things.
    let mut fitting = schemas.iter().filter(|schema| admits(&[schema], value));
    let (Some(schema), None) = (fitting.next(), fitting.next()) else { return };
    match value {
        Value::Object(fields) => coerce_fields(fields, schema, root),
        Value::Array(items) => {
            let options = options(&schema["items"], root);
            items.iter_mut().for_each(|item| coerce_value(item, &options, root));
        }
        Value::String(text) => {
            let choices = schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let mut alike = choices.filter(|choice| choice.eq_ignore_ascii_case(text));
            if let (Some(choice), None) = (alike.next(), alike.next()) {
                *text = choice.into();
            }
        }
        Value::Number(number) if schema["type"] == "integer" => {
            if let Some(whole) = whole(number) {
                *number = whole;
            }
        }
        _ => {}
    }
}

/// What a value of the wrong type may stand for.
fn readings(value: &Value) -> Vec<Value> {
    match value {
        Value::String(text) => {
            let text = text.trim();
            let switch = text.to_ascii_lowercase().parse().ok().map(Value::Bool);
            let decoded = serde_json::from_str::<Value>(text).ok();
            let wrapped = decoded.iter().flat_map(only_item).collect::<Vec<_>>();
            switch.into_iter().chain(decoded).chain(wrapped).collect()
        }
        // A fraction has lost its spelling: 1.10 may have been a version.
        Value::Number(number) if !number.is_f64() => vec![number.to_string().into()],
        _ => Vec::from_iter(only_item(value)),
    }
}

/// An object where a list is expected is that list's one item.
fn only_item(value: &Value) -> Option<Value> {
    value.is_object().then(|| Value::Array(vec![value.clone()]))
}

fn whole(number: &Number) -> Option<Number> {
    if !number.is_f64() {
        return Some(number.clone());
    }
    let float = number.as_f64()?;
    (float.fract() == 0.0 && float.abs() <= MAX_EXACT_FLOAT).then(|| (float as i64).into())
}

/// The alternatives that a schema stands for.
fn options<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let mut options = vec![schema];
    for _ in 0..MAX_INDIRECTIONS {
        let expand = |schema: &'a Value| {
            let target = schema["$ref"].as_str().and_then(|it| root.pointer(it.strip_prefix('#')?));
            match (target, schema["anyOf"].as_array().or(schema["oneOf"].as_array())) {
                (Some(target), _) => std::slice::from_ref(target),
                (None, Some(alternatives)) if schema["type"].is_null() => alternatives,
                _ => std::slice::from_ref(schema),
            }
        };
        options = options.into_iter().flat_map(expand).collect();
    }
    options
}

/// Whether any of the schemas allows the value's type. One that names no type allows all.
fn admits(schemas: &[&Value], value: &Value) -> bool {
    let is_of = |kind: &Value| match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(number) => kind == "number" || (kind == "integer" && whole(number).is_some()),
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    };
    schemas.iter().any(|schema| match &schema["type"] {
        Value::Null => true,
        Value::Array(kinds) => kinds.iter().any(is_of),
        kind => is_of(kind),
    })
}

/// Fails on the first field, at any depth, that a built-in tool's schema does not list.
pub fn check_known(value: &Value, schema: &Value) -> Result<(), UnknownArgument> {
    let within = |parent: String| {
        move |unknown: UnknownArgument| UnknownArgument {
            path: format!("{parent}.{}", unknown.path),
            ..unknown
        }
    };
    match (value, schema["properties"].as_object()) {
        (Value::Object(fields), Some(known)) => {
            fields.iter().try_for_each(|(name, field)| match known.get(name) {
                Some(schema) => check_known(field, schema).map_err(within(name.clone())),
                None if field.is_null() => Ok(()),
                None => Err(UnknownArgument {
                    path: name.chars().take(MAX_QUOTED_CHARACTERS).collect(),
                    known: known.keys().cloned().collect(),
                }),
            })
        }
        (Value::Array(items), _) => items.iter().enumerate().try_for_each(|(index, item)| {
            check_known(item, &schema["items"]).map_err(within(index.to_string()))
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn coerced(schema: Value, value: Value) -> Value {
        let root =
            json!({ "properties": { "x": schema }, "$defs": { "n": { "type": "integer" } } });
        let mut arguments = Object::from_iter([("x".into(), value)]);
        coerce(&mut arguments, &root);
        arguments.remove("x").unwrap_or(json!("omitted"))
    }

    fn of(kind: &str) -> Value {
        json!({ "type": kind })
    }

    #[test]
    fn a_value_with_one_meaning_is_converted() {
        let numbers = json!({ "type": "array", "items": of("integer") });
        let edits = json!({ "type": "array", "items": { "properties": { "all": of("boolean") } } });
        for (schema, sent, meant) in [
            (of("integer"), json!(" 5000 "), json!(5000)),
            (of("integer"), json!("5.0"), json!(5)),
            (of("integer"), json!(6e4), json!(60_000)),
            (of("integer"), json!(null), json!("omitted")),
            (of("number"), json!("-0.5"), json!(-0.5)),
            (of("boolean"), json!("False"), json!(false)),
            (of("string"), json!(404), json!("404")),
            (of("object"), json!(r#"{"a": 1}"#), json!({ "a": 1 })),
            (numbers.clone(), json!("[2, 3]"), json!([2, 3])),
            (numbers, json!(["2", "-1"]), json!([2, -1])),
            (edits.clone(), json!(r#"[{"all": "true"}]"#), json!([{ "all": true }])),
            (edits, json!({ "all": "true" }), json!([{ "all": true }])),
            (json!({ "enum": ["wait", "stop"] }), json!("Stop"), json!("stop")),
            (json!({ "type": ["integer", "null"] }), json!("7"), json!(7)),
            (json!({ "anyOf": [{ "$ref": "#/$defs/n" }, of("null")] }), json!("7"), json!(7)),
        ] {
            assert_eq!(coerced(schema, sent.clone()), meant, "{sent}");
        }
    }

    #[test]
    fn any_other_value_is_left_as_it_is() {
        for (schema, sent) in [
            (of("string"), json!("5")),
            (of("string"), json!(r#"{"a": 1}"#)),
            (of("string"), json!(1.10)),
            (of("string"), json!({ "a": 1 })),
            (of("integer"), json!("5s")),
            (of("integer"), json!("1,000")),
            (of("integer"), json!("007")),
            (of("integer"), json!(2.5)),
            (of("integer"), json!("123456789012345678901234567890")),
            (of("boolean"), json!("yes")),
            (of("array"), json!("a,b")),
            (json!({}), json!("5")),
            (json!({ "type": ["string", "integer"] }), json!("5")),
            (json!({ "type": ["string", "null"] }), json!(null)),
            (json!({ "enum": ["ab", "AB"] }), json!("Ab")),
            (json!({ "$ref": "#/properties/x" }), json!("5")),
        ] {
            assert_eq!(coerced(schema, sent.clone()), sent);
        }
    }

    #[test]
    fn an_unknown_field_is_named_with_its_place() {
        let schema =
            json!({ "properties": { "edits": { "items": { "properties": { "old": {} } } } } });
        let unknown = check_known(&json!({ "edits": [{ "old": 1 }, { "odd": 1 }] }), &schema);
        assert_eq!(
            unknown.unwrap_err().to_string(),
            r#"there is no argument "edits.1.odd"; call again with only these: old"#
        );
        assert!(check_known(&json!({ "odd": null }), &schema).is_ok());
    }
}
