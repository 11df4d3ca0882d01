//! Masks JSON so that it remains valid. Strings are masked after decoding, since an escape could
//! hide a secret from a search of the raw text.

use serde_json::Value;

use super::Mask;

/// The schema keywords whose values a call must match exactly.
const CONSTRAINTS: [&str; 6] = ["$ref", "const", "enum", "pattern", "required", "type"];

impl Mask {
    /// `None` if the arguments hold no secret.
    pub(super) fn arguments(&self, json: &str) -> Option<String> {
        let mut raw = json.to_owned();
        self.text(&mut raw);
        let masked = rewrite(json, |text| self.text(text));
        // The raw text may hold a secret that parsing drops, for example under a duplicate key.
        let reparsed = || serde_json::from_str::<Value>(json).ok().map(|value| value.to_string());
        masked.or_else(|| (raw != json).then(|| reparsed().unwrap_or(raw)))
    }

    /// Masks the prose in a tool's schema, and leaves the names and values that calls must use.
    pub(super) fn schema(&self, json: &mut String) {
        let Ok(original) = serde_json::from_str::<Value>(json) else { return self.text(json) };
        let mut schema = original.clone();
        self.prose(&mut schema);
        if schema != original {
            *json = schema.to_string();
        }
    }

    fn prose(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.prose(item)),
            Value::Object(fields) => {
                for (name, field) in fields {
                    if field.is_object() || !CONSTRAINTS.contains(&name.as_str()) {
                        self.prose(field);
                    }
                }
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }
}

/// Applies `change` to every string, key and number. `None` if nothing changed or `json` is
/// invalid.
pub(super) fn rewrite(json: &str, mut change: impl FnMut(&mut String)) -> Option<String> {
    let original: Value = serde_json::from_str(json).ok()?;
    let changed = visit(original.clone(), &mut change);
    (changed != original).then(|| changed.to_string())
}

fn visit(value: Value, change: &mut impl FnMut(&mut String)) -> Value {
    match value {
        Value::String(mut text) => {
            change(&mut text);
            Value::String(text)
        }
        Value::Number(number) => {
            let mut text = number.to_string();
            change(&mut text);
            if text == number.to_string() { Value::Number(number) } else { Value::String(text) }
        }
        Value::Array(items) => items.into_iter().map(|item| visit(item, change)).collect(),
        Value::Object(fields) => {
            let fields = fields.into_iter().map(|(mut name, field)| {
                change(&mut name);
                (name, visit(field, change))
            });
            Value::Object(fields.collect())
        }
        Value::Null | Value::Bool(_) => value,
    }
}

#[cfg(test)]
mod tests {
    use super::super::mask::tests::{mask, outline};

    #[test]
    fn masked_arguments_are_json_with_no_secret() {
        let mask = mask(&["postgres", "12345678", "two\nlines"]);
        for (written, shown) in [
            (r#"{"a": "post\u0067res"}"#, r##"{"a":"#"}"##),
            (r#"{"postgres": [12345678, 1.5]}"#, r##"{"#":["#",1.5]}"##),
            (r#"{"a": "two\nlines"}"#, r##"{"a":"#\n#"}"##),
            (r#"{"a": "postgres", "a": 1}"#, r#"{"a":1}"#),
            (r#"{"cut off": "postgres"#, r##"{"cut off": "#"##),
        ] {
            assert_eq!(outline(&mask.arguments(written).unwrap()), shown);
        }
        assert_eq!(mask.arguments(r#"{"a":  "mysql", "b": 0.1234}"#), None);
    }

    #[test]
    fn a_schema_keeps_the_values_that_calls_must_match() {
        let schema = |words: &str| {
            format!(r#"{{"properties":{{"postgres":{{"enum":["postgres"],"title":"{words}"}}}}}}"#)
        };
        let mut masked = schema("postgres");
        mask(&["postgres"]).schema(&mut masked);
        assert_eq!(outline(&masked), schema("#"));
    }
}
