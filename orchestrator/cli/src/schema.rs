//! Reflection over the API's messages. YAML input and JSON output both use it, so a new field needs
//! no code in this crate.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use serde_json::Value;

static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(berth_api::FILE_DESCRIPTOR_SET).expect("the build checked the protos")
});

/// Describes a message of `berth.v1`, such as `Agent`, or else one that it uses of the sandbox API.
pub fn descriptor(name: &str) -> Result<MessageDescriptor> {
    POOL.get_message_by_name(&format!("berth.v1.{name}"))
        .or_else(|| POOL.get_message_by_name(&format!("berth.sandbox.v1.{name}")))
        .with_context(|| format!("the API has no message {name}"))
}

/// Whether JSON includes the fields that are empty, zero or false.
#[derive(Clone, Copy, PartialEq)]
pub enum Unset {
    Shown,
    Hidden,
}

/// Protobuf's JSON form, but with the protos' own field names and with every number a number.
pub fn json<M: Message>(message: &M, unset: Unset) -> Result<Value> {
    let name = std::any::type_name::<M>().rsplit("::").next().unwrap_or_default();
    let mut dynamic = DynamicMessage::new(descriptor(name)?);
    dynamic.transcode_from(message)?;
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .stringify_64_bit_integers(false)
        .skip_default_fields(unset == Unset::Hidden);
    Ok(dynamic.serialize_with_options(serde_json::value::Serializer, &options)?)
}

/// `STOP_REASON_MAX_STEPS` of the enum `StopReason` is `max_steps`.
pub fn short_name(enum_name: &str, value_name: &str) -> String {
    let words = enum_name.matches(char::is_uppercase).count();
    value_name.splitn(words + 1, '_').last().unwrap_or_default().to_lowercase()
}
