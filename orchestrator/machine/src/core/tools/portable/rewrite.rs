//! Rewrites a schema of any draft, valid or not, as valid JSON Schema 2020-12 with no references.
//! Only known keywords with well-formed values are copied.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::core::patterns;
use crate::core::tools::arguments::Object;

const MAX_DEPTH: usize = 24;
/// A few references can make a schema of any size. Parts past this much are left open.
const MAX_BYTES: usize = 256 << 10;
/// What a keyword or a schema costs beside its text.
const OVERHEAD_BYTES: usize = 16;
const TYPES: [&str; 7] = ["array", "boolean", "integer", "null", "number", "object", "string"];

pub struct Rewriter<'a> {
    root: &'a Value,
    /// The schemas that enclose the present one, references included.
    enclosing: Vec<&'a Value>,
    bytes: usize,
    is_lossy: bool,
}

impl<'a> Rewriter<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, enclosing: Vec::new(), bytes: 0, is_lossy: false }
    }

    /// Whether something that the model should know could not be kept.
    pub fn has_lost_meaning(&self) -> bool {
        self.is_lossy
    }

    pub fn schema(&mut self, written: &'a Value) -> Object {
        self.bytes += OVERHEAD_BYTES;
        let is_recursive = self.enclosing.iter().any(|outer| std::ptr::eq(*outer, written));
        let fits = self.enclosing.len() < MAX_DEPTH && self.bytes <= MAX_BYTES && !is_recursive;
        let (Value::Object(keywords), true) = (written, fits) else {
            self.is_lossy |= *written != true;
            return Object::new();
        };
        self.enclosing.push(written);
        let mut schema = self.referenced(written);
        for (keyword, value) in keywords {
            self.bytes += OVERHEAD_BYTES;
            match self.keyword(keyword, value, written) {
                Copied::As(keyword, value) => drop(schema.insert(keyword.into(), value)),
                Copied::Needless => {}
                Copied::Lost => self.is_lossy = true,
            }
        }
        self.enclosing.pop();
        self.complete(&mut schema, written);
        schema
    }

    /// What the schema's `$ref` stands for. Nothing is ever fetched.
    fn referenced(&mut self, written: &'a Value) -> Object {
        let Some(reference) = written.get("$ref") else { return Object::new() };
        let pointer = reference.as_str().and_then(|reference| reference.strip_prefix('#'));
        let target = pointer.and_then(|pointer| self.root.pointer(pointer));
        self.schema(target.unwrap_or(&Value::Null))
    }

    fn keyword(&mut self, keyword: &'a str, value: &'a Value, written: &Value) -> Copied<'a> {
        let is_exclusive = |flag: &str| written[flag] == true && value.is_number();
        let copy = match (keyword, value) {
            ("$schema" | "$id" | "id" | "$ref" | "$defs" | "definitions" | "$comment", _)
            | ("exclusiveMinimum" | "exclusiveMaximum" | "required", Value::Bool(_))
            | ("nullable", Value::Bool(_)) => return Copied::Needless,
            // Draft 4 has a flag beside the bound.
            ("minimum", _) if is_exclusive("exclusiveMinimum") => {
                return Copied::As("exclusiveMinimum", value.clone());
            }
            ("maximum", _) if is_exclusive("exclusiveMaximum") => {
                return Copied::As("exclusiveMaximum", value.clone());
            }
            // Before 2020-12, a list under `items` is a tuple.
            ("items" | "prefixItems", Value::Array(listed)) if !listed.is_empty() => {
                return Copied::As("prefixItems", self.each(listed));
            }
            ("additionalItems", Value::Object(_)) if written["items"].is_array() => {
                return Copied::As("items", self.schema(value).into());
            }
            ("items" | "additionalItems", Value::Bool(false)) => {
                let tuple = written["prefixItems"].as_array().or(written["items"].as_array());
                return match tuple {
                    Some(tuple) => Copied::As("maxItems", tuple.len().into()),
                    None => Copied::Lost,
                };
            }
            ("allOf" | "anyOf" | "oneOf", Value::Array(listed)) if !listed.is_empty() => {
                self.each(listed)
            }
            ("properties", Value::Object(named)) => {
                let property = |(name, schema): (&String, &'a Value)| {
                    self.bytes += name.len();
                    (name.clone(), Value::from(self.schema(schema)))
                };
                Value::Object(named.iter().map(property).collect())
            }
            ("additionalProperties", Value::Bool(_)) => value.clone(),
            ("additionalProperties" | "items" | "propertyNames", _) => self.schema(value).into(),
            ("type", _) => match self.types(value) {
                Some(types) => types,
                None => return Copied::Lost,
            },
            _ if is_well_formed(keyword, value) => {
                self.bytes += value.to_string().len();
                value.clone()
            }
            _ if keyword.starts_with("x-") => return Copied::Needless,
            _ => return Copied::Lost,
        };
        Copied::As(keyword, copy)
    }

    fn each(&mut self, listed: &'a [Value]) -> Value {
        listed.iter().map(|schema| Value::from(self.schema(schema))).collect()
    }

    fn types(&mut self, written: &Value) -> Option<Value> {
        let listed = written.as_array().map_or(std::slice::from_ref(written), Vec::as_slice);
        self.bytes += listed.len() * OVERHEAD_BYTES;
        let mut types = Vec::new();
        for name in listed {
            let name = name.as_str()?;
            let known = TYPES.into_iter().find(|known| known.eq_ignore_ascii_case(name))?;
            if !types.contains(&known) {
                types.push(known);
            }
        }
        match types[..] {
            [] => None,
            [only] => Some(only.into()),
            _ => Some(types.into()),
        }
    }

    /// Adds what providers want although the standard does not.
    fn complete(&mut self, schema: &mut Object, written: &Value) {
        if !schema.contains_key("type") {
            let has = |keyword| schema.contains_key(keyword);
            let choices = schema.get("enum").and_then(Value::as_array);
            if has("properties") {
                schema.insert("type".into(), "object".into());
            } else if has("items") || has("prefixItems") {
                schema.insert("type".into(), "array".into());
            } else if choices.is_some_and(|choices| choices.iter().all(Value::is_string)) {
                schema.insert("type".into(), "string".into());
            }
        }
        // OpenAPI's way to allow null.
        if written["nullable"] == true
            && let Some(kind) = schema.get_mut("type").filter(|it| it.is_string() && *it != "null")
        {
            *kind = json!([kind.take(), "null"]);
        }
        // OpenAI wants `items` on every array.
        let is_array = |kind: &Value| kind == "array";
        let kind = schema.get("type").unwrap_or(&Value::Null);
        if is_array(kind) || kind.as_array().is_some_and(|kinds| kinds.iter().any(is_array)) {
            schema.entry("items").or_insert_with(|| json!({}));
        }
        self.complete_required(schema, written);
    }

    /// Lists each required property once, and only those that are defined, as Gemini wants.
    fn complete_required(&mut self, schema: &mut Object, written: &Value) {
        // Draft 3 has a flag on the property.
        let properties = written["properties"].as_object().into_iter().flatten();
        let flagged = properties.filter(|(_, it)| it["required"] == true).map(|(name, _)| &**name);
        let listed = schema.get("required").and_then(Value::as_array).into_iter().flatten();
        let mut seen = HashSet::new();
        let names = listed.filter_map(Value::as_str).chain(flagged).filter(|it| seen.insert(*it));
        let is_defined =
            |name: &&str| schema.get("properties").is_some_and(|it| it.get(name).is_some());
        let (defined, undefined): (Vec<_>, Vec<_>) = names.partition(is_defined);
        self.is_lossy |= !undefined.is_empty();
        if !defined.is_empty() || !undefined.is_empty() {
            let defined = Value::from(defined);
            schema.insert("required".into(), defined);
        }
    }
}

enum Copied<'a> {
    As(&'a str, Value),
    /// It tells the model nothing, or is taken into account elsewhere.
    Needless,
    Lost,
}

/// For the keywords that hold no schema.
fn is_well_formed(keyword: &str, value: &Value) -> bool {
    match keyword {
        "const" | "default" => true,
        "description" | "title" | "format" | "contentEncoding" | "contentMediaType" => {
            value.is_string()
        }
        // Providers compile patterns with different engines. These are the features that all have.
        "pattern" => value.as_str().is_some_and(|pattern| {
            !pattern.contains(r"\p") && !pattern.contains(r"\P") && patterns::regex(pattern).is_ok()
        }),
        "deprecated" | "readOnly" | "uniqueItems" | "writeOnly" => value.is_boolean(),
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => value.is_number(),
        "multipleOf" => value.as_f64().is_some_and(|factor| factor > 0.0),
        "minItems" | "maxItems" | "minLength" | "maxLength" | "minProperties" | "maxProperties" => {
            value.is_u64()
        }
        "enum" => value.as_array().is_some_and(|choices| !choices.is_empty()),
        "examples" => value.is_array(),
        "required" => value.as_array().is_some_and(|names| names.iter().all(Value::is_string)),
        _ => false,
    }
}
