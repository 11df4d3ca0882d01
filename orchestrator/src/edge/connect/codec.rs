//! Converts messages between a call's encoding and protobuf.

use axum::body::Bytes;
use axum::http::HeaderValue;
use berth_shared::status::invalid;
use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor};
use tonic::Status;

#[derive(Clone, Copy)]
pub enum Codec {
    Json,
    Proto,
}

impl Codec {
    pub fn content_type(self, streaming: bool) -> &'static str {
        match (self, streaming) {
            (Self::Json, false) => "application/json",
            (Self::Proto, false) => "application/proto",
            (Self::Json, true) => "application/connect+json",
            (Self::Proto, true) => "application/connect+proto",
        }
    }

    pub fn of(content_type: Option<&HeaderValue>, streaming: bool) -> Option<Self> {
        let media_type = content_type?.to_str().ok()?.split(';').next()?.trim();
        let is_named =
            |codec: &Self| media_type.eq_ignore_ascii_case(codec.content_type(streaming));
        [Self::Json, Self::Proto].into_iter().find(is_named)
    }

    /// A client's message as protobuf.
    pub fn read(self, descriptor: &MessageDescriptor, message: Bytes) -> Result<Bytes, Status> {
        let protobuf = match self {
            Self::Json if !message.is_empty() => from_json(descriptor, &message)?,
            _ => message,
        };
        // tonic would report a malformed or too deeply nested message as the server's fault.
        DynamicMessage::decode(descriptor.clone(), protobuf.clone())
            .map_err(|fault| invalid("body", fault))?;
        Ok(protobuf)
    }

    /// A protobuf message as the client gets it.
    pub fn write(self, descriptor: &MessageDescriptor, protobuf: Bytes) -> Result<Bytes, Status> {
        let Self::Json = self else { return Ok(protobuf) };
        let failed = |fault: &dyn std::error::Error| {
            Status::internal(format!("cannot write {} as JSON: {fault}", descriptor.name()))
        };
        let message =
            DynamicMessage::decode(descriptor.clone(), protobuf).map_err(|it| failed(&it))?;
        Ok(serde_json::to_vec(&message).map_err(|it| failed(&it))?.into())
    }
}

/// Refuses unknown fields, so that a misspelt one is not dropped in silence.
fn from_json(descriptor: &MessageDescriptor, json: &[u8]) -> Result<Bytes, Status> {
    let mut json = serde_json::Deserializer::from_slice(json);
    let mut track = serde_path_to_error::Track::new();
    let tracked = serde_path_to_error::Deserializer::new(&mut json, &mut track);
    let parsed = DynamicMessage::deserialize(descriptor.clone(), tracked);
    let message = parsed.map_err(|fault| {
        let path = track.path();
        if path.iter().next().is_some() { invalid(path, fault) } else { invalid("body", fault) }
    })?;
    json.end().map_err(|fault| invalid("body", fault))?;
    Ok(message.encode_to_vec().into())
}
