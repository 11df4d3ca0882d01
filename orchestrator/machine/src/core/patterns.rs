//! Compiles the three kinds of pattern that users write: names with `*`, regular expressions and
//! JSON Schemas. Each is bounded, so that no pattern can stall a session.

use std::fmt;

use regex::{Regex, RegexBuilder};
use serde_json::Value;
use wildmatch::WildMatch;

const MAX_COMPILED_REGEX_BYTES: usize = 4 << 20;
const MAX_REPORTED_FAULTS: usize = 10;
/// Checking a value may visit every one, and a few references can make billions.
const MAX_EXPANDED_NODES: usize = 200_000;
const MAX_EXPANDED_DEPTH: usize = 512;

/// Whether `pattern` covers `name`. An empty pattern covers every name.
pub fn names(pattern: &str, name: &str) -> bool {
    pattern.is_empty() || WildMatch::new(pattern).matches(name)
}

/// Matching takes time in proportion to the text, whatever the pattern.
pub fn regex(pattern: &str) -> Result<Regex, regex::Error> {
    // YAML and JSON read "\b" in double quotes as this, and the pattern would then match nothing.
    if pattern.contains('\u{8}') {
        let advice = r"it has a backspace; for a word boundary write \b in single quotes, or \\b";
        return Err(regex::Error::Syntax(advice.into()));
    }
    RegexBuilder::new(pattern).size_limit(MAX_COMPILED_REGEX_BYTES).build()
}

/// A compiled JSON Schema. It may not refer to anything outside itself: nothing is ever fetched.
#[derive(Debug)]
pub struct Schema(jsonschema::Validator);

/// Each message completes a sentence that begins with the schema's name.
#[derive(Debug, thiserror::Error)]
pub enum SchemaError {
    #[error("is not JSON: {0}")]
    NotJson(#[from] serde_json::Error),
    #[error(
        "has over {MAX_EXPANDED_NODES} parts or {MAX_EXPANDED_DEPTH} levels once its references are followed"
    )]
    TooLarge,
    #[error("is not a JSON Schema: {0}")]
    Invalid(Box<jsonschema::ValidationError<'static>>),
}

/// The places where a value does not fit a schema.
#[derive(Debug)]
pub struct Mismatch(Vec<String>);

impl fmt::Display for Mismatch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.join("; "))
    }
}

pub fn schema(json: &str) -> Result<Schema, SchemaError> {
    compile(json, jsonschema::options())
}

/// The schema of a form that a person fills in. A `format`, such as `email`, is checked too.
pub fn form(json: &str) -> Result<Schema, SchemaError> {
    compile(json, jsonschema::options().should_validate_formats(true))
}

fn compile(json: &str, options: jsonschema::ValidationOptions) -> Result<Schema, SchemaError> {
    let schema: Value = serde_json::from_str(json)?;
    expand(&schema, &schema, &mut Vec::new(), &mut 0, 0).ok_or(SchemaError::TooLarge)?;
    let validator = options.build(&schema);
    validator.map(Schema).map_err(|error| SchemaError::Invalid(Box::new(error)))
}

/// Counts a schema's parts as if each `$ref` to a pointer were written out, recursion aside.
fn expand<'a>(
    root: &'a Value,
    part: &'a Value,
    followed: &mut Vec<&'a str>,
    count: &mut usize,
    depth: usize,
) -> Option<()> {
    *count += 1;
    (*count <= MAX_EXPANDED_NODES && depth <= MAX_EXPANDED_DEPTH).then_some(())?;
    let pointer = part["$ref"].as_str().and_then(|target| target.strip_prefix('#'));
    if let Some(pointer) = pointer.filter(|pointer| !followed.contains(pointer)) {
        followed.push(pointer);
        expand(root, root.pointer(pointer).unwrap_or(&Value::Null), followed, count, depth + 1)?;
        followed.pop();
    }
    let fields = part
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| !["$defs", "definitions"].contains(&name.as_str()));
    let mut children = fields.map(|(_, child)| child).chain(part.as_array().into_iter().flatten());
    children.try_for_each(|child| expand(root, child, followed, count, depth + 1))
}

/// Checks a value against the result of [`schema`]. Nothing fits a schema that did not compile.
pub(crate) fn fits(schema: &Result<Schema, SchemaError>, value: &Value) -> Result<(), Mismatch> {
    let Schema(validator) =
        schema.as_ref().map_err(|problem| Mismatch(vec![format!("the schema {problem}")]))?;
    let describe = |fault: jsonschema::ValidationError| match fault.instance_path().as_str() {
        "" => fault.masked().to_string(),
        path => format!("{path}: {}", fault.masked()),
    };
    let faults: Vec<String> =
        validator.iter_errors(value).take(MAX_REPORTED_FAULTS).map(describe).collect();
    if faults.is_empty() { Ok(()) } else { Err(Mismatch(faults)) }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;

    #[test]
    fn a_schema_may_be_recursive_but_not_double_at_every_reference() {
        let tree =
            json!({ "properties": { "children": { "items": { "$ref": "#" } } }, "type": "object" });
        assert!(
            fits(&schema(&tree.to_string()), &json!({ "children": [{ "children": [1] }] }))
                .is_err_and(|fault| fault.to_string().starts_with("/children/0/children/0"))
        );
        let next = |level: u32| json!({ "$ref": format!("#/$defs/{}", level + 1) });
        let levels: Map<_, _> = (0..40)
            .map(|level| (level.to_string(), json!({ "allOf": [next(level), next(level)] })))
            .collect();
        let doubling = json!({ "$ref": "#/$defs/0", "$defs": levels });
        assert!(
            schema(&doubling.to_string())
                .is_err_and(|problem| problem.to_string().contains("200000 parts"))
        );
    }

    #[test]
    fn a_word_boundary_that_became_a_backspace_is_refused() {
        assert!(regex("\u{8}push").unwrap_err().to_string().contains("single quotes"));
        assert!(regex(r"\bpush").is_ok());
    }
}
