//! Conversions of the values that every resource has: times, optional text and metadata.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

/// RFC 3339, or null.
pub fn time(time: Option<prost_types::Timestamp>) -> Value {
    json!(time.map(|time| time.to_string()))
}

pub fn timestamp(time: jiff::Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
        .normalized()
}

/// Protobuf's empty string is this API's null.
pub fn non_empty(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

/// For a field of an update where null means "clear it" and absence means "keep it":
/// `#[serde(default, deserialize_with = "values::nullable")] field: Option<Option<T>>`.
pub fn nullable<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Option<T>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

/// The `metadata` of an update, in which null deletes a key. Berth calls metadata labels.
#[derive(Clone, Default, Deserialize)]
pub struct MetadataPatch(Option<BTreeMap<String, Option<String>>>);

impl MetadataPatch {
    /// The labels to set, and the names of those to remove.
    pub fn split(self) -> (BTreeMap<String, String>, Vec<String>) {
        let (mut set, mut removed) = (BTreeMap::new(), Vec::new());
        for (name, value) in self.0.unwrap_or_default() {
            match value {
                Some(value) => drop(set.insert(name, value)),
                None => removed.push(name),
            }
        }
        (set, removed)
    }
}
