//! Works on a template's fields by reflection, so that a new field of a session needs no code here.

use std::sync::LazyLock;

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, Value};

static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(berth_api::FILE_DESCRIPTOR_SET).expect("the build checked the protos")
});

const SAME_PROTO: &str = "the type and its descriptor come from one proto";

pub fn exists<M: Message>(name: &str) -> bool {
    descriptor::<M>().get_field_by_name(name).is_some()
}

/// Makes these fields of `to` what they are in `from`, set or not.
pub fn copy<M: Message + Default>(from: &M, to: &mut M, names: &[impl AsRef<str>]) {
    let (mut from, mut merged) = (reflect(from), reflect(to));
    for name in names.iter().map(AsRef::as_ref) {
        match from.take_field_by_name(name) {
            Some(value) => merged.set_field_by_name(name, value),
            None => merged.clear_field_by_name(name),
        }
    }
    *to = merged.transcode_to().expect(SAME_PROTO);
}

/// Edits every text in the message, at any depth, including the content of text files.
pub fn edit_texts<M: Message + Default>(message: &mut M, edit: &impl Fn(&mut String)) {
    let mut dynamic = reflect(message);
    dynamic.fields_mut().for_each(|(_, value)| edit_value(value, edit));
    *message = dynamic.transcode_to().expect(SAME_PROTO);
}

fn edit_value(value: &mut Value, edit: &impl Fn(&mut String)) {
    match value {
        Value::String(text) => edit(text),
        Value::Bytes(bytes) => {
            if let Ok(mut text) = String::from_utf8(bytes.to_vec()) {
                edit(&mut text);
                *bytes = text.into();
            }
        }
        Value::Message(inner) => inner.fields_mut().for_each(|(_, it)| edit_value(it, edit)),
        Value::List(items) => items.iter_mut().for_each(|it| edit_value(it, edit)),
        Value::Map(entries) => entries.values_mut().for_each(|it| edit_value(it, edit)),
        _ => {}
    }
}

pub fn reflect<M: Message>(message: &M) -> DynamicMessage {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic.transcode_from(message).expect(SAME_PROTO);
    dynamic
}

fn descriptor<M: Message>() -> MessageDescriptor {
    let name = std::any::type_name::<M>().rsplit("::").next().unwrap_or_default();
    POOL.get_message_by_name(&format!("berth.v1.{name}")).expect(SAME_PROTO)
}
