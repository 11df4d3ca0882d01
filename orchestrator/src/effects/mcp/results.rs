//! Converts a tool's result or a resource to text and images for the model. A part that cannot be
//! shown costs only itself.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_machine::ToolOutput;
use serde_json::Value;

use crate::effects::Images;
use crate::ids::SessionKey;

#[derive(Default)]
pub struct Parts<'a> {
    texts: Vec<String>,
    /// In base64.
    images: Vec<&'a str>,
    is_error: bool,
}

pub fn of_tool(result: &Value) -> Parts<'_> {
    let mut parts = Parts { is_error: result["isError"] == true, ..Parts::default() };
    let mut own_texts = Vec::new();
    for block in result["content"].as_array().into_iter().flatten() {
        match (block["type"].as_str(), block["text"].as_str()) {
            (Some("text"), Some(text)) => {
                own_texts.push(text);
                parts.texts.push(text.into());
            }
            (Some("image"), _) => parts.images.push(block["data"].as_str().unwrap_or_default()),
            (Some("resource"), _) => parts.add_resource(&block["resource"], true),
            (Some("resource_link"), _) => {
                parts.texts.push(format!("[A link to a resource: {}]", summary(block)))
            }
            _ => {
                parts.texts.push("[Content that is neither text nor an image is not shown.]".into())
            }
        }
    }
    match &result["structuredContent"] {
        Value::Null => {}
        structured if is_repeated(structured, &own_texts) => {}
        structured if parts.texts.is_empty() => parts.texts.push(structured.to_string()),
        structured => parts.texts.push(format!("[Structured content:]\n{structured}")),
    }
    parts
}

pub fn of_resource(result: &Value) -> Parts<'_> {
    let contents = result["contents"].as_array().map_or(&[][..], Vec::as_slice);
    let mut parts = Parts::default();
    for resource in contents {
        parts.add_resource(resource, contents.len() > 1);
    }
    parts
}

/// What a list or a link says of a resource, as one line of JSON.
pub fn summary(resource: &Value) -> String {
    let fields = ["uri", "uriTemplate", "name", "title", "description", "mimeType", "size"];
    let present = fields.into_iter().filter_map(|name| Some((name, resource.get(name)?.clone())));
    Value::from_iter(present).to_string()
}

/// Whether the texts hold all of `structured`. The official SDK for Python wraps anything but an
/// object in `result`, and gives each item of a list its own text.
fn is_repeated(structured: &Value, texts: &[&str]) -> bool {
    let says = |text: &str, value: &Value| {
        value.as_str() == Some(text)
            || serde_json::from_str(text).is_ok_and(|parsed: Value| parsed == *value)
    };
    let is_said = |value: &Value| {
        texts.iter().any(|text| says(text, value))
            || value.as_array().is_some_and(|items| {
                !items.is_empty()
                    && items.len() == texts.len()
                    && items.iter().zip(texts).all(|(item, text)| says(text, item))
            })
    };
    let is_wrapper = structured.as_object().is_some_and(|fields| fields.keys().eq(["result"]));
    is_said(structured) || (is_wrapper && is_said(&structured["result"]))
}

impl<'a> Parts<'a> {
    fn add_resource(&mut self, resource: &'a Value, has_heading: bool) {
        let (uri, kind) = (&resource["uri"], resource["mimeType"].as_str().unwrap_or_default());
        let blob = resource["blob"].as_str();
        let decoded = || {
            let text = String::from_utf8(BASE64_STANDARD.decode(blob?).ok()?).ok()?;
            (!text.contains('\0')).then_some(text)
        };
        let text = resource["text"].as_str().map(String::from).or_else(decoded);
        if has_heading {
            self.texts.push(format!("[The resource {uri}:]"));
        }
        match (text, blob) {
            (Some(text), _) => self.texts.push(text),
            (None, Some(blob)) if kind.starts_with("image/") => self.images.push(blob),
            (None, _) => self.texts.push("[A binary resource is not shown.]".into()),
        }
    }

    pub async fn into_output(mut self, store: &Images, session: &SessionKey) -> ToolOutput {
        let mut images = Vec::new();
        for encoded in self.images {
            let data = BASE64_STANDARD.decode(encoded).unwrap_or_default();
            match store.save(session, data.into(), images.len()).await {
                Ok(image) => images.push(image),
                Err(problem) => self.texts.push(format!("[An image is not shown: {problem}.]")),
            }
        }
        ToolOutput { images, is_error: self.is_error, ..ToolOutput::ok(self.texts.join("\n")) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn shown(texts: &[&str], structured: Value) -> String {
        let content =
            Vec::from_iter(texts.iter().map(|text| json!({ "type": "text", "text": text })));
        of_tool(&json!({ "content": content, "structuredContent": structured })).texts.join("\n")
    }

    #[test]
    fn structured_content_is_shown_unless_the_text_repeats_all_of_it() {
        for (texts, structured) in [
            (&["{\n  \"b\": 2,\n  \"a\": 1\n}"][..], json!({ "a": 1, "b": 2 })),
            (&["Found it.", "[1]"], json!([1])),
            (&["3"], json!({ "result": 3 })),
            (&["3"], json!({ "result": "3" })),
            (&["a", r#"{"b":1}"#], json!({ "result": ["a", { "b": 1 }] })),
        ] {
            assert_eq!(shown(texts, structured), texts.join("\n"));
        }
        for (text, structured) in [
            ("Found 1 ticket.", json!({ "id": 1 })),
            (r#"{"a":1}"#, json!({ "a": 1, "b": 2 })),
            ("3", json!({ "result": 3, "unit": "kg" })),
            ("a", json!({ "result": ["a", "b"] })),
        ] {
            let expected = format!("{text}\n[Structured content:]\n{structured}");
            assert_eq!(shown(&[text], structured), expected);
        }
        assert_eq!(shown(&[], json!({ "result": [] })), r#"{"result":[]}"#);
    }

    #[test]
    fn resources_are_shown_with_their_addresses_and_a_bad_block_costs_only_itself() {
        let embedded = |resource| json!({ "type": "resource", "resource": resource });
        let result = json!({ "content": [
            7,
            { "type": "resource_link", "uri": "a://1", "name": "One", "description": "First." },
            embedded(json!({ "uri": "a://2", "text": "two" })),
            embedded(json!({ "uri": "a://3", "blob": BASE64_STANDARD.encode("three") })),
            embedded(json!({ "uri": "a://4", "blob": BASE64_STANDARD.encode([0, 1]) })),
        ]});
        assert_eq!(
            of_tool(&result).texts,
            [
                "[Content that is neither text nor an image is not shown.]",
                r#"[A link to a resource: {"uri":"a://1","name":"One","description":"First."}]"#,
                r#"[The resource "a://2":]"#,
                "two",
                r#"[The resource "a://3":]"#,
                "three",
                r#"[The resource "a://4":]"#,
                "[A binary resource is not shown.]",
            ]
        );
    }
}
