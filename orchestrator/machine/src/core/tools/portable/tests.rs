//! The schemas that the model is shown.

use fastrand::Rng;

use super::*;

fn shown(schema: &Value) -> (bool, Value) {
    let input_schema_json = schema.to_string();
    let tool = definition(ToolDefinition { input_schema_json, ..Default::default() });
    let is_described = tool.description == format!("\nArguments: {schema}");
    assert!(is_described || tool.description.is_empty());
    (is_described, serde_json::from_str(&tool.input_schema_json).unwrap())
}

fn taking(argument: Value) -> Value {
    json!({ "type": "object", "properties": { "a": argument } })
}

#[test]
fn a_plain_schema_is_unchanged() {
    let mut schema = taking(json!({ "type": "string", "pattern": "^a+$", "default": "a" }));
    schema["required"] = json!(["a"]);
    schema["additionalProperties"] = json!(false);
    assert_eq!(shown(&schema).1.to_string(), schema.to_string());
    assert_eq!(shown(&json!({})), (false, json!({ "type": "object", "properties": {} })));
}

#[test]
fn older_drafts_are_translated() {
    let text = json!({ "type": "string" });
    for (written, expected) in [
        (json!({ "type": "array" }), json!({ "type": "array", "items": {} })),
        (
            json!({ "items": [text], "additionalItems": false }),
            json!({ "type": "array", "prefixItems": [text], "maxItems": 1, "items": {} }),
        ),
        (
            json!({ "minimum": 0, "exclusiveMinimum": true, "maximum": 9, "exclusiveMaximum": false }),
            json!({ "exclusiveMinimum": 0, "maximum": 9 }),
        ),
        (json!({ "type": "String", "nullable": true }), json!({ "type": ["string", "null"] })),
        (json!({ "enum": ["x"] }), json!({ "enum": ["x"], "type": "string" })),
        (json!(true), json!({})),
    ] {
        assert_eq!(shown(&taking(written)), (false, taking(expected)));
    }
    let flagged = taking(json!({ "required": true }));
    assert_eq!(shown(&flagged).1["required"], json!(["a"]));
}

#[test]
fn references_are_written_out() {
    let schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$ref": "#/definitions/top",
        "definitions": { "top": taking(json!({ "$ref": "#/definitions/n" })), "n": { "type": "number" } },
    });
    assert_eq!(shown(&schema), (false, taking(json!({ "type": "number" }))));
}

#[test]
fn what_cannot_be_kept_moves_to_the_description() {
    for argument in [
        json!({ "$ref": "#" }),
        json!({ "$ref": "#/nowhere" }),
        json!({ "$ref": "other.json" }),
        json!({ "type": "any" }),
        json!({ "pattern": "(?<!a)b" }),
        json!({ "minLength": "3" }),
        json!("string"),
    ] {
        assert_eq!(shown(&taking(argument)), (true, taking(json!({}))));
    }
    let number = json!({ "type": "number" });
    let choice = json!({ "anyOf": [taking(number.clone()), { "properties": { "$b": {} } }] });
    assert_eq!(shown(&choice), (true, taking(number)));
}

#[test]
fn references_that_double_do_not_make_a_huge_schema() {
    let next = |level: u32| json!({ "$ref": format!("#/$defs/{}", level + 1) });
    let level = |n| json!({ "description": "x".repeat(999), "anyOf": vec![next(n); 9] });
    let levels: Object = (0..40).map(|n| (n.to_string(), level(n))).collect();
    let (is_described, schema) = shown(&json!({ "properties": { "a": next(0) }, "$defs": levels }));
    assert!(is_described && schema.to_string().len() < 300_000);
}

fn anything(random: &mut Rng, depth: u32) -> Value {
    const WORDS: &str = "type properties items additionalItems prefixItems required enum const \
        anyOf allOf oneOf not $ref $defs minimum exclusiveMinimum multipleOf pattern maxItems \
        additionalProperties propertyNames nullable description object array string # #/$defs a é";
    let word = |random: &mut Rng| random.choice(Vec::from_iter(WORDS.split(' '))).unwrap();
    match random.u8(..if depth == 0 { 4 } else { 10 }) {
        0 => random.bool().into(),
        1 => random.i8(-1..3).into(),
        2 | 3 => word(random).into(),
        4 | 5 => (0..random.u8(..3)).map(|_| anything(random, depth - 1)).collect(),
        _ => (0..random.u8(..6)).map(|_| (word(random), anything(random, depth - 1))).collect(),
    }
}

#[test]
fn whatever_is_written_the_model_is_shown_a_valid_schema_of_an_object() {
    for seed in 0..3_000 {
        let mut random = Rng::with_seed(seed);
        let written = anything(&mut random, 4);
        let written = if random.bool() { taking(written) } else { written };
        let tool = ToolDefinition { input_schema_json: written.to_string(), ..Default::default() };
        for tool in [definition(tool.clone()), simplest(tool)] {
            let schema: Value = serde_json::from_str(&tool.input_schema_json).unwrap();
            let is_plain = schema["type"] == "object"
                && NOT_AT_THE_TOP.iter().all(|keyword| schema.get(keyword).is_none())
                && schema["properties"].as_object().unwrap().keys().all(|name| is_plain(name));
            let is_valid = jsonschema::draft202012::meta::is_valid(&schema);
            assert!(is_plain && is_valid, "{written} became {schema}");
        }
    }
}
