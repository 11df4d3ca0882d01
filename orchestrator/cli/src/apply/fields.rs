//! Fills a message from YAML, going by its descriptor.

use std::collections::{BTreeMap, HashMap, HashSet};

use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value};

use super::{
    scalars,
    yaml::{Entry, Mistake, Node, Yaml},
};

/// The line of each field that was read, by its path, such as `toolset.overrides[0].name`.
#[derive(Default)]
pub struct Lines(BTreeMap<String, usize>);

impl Lines {
    /// The line of a field, or else of the nearest one around it.
    pub fn of(&self, path: &str) -> Option<usize> {
        let outer = path.rmatch_indices(['.', '[']).map(|(end, _)| &path[..end]);
        std::iter::once(path).chain(outer).find_map(|path| self.0.get(path).copied())
    }

    pub fn message(
        &mut self,
        descriptor: &MessageDescriptor,
        node: &Node,
        path: &str,
    ) -> Result<DynamicMessage, Mistake> {
        let (mut message, mut seen) = (DynamicMessage::new(descriptor.clone()), HashSet::new());
        let expected = format!("a mapping with some of: {}", field_names(descriptor).join(", "));
        for Entry { key, line, value } in entries(node, path, &expected)? {
            let within = |name| if path.is_empty() { name } else { format!("{path}.{name}") };
            let field = descriptor.get_field_by_name(key);
            let field = field.or_else(|| descriptor.get_field_by_name(&format!("{key}_json")));
            let Some(field) = field.or_else(|| descriptor.get_field_by_json_name(key)) else {
                let hint = hint(descriptor, key);
                return Err(mistake(
                    *line,
                    &within(key.clone()),
                    &format!("unknown field; {hint}"),
                ));
            };
            let path = within(field.name().to_owned());
            if !seen.insert(field.number()) {
                return Err(mistake(*line, &path, "is set twice; keep one"));
            }
            let rival = field.containing_oneof().and_then(|choice| {
                choice.fields().find(|it| *it != field && seen.contains(&it.number()))
            });
            if let Some(rival) = rival {
                let fault = format!("cannot be set beside `{}`; keep one", rival.name());
                return Err(mistake(*line, &path, &fault));
            }
            self.0.insert(path.clone(), *line);
            // A bare `toolset:` is an empty toolset, but a bare `max_steps:` is no number.
            if !value.is_null() || nested(&field).is_some() {
                message.set_field(&field, self.field(&field, value, &path)?);
            }
        }
        Ok(message)
    }

    fn field(
        &mut self,
        field: &FieldDescriptor,
        node: &Node,
        path: &str,
    ) -> Result<Value, Mistake> {
        if let Kind::Message(pair) = field.kind()
            && field.is_map()
        {
            let mut map = HashMap::new();
            for Entry { key, line, value } in entries(node, path, "a mapping, as in NAME: value")? {
                let path = format!("{path}.{key}");
                self.0.insert(path.clone(), *line);
                let value = Node { line: *line, ..value.clone() };
                let value = self.single(&pair.map_entry_value_field(), &value, &path)?;
                map.insert(MapKey::String(key.clone()), value);
            }
            return Ok(Value::Map(map));
        }
        if !field.is_list() {
            return self.single(field, node, path);
        }
        let items = match &*node.value {
            Yaml::List(items) => &items[..],
            _ if node.is_null() => &[],
            _ => return Err(mistake(node.line, path, "expected a list, as in [one, two]")),
        };
        let items = items.iter().enumerate().map(|(index, item)| {
            let path = format!("{path}[{index}]");
            self.0.insert(path.clone(), item.line);
            self.single(field, item, &path)
        });
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn single(
        &mut self,
        field: &FieldDescriptor,
        node: &Node,
        path: &str,
    ) -> Result<Value, Mistake> {
        if let Some(descriptor) = nested(field) {
            return self.message(&descriptor, node, path).map(Value::Message);
        }
        let value = match &*node.value {
            _ if node.is_null() => Err("has no value; write \"\" for empty text".into()),
            Yaml::Scalar { text, .. } => scalars::parse(field, text),
            _ if field.name().ends_with("_json") => Ok(Value::String(json(node).to_string())),
            _ => Err("expected one value; quote text that starts with [ or { or has `: `".into()),
        };
        value.map_err(|fault| mistake(node.line, path, &fault))
    }
}

/// The message that a field holds, unless it is one that is written as a scalar.
fn nested(field: &FieldDescriptor) -> Option<MessageDescriptor> {
    field.kind().as_message().filter(|it| it.package_name() != "google.protobuf").cloned()
}

fn entries<'a>(node: &'a Node, path: &str, expected: &str) -> Result<&'a [Entry], Mistake> {
    match &*node.value {
        Yaml::Map(entries) => Ok(entries),
        _ if node.is_null() => Ok(&[]),
        _ => Err(mistake(node.line, path, &format!("expected {expected}"))),
    }
}

fn mistake(line: usize, path: &str, fault: &str) -> Mistake {
    Mistake { line, message: format!("{path}: {fault}") }
}

fn field_names(descriptor: &MessageDescriptor) -> Vec<String> {
    descriptor.fields().map(|field| field.name().to_owned()).collect()
}

/// Where a misspelt or misplaced key belongs.
fn hint(descriptor: &MessageDescriptor, key: &str) -> String {
    let parent = descriptor.fields().find(|field| {
        !field.is_map() && nested(field).is_some_and(|it| it.get_field_by_name(key).is_some())
    });
    match parent {
        Some(parent) => format!("it belongs under `{}`", parent.name()),
        None => scalars::suggest(key, &field_names(descriptor)),
    }
}

/// Here no field says what a scalar is, so it is what it would be in JSON, or else text.
fn json(node: &Node) -> serde_json::Value {
    match &*node.value {
        _ if node.is_null() => serde_json::Value::Null,
        Yaml::Scalar { text, quoted: true } => text.as_str().into(),
        Yaml::Scalar { text, .. } => {
            text.to_lowercase().parse().unwrap_or_else(|_| text.as_str().into())
        }
        Yaml::List(items) => items.iter().map(json).collect(),
        Yaml::Map(entries) => entries.iter().map(|it| (it.key.clone(), json(&it.value))).collect(),
    }
}
