//! Calls either service in JSON. `tests/blackbox/released.rs` shares this file, so that it asks
//! exactly as the recording did.

use std::sync::LazyLock;

use berth_shared::client::{Channel, Credentials};
use berth_tests::{Service, WAIT_TIMEOUT, eventually};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use serde_json::{Value, json};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Request, Status};

/// Every recording's secrets are encrypted with it, so it never changes.
pub const VAULT_KEY: &str = "YSBrZXkgZm9yIHRlc3RzIGFuZCBub3RoaW5nIGVsc2U=";

pub static PROTOS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(berth_api::FILE_DESCRIPTOR_SET).expect("the protos are valid")
});

/// Each method panics if its call fails.
pub struct Api {
    channel: Channel,
    package: &'static str,
}

impl Api {
    pub fn orchestrator(berth: &Service, key: &str) -> Self {
        let credentials = Credentials { token: Some(key.into()), ..Default::default() };
        Self { channel: berth.channel_as(&credentials), package: "berth.v1" }
    }

    pub fn sandbox(node: &Service) -> Self {
        Self { channel: node.channel(), package: "berth.sandbox.v1" }
    }

    /// The answer with every field, or the first message of a stream.
    pub async fn call(&self, method: &str, request: Value) -> Value {
        match tokio::time::timeout(WAIT_TIMEOUT, self.try_call(method, &request)).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(error)) => panic!("{method} {request}: {error}"),
            Err(_) => panic!("{method} {request} gave no answer"),
        }
    }

    /// Runs a turn that must succeed, and returns its output.
    pub async fn ask(&self, session: &str, task: &str) -> String {
        let answer = self.call("RunTask", json!({"session_id": session, "task": task})).await;
        assert_eq!(answer["success"], true, "{task}: {answer:#}");
        text(&answer["output"]).into()
    }

    /// Waits for the session's `number`th event of a kind, counting from 1.
    pub async fn event(&self, session: &str, kind: &str, number: usize) -> Value {
        eventually(&format!("{kind} number {number} of {session}"), async || {
            let request = json!({"session_id": session, "page_size": 1000});
            let log = self.call("ListEvents", request).await;
            items(&log["events"])
                .iter()
                .filter_map(|event| event.get(kind))
                .nth(number - 1)
                .cloned()
        })
        .await
    }

    /// Waits for the session to need a client, and returns the id of the call.
    pub async fn pending_call(&self, session: &str) -> Value {
        eventually(&format!("{session} to wait"), async || {
            let answer = self.call("GetSession", json!({"session_id": session})).await;
            let action = answer["session"]["pending_actions"][0].as_object()?.values().next()?;
            Some(action["call_id"].clone())
        })
        .await
    }

    /// Answers the client tool that the session waits for.
    pub async fn submit(&self, session: &str, text: &str) {
        let call = self.pending_call(session).await;
        let request = json!({"session_id": session, "call_id": call, "text": text});
        self.call("SubmitToolResult", request).await;
    }

    pub async fn approve(&self, session: &str) {
        let call = self.pending_call(session).await;
        let request = json!({"session_id": session, "call_id": call, "approve": true});
        self.call("ResolveApproval", request).await;
    }

    async fn try_call(&self, name: &str, request: &Value) -> anyhow::Result<Value> {
        let method = PROTOS
            .services()
            .filter(|service| service.package_name() == self.package)
            .find_map(|service| service.methods().find(|method| method.name() == name))
            .ok_or_else(|| anyhow::anyhow!("{} has no such method", self.package))?;
        let path = format!("/{}/{name}", method.parent_service().full_name()).parse()?;
        let request = Request::new(DynamicMessage::deserialize(method.input(), request)?);
        let mut client = tonic::client::Grpc::new(self.channel.clone());
        client.ready().await?;
        let mut answers = client.server_streaming(request, path, Dynamic(method.output())).await?;
        let answer = answers.get_mut().message().await?;
        let answer = answer.ok_or_else(|| anyhow::anyhow!("the answer is empty"))?;
        let options = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);
        Ok(answer.serialize_with_options(serde_json::value::Serializer, &options)?)
    }
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no string"))
}

#[track_caller]
pub fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

/// Sends any message, and receives those of one type.
#[derive(Clone)]
struct Dynamic(MessageDescriptor);

impl Codec for Dynamic {
    type Encode = DynamicMessage;
    type Decode = DynamicMessage;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, item: DynamicMessage, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        item.encode(buffer).map_err(|error| Status::from_error(error.into()))
    }
}

impl Decoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<DynamicMessage>, Status> {
        let message = DynamicMessage::decode(self.0.clone(), buffer);
        message.map(Some).map_err(|error| Status::from_error(error.into()))
    }
}
