//! A call's arguments as JSON, and the agent's pins and caps on them.

use berth_api::v1::ToolOverride;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::coercion::UnknownArgument;
use crate::core::patterns::Mismatch;

pub type Object = Map<String, Value>;

/// The message is for the model.
#[derive(Debug, thiserror::Error)]
pub enum ArgumentError {
    #[error("the arguments are not a JSON object: {0}")]
    NotAnObject(serde_json::Error),
    #[error("invalid arguments: {0}")]
    WrongShape(serde_path_to_error::Error<serde_json::Error>),
    #[error("invalid arguments: {0}")]
    Mismatch(Mismatch),
    #[error("{0}")]
    Unknown(UnknownArgument),
    /// They break a rule that a type cannot express.
    #[error("invalid arguments: {0}")]
    Rule(&'static str),
}

/// An empty text and `null` both mean no arguments: models send both.
pub fn parse(json: &str) -> Result<Object, ArgumentError> {
    if json.trim().is_empty() {
        return Ok(Object::new());
    }
    let object: Option<Object> =
        serde_json::from_str(json.trim()).map_err(ArgumentError::NotAnObject)?;
    Ok(object.unwrap_or_default())
}

/// Reads the arguments as the variant of `T` that has the tool's name.
pub fn typed<T: DeserializeOwned>(tool: &str, arguments: &Value) -> Result<T, ArgumentError> {
    serde_path_to_error::deserialize(json!({ tool: arguments })).map_err(ArgumentError::WrongShape)
}

pub fn constrain(arguments: &mut Object, settings: &ToolOverride) {
    for (name, cap) in &settings.max_arguments {
        // Anything that is not a number within the cap becomes the cap, so "999s" is capped too.
        let over = arguments
            .get_mut(name)
            .filter(|value| !value.is_null() && value.as_f64().is_none_or(|number| number > *cap));
        if let Some(value) = over {
            *value = if cap.fract() == 0.0 { Value::from(*cap as i64) } else { Value::from(*cap) };
        }
    }
    arguments.extend(parse(&settings.pinned_arguments_json).unwrap_or_default());
}

/// Removes the pinned arguments from a schema.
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
