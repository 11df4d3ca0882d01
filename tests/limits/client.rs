//! Calls any method with JSON, so that a row can name its field by its path.

use std::sync::LazyLock;

use berth_shared::client::{Channel, Credentials};
use berth_shared::status;
use berth_tests::{Service, WAIT_TIMEOUT};
use prost::Message;
use prost_reflect::{
    DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor, SerializeOptions,
};
use serde_json::Value;
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Request, Status};

static API: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(berth_api::FILE_DESCRIPTOR_SET).unwrap());

pub struct Client {
    channel: Channel,
    package: &'static str,
}

impl Client {
    pub fn orchestrator(service: &Service) -> Self {
        Self { channel: service.channel(), package: "berth.v1" }
    }

    pub fn with_key(service: &Service, key: &str) -> Self {
        let credentials = Credentials { token: Some(key.into()), ..Default::default() };
        Self { channel: service.channel_as(&credentials), package: "berth.v1" }
    }

    pub fn sandbox(service: &Service) -> Self {
        Self { channel: service.channel(), package: "berth.sandbox.v1" }
    }

    pub async fn must(&self, method: &str, request: Value) -> Value {
        self.call(method, request).await.unwrap_or_else(|refusal| panic!("{method}: {refusal}"))
    }

    /// A refusal reads `Code REASON: message`.
    pub async fn call(&self, method: &str, request: Value) -> Result<Value, String> {
        self.send(method, request).await.map_err(|refusal| {
            let reason = status::reason(&refusal).map(|reason| format!(" {reason}"));
            format!("{:?}{}: {}", refusal.code(), reason.unwrap_or_default(), refusal.message())
        })
    }

    /// The response, or the last of a stream.
    async fn send(&self, name: &str, request: Value) -> Result<Value, Status> {
        let method = self.method(name);
        let request = Request::new(DynamicMessage::deserialize(method.input(), request).unwrap());
        let path = format!("/{}/{name}", method.parent_service().full_name()).parse().unwrap();
        let mut grpc = Grpc::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        let exchange = async {
            assert!(grpc.ready().await.is_ok());
            let responses = grpc.server_streaming(request, path, Json(method.output())).await?;
            let (mut responses, mut last) = (responses.into_inner(), Value::Null);
            while let Some(response) = responses.message().await? {
                last = response;
            }
            Ok::<_, Status>(last)
        };
        tokio::time::timeout(WAIT_TIMEOUT, exchange).await.expect("the call ends")
    }

    fn method(&self, name: &str) -> MethodDescriptor {
        let mut services = API.services().filter(|service| service.package_name() == self.package);
        let found = services.find_map(|it| it.methods().find(|method| method.name() == name));
        found.unwrap_or_else(|| panic!("{} has no method {name}", self.package))
    }
}

/// Reads responses of this type as JSON.
struct Json(MessageDescriptor);

impl Codec for Json {
    type Encode = DynamicMessage;
    type Decode = Value;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self(self.0.clone())
    }

    fn decoder(&mut self) -> Self {
        Self(self.0.clone())
    }
}

impl Encoder for Json {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(
        &mut self,
        request: DynamicMessage,
        buffer: &mut EncodeBuf<'_>,
    ) -> Result<(), Status> {
        request.encode(buffer).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for Json {
    type Item = Value;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Value>, Status> {
        let message = DynamicMessage::decode(self.0.clone(), buffer).unwrap();
        let options =
            SerializeOptions::new().use_proto_field_name(true).stringify_64_bit_integers(false);
        Ok(Some(message.serialize_with_options(serde_json::value::Serializer, &options).unwrap()))
    }
}
