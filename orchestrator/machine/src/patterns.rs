//! The three kinds of pattern that users write: names with `*`, regular expressions and schemas.

use regex::{Regex, RegexBuilder};
use serde_json::Value;
use wildmatch::WildMatch;

const MAX_COMPILED_REGEX_BYTES: usize = 4 << 20;
const MAX_REPORTED_FAULTS: usize = 10;

/// Whether `pattern` covers `name`. An empty pattern covers every name.
pub fn names(pattern: &str, name: &str) -> bool {
    pattern.is_empty() || WildMatch::new(pattern).matches(name)
}

/// Matching takes time in proportion to the text, whatever the pattern.
pub fn regex(pattern: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(pattern).size_limit(MAX_COMPILED_REGEX_BYTES).build()
}

/// A schema may not refer to anything outside itself: nothing is ever fetched.
pub fn schema(json: &str) -> Result<jsonschema::Validator, String> {
    let schema: Value =
        serde_json::from_str(json).map_err(|error| format!("is not JSON: {error}"))?;
    jsonschema::validator_for(&schema).map_err(|error| format!("is not a JSON Schema: {error}"))
}

/// Says where `value` does not fit. A schema that cannot be read fits nothing.
pub fn fits_schema(json: &str, value: &Value) -> Result<(), String> {
    let validator = schema(json).map_err(|problem| format!("the schema {problem}"))?;
    let describe = |fault: jsonschema::ValidationError| match fault.instance_path().as_str() {
        "" => fault.masked().to_string(),
        path => format!("{path}: {}", fault.masked()),
    };
    let faults: Vec<String> =
        validator.iter_errors(value).take(MAX_REPORTED_FAULTS).map(describe).collect();
    if faults.is_empty() { Ok(()) } else { Err(faults.join("; ")) }
}
