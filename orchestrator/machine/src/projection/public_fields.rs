//! Keeps new fields private by default: this test fails until one is either cleared by the
//! projection or listed in `public_fields.txt`.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::v1::Event;
use prost_reflect::{
    DescriptorPool, DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, ReflectMessage, Value,
};

use super::for_clients;

/// Clients write these messages themselves.
const DEFINITIONS: [&str; 3] =
    ["berth/v1/agent.proto", "berth/v1/environment.proto", "berth/v1/policy.proto"];

/// Field names, by the name of their message.
type Fields = BTreeMap<String, BTreeSet<String>>;

fn is_checked(message: &MessageDescriptor) -> bool {
    message.package_name() == "berth.v1" && !DEFINITIONS.contains(&message.parent_file().name())
}

/// One message for each value that any one field can take.
fn samples(message: &MessageDescriptor) -> Vec<DynamicMessage> {
    let mut samples = vec![DynamicMessage::new(message.clone())];
    if !is_checked(message) {
        return samples;
    }
    for field in message.fields() {
        for value in values(&field) {
            let mut sample = DynamicMessage::new(message.clone());
            sample.set_field(&field, value);
            samples.push(sample);
        }
    }
    samples
}

/// Values other than the field's default.
fn values(field: &FieldDescriptor) -> Vec<Value> {
    let values = match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            let key = Value::default_value(&entry.map_entry_key_field().kind());
            let key = key.into_map_key().unwrap();
            let values = values(&entry.map_entry_value_field()).into_iter();
            return values.map(|value| Value::Map([(key.clone(), value)].into())).collect();
        }
        Kind::Message(message) => samples(&message).into_iter().map(Value::Message).collect(),
        Kind::String => vec![Value::String("text".into())],
        Kind::Bytes => vec![Value::Bytes("bytes".into())],
        Kind::Bool => vec![Value::Bool(true)],
        Kind::Enum(_) => vec![Value::EnumNumber(1)],
        Kind::Float => vec![Value::F32(1.0)],
        Kind::Double => vec![Value::F64(1.0)],
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => vec![Value::I32(1)],
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => vec![Value::I64(1)],
        Kind::Uint32 | Kind::Fixed32 => vec![Value::U32(1)],
        Kind::Uint64 | Kind::Fixed64 => vec![Value::U64(1)],
    };
    if field.is_list() {
        values.into_iter().map(|value| Value::List(vec![value])).collect()
    } else {
        values
    }
}

fn collect_set_fields(value: &Value, found: &mut Fields) {
    match value {
        Value::Message(message) => {
            for (field, value) in message.fields() {
                // The projection lists the kinds of event itself.
                let oneof = field.containing_oneof();
                if oneof.is_none_or(|it| it.full_name() != "berth.v1.Event.kind") {
                    let names = found.entry(message.descriptor().name().into()).or_default();
                    names.insert(field.name().into());
                }
                collect_set_fields(value, found);
            }
        }
        Value::List(values) => values.iter().for_each(|it| collect_set_fields(it, found)),
        Value::Map(values) => values.values().for_each(|it| collect_set_fields(it, found)),
        _ => {}
    }
}

#[test]
fn clients_see_exactly_the_listed_fields() {
    let pool = DescriptorPool::decode(berth_api::FILE_DESCRIPTOR_SET).unwrap();
    let event = pool.get_message_by_name("berth.v1.Event").unwrap();
    let mut visible = Fields::new();
    for sample in samples(&event) {
        let mut shown = DynamicMessage::new(event.clone());
        shown.transcode_from(&for_clients(sample.transcode_to::<Event>().unwrap())).unwrap();
        collect_set_fields(&Value::Message(shown), &mut visible);
    }
    let lines = visible.iter().map(|(message, fields)| {
        format!("{message}: {}", Vec::from_iter(fields.iter().map(String::as_str)).join(" "))
    });
    let visible = BTreeSet::from_iter(lines);
    let listed = BTreeSet::from_iter(include_str!("public_fields.txt").lines().map(String::from));
    assert!(
        visible == listed,
        "Clear a private field in projection/mod.rs, or list a public one in public_fields.txt.\n\
         Clients see: {:#?}\nThe list has: {:#?}",
        Vec::from_iter(visible.difference(&listed)),
        Vec::from_iter(listed.difference(&visible)),
    );
}
