//! Builds a protobuf message from a YAML tree, using the message's descriptor. It records each
//! field's line, so that an error from the server can also be reported with a line.

use std::collections::{BTreeMap, HashMap, HashSet};

use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value};

use super::{
    error::{FieldProblem, FileError, Hint},
    scalars,
    yaml::{Entry, Node, Yaml},
};

/// The line of each field that was read, by its path, such as `toolset.overrides[0].name`.
#[derive(Default)]
pub struct Lines(BTreeMap<String, usize>);

impl Lines {
    /// The line of a field, or else of the nearest field that encloses it.
    pub fn of(&self, path: &str) -> Option<usize> {
        let outer = path.rmatch_indices(['.', '[']).map(|(end, _)| &path[..end]);
        std::iter::once(path).chain(outer).find_map(|path| self.0.get(path).copied())
    }

    pub fn message(
        &mut self,
        descriptor: &MessageDescriptor,
        node: &Node,
        path: &str,
    ) -> Result<DynamicMessage, FileError> {
        let mut message = DynamicMessage::new(descriptor.clone());
        let mut seen = HashSet::new();
        let entries = entries(node).ok_or_else(|| {
            FieldProblem::NotAMessage { fields: field_names(descriptor) }.at(node.line, path)
        })?;
        for Entry { key, line, value } in entries {
            let within = |name| if path.is_empty() { name } else { format!("{path}.{name}") };
            let field = descriptor.get_field_by_name(key);
            let field = field.or_else(|| descriptor.get_field_by_name(&format!("{key}_json")));
            let Some(field) = field.or_else(|| descriptor.get_field_by_json_name(key)) else {
                let problem = FieldProblem::UnknownField(hint(descriptor, key));
                return Err(problem.at(*line, &within(key.clone())));
            };
            let path = within(field.name().to_owned());
            if !seen.insert(field.number()) {
                return Err(FieldProblem::Duplicate.at(*line, &path));
            }
            let conflicting = field.containing_oneof().and_then(|choice| {
                choice.fields().find(|it| *it != field && seen.contains(&it.number()))
            });
            if let Some(conflicting) = conflicting {
                return Err(FieldProblem::Conflict(conflicting.name().into()).at(*line, &path));
            }
            self.0.insert(path.clone(), *line);
            // A bare `toolset:` is an empty toolset, but a bare `max_steps:` leaves the field
            // unset.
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
    ) -> Result<Value, FileError> {
        if let Kind::Message(pair) = field.kind()
            && field.is_map()
        {
            let mut map = HashMap::new();
            let entries = entries(node).ok_or_else(|| FieldProblem::NotAMap.at(node.line, path))?;
            for Entry { key, line, value } in entries {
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
            _ => return Err(FieldProblem::NotAList.at(node.line, path)),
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
    ) -> Result<Value, FileError> {
        if let Some(descriptor) = nested(field) {
            return self.message(&descriptor, node, path).map(Value::Message);
        }
        let value = match &*node.value {
            _ if node.is_null() => Err(FieldProblem::NoValue),
            Yaml::Scalar { text, .. } => scalars::parse(field, text),
            _ if field.name().ends_with("_json") => Ok(Value::String(json(node).to_string())),
            _ => Err(FieldProblem::NotAScalar),
        };
        value.map_err(|problem| problem.at(node.line, path))
    }
}

/// The message that a field holds, unless it is one that is written as a scalar.
fn nested(field: &FieldDescriptor) -> Option<MessageDescriptor> {
    field.kind().as_message().filter(|it| it.package_name() != "google.protobuf").cloned()
}

/// The entries of a mapping. A null counts as an empty mapping.
fn entries(node: &Node) -> Option<&[Entry]> {
    match &*node.value {
        Yaml::Map(entries) => Some(entries),
        _ if node.is_null() => Some(&[]),
        _ => None,
    }
}

fn field_names(descriptor: &MessageDescriptor) -> Vec<String> {
    descriptor.fields().map(|field| field.name().to_owned()).collect()
}

/// Where a misspelt or misplaced key belongs.
fn hint(descriptor: &MessageDescriptor, key: &str) -> Hint {
    let parent = descriptor.fields().find(|field| {
        !field.is_map() && nested(field).is_some_and(|it| it.get_field_by_name(key).is_some())
    });
    match parent {
        Some(parent) => Hint::BelongsUnder(parent.name().into()),
        None => Hint::for_name(key, field_names(descriptor)),
    }
}

/// Converts the value of a `_json` field. No descriptor gives the types here, so an unquoted scalar
/// is read as JSON if it parses, and as text otherwise.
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
