//! Names this API's fields in errors, and parses a field that has a short form.

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::ApiError;
use crate::service::Error;

/// Replaces the start of the field's path, with the first pair that fits.
pub fn rename(mut error: Error, names: &[(impl AsRef<str>, impl AsRef<str>)]) -> ApiError {
    let field = match &mut error {
        Error::Invalid(invalid) => &mut invalid.field,
        Error::NotFound { field, .. } | Error::VersionNotFound { field, .. } => field,
        _ => return error.into(),
    };
    let renamed = names.iter().find_map(|(ours, theirs)| {
        let rest = field.strip_prefix(ours.as_ref())?;
        Some(format!("{}{rest}", theirs.as_ref()))
    });
    if let Some(renamed) = renamed {
        *field = renamed;
    }
    error.into()
}

/// A string or an object. Unlike an untagged enum, it reports what is wrong with the object.
#[derive(Clone)]
pub enum TextOr<T> {
    Text(String),
    Object(T),
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self::Text(text)),
            object @ Value::Object(_) => {
                serde_path_to_error::deserialize(object).map(Self::Object).map_err(D::Error::custom)
            }
            _ => Err(D::Error::custom("expected a string or an object")),
        }
    }
}
