//! A call's arguments as JSON, and the agent's pins and caps on them.

use berth_api::v1::ToolOverride;
use serde_json::{Map, Value};

pub type Object = Map<String, Value>;

/// Nothing at all and `null` both mean no arguments: models send both.
pub fn parse(json: &str) -> Result<Object, String> {
    let text = Some(json.trim()).filter(|text| !text.is_empty()).unwrap_or("null");
    let object: Option<Object> = serde_json::from_str(text)
        .map_err(|error| format!("the arguments are not a JSON object: {error}"))?;
    Ok(object.unwrap_or_default())
}

pub fn constrain(arguments: &mut Object, settings: &ToolOverride) {
    for (name, cap) in &settings.max_arguments {
        // Anything that is not a number within the cap becomes the cap, so "999" cannot slip by.
        let over = arguments
            .get_mut(name)
            .filter(|value| !value.is_null() && value.as_f64().is_none_or(|number| number > *cap));
        if let Some(value) = over {
            *value = if cap.fract() == 0.0 { Value::from(*cap as i64) } else { Value::from(*cap) };
        }
    }
    arguments.extend(parse(&settings.pinned_arguments_json).unwrap_or_default());
}

/// Takes the pinned arguments out of a schema.
pub fn hide(schema: &mut Object, pinned: &Object) {
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.retain(|name, _| !pinned.contains_key(name));
    }
    if let Some(Value::Array(required)) = schema.get_mut("required") {
        required.retain(|name| name.as_str().is_none_or(|name| !pinned.contains_key(name)));
    }
}

/// Pins more arguments. Those that the agent pins itself still win.
pub fn pin_beneath(settings: &mut ToolOverride, json: &str) {
    let mut pinned = parse(json).unwrap_or_default();
    constrain(&mut pinned, settings);
    settings.pinned_arguments_json = Value::Object(pinned).to_string();
}
