//! Walks every RPC that reflection shows, with requests built from its descriptors, so that an
//! RPC added later is covered with no change here.

use std::time::Duration;

use berth_api::v1::{Agent, Environment};
use berth_shared::client::Channel;
use berth_tests::{PATIENCE, reason};
use futures::future::join_all;
use futures::{StreamExt, stream};
use prost::Message;
use prost::bytes::{Buf, BufMut, Bytes};
use prost_reflect::prost_types::FileDescriptorProto;
use prost_reflect::{
    DescriptorPool, DynamicMessage, Kind, MessageDescriptor, MethodDescriptor, Value,
};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Request, Status};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use super::Stack;
use super::access::{create_key, revoke};

/// The id of each of the first tenant's resources.
const ID: &str = "shared-id";
/// In the content of each of them, and in no request.
const SECRET: &str = "only-the-owner-knows";
/// How long a stream that has not ended is listened to.
const QUIET: Duration = Duration::from_millis(500);

async fn reflect(channel: &Channel, request: MessageRequest) -> MessageResponse {
    let request = ServerReflectionRequest { message_request: Some(request), ..Default::default() };
    let mut client = ServerReflectionClient::new(channel.clone());
    let mut answers = client.server_reflection_info(stream::iter([request])).await.unwrap();
    answers.get_mut().message().await.unwrap().unwrap().message_response.unwrap()
}

/// Health and reflection are open to all, and are left out.
async fn methods(channel: &Channel) -> Vec<MethodDescriptor> {
    let listed = reflect(channel, MessageRequest::ListServices(String::new())).await;
    let MessageResponse::ListServicesResponse(listed) = listed else { panic!("{listed:?}") };
    let mut services = Vec::from_iter(listed.service.into_iter().map(|service| service.name));
    services.retain(|name| !name.starts_with("grpc."));

    let mut wanted =
        Vec::from_iter(services.iter().cloned().map(MessageRequest::FileContainingSymbol));
    let mut files: Vec<FileDescriptorProto> = Vec::new();
    while let Some(request) = wanted.pop() {
        let found = reflect(channel, request).await;
        let MessageResponse::FileDescriptorResponse(found) = found else { panic!("{found:?}") };
        for bytes in found.file_descriptor_proto {
            let file = FileDescriptorProto::decode(&*bytes).unwrap();
            if !files.contains(&file) {
                wanted.extend(file.dependency.iter().cloned().map(MessageRequest::FileByFilename));
                files.push(file);
            }
        }
    }
    let mut pool = DescriptorPool::new();
    pool.add_file_descriptor_protos(files).unwrap();
    let methods = |name: &String| Vec::from_iter(pool.get_service_by_name(name).unwrap().methods());
    services.iter().flat_map(methods).collect()
}

/// Names [`ID`] wherever the message or a resource in it takes an id, and fills in the text that
/// a request needs to get past its checks.
fn request(descriptor: MessageDescriptor, id: &str) -> DynamicMessage {
    let mut message = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields().filter(|field| !field.is_list() && !field.is_map()) {
        let value = match field.kind() {
            Kind::String if field.name().ends_with("_id") => Value::String(id.into()),
            Kind::String if ["task", "text", "command", "path"].contains(&field.name()) => {
                Value::String("file".into())
            }
            Kind::Message(inner)
                if inner.get_field_by_name(&format!("{}_id", field.name())).is_some() =>
            {
                Value::Message(request(inner, id))
            }
            _ => continue,
        };
        message.set_field(&field, value);
    }
    message
}

/// Passes messages through as bytes.
struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

/// All that the call answers, as text. On the wire, every kind of RPC is a pair of streams.
async fn call(channel: &Channel, method: &MethodDescriptor, id: &str) -> Result<String, Status> {
    let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
    let request = Request::new(stream::iter([request(method.input(), id).encode_to_vec()]));
    let mut client = tonic::client::Grpc::new(channel.clone());
    client.ready().await.unwrap();
    let mut answers = client.streaming(request, path.parse().unwrap(), Raw).await?.into_inner();
    let (mut text, wait) =
        (String::new(), if method.is_server_streaming() { QUIET } else { PATIENCE });
    while let Ok(Some(answer)) = tokio::time::timeout(wait, answers.next()).await {
        text += &String::from_utf8_lossy(&answer?);
    }
    Ok(text)
}

fn is_read(method: &MethodDescriptor) -> bool {
    ["Get", "List", "Stream", "Download"].iter().any(|verb| method.name().starts_with(verb))
}

#[tokio::test]
async fn no_rpc_serves_a_caller_without_a_good_key_or_lets_a_read_key_write() {
    let stack = Stack::start().await;
    let [revoked, reader] = ["admin", "read"].map(|role| create_key(&stack.berth, "default", role));
    revoke(&stack.berth, &revoked);
    let with = |key: &str| stack.chat(ID).with_key(key).channel();
    let methods = methods(&stack.berth.channel()).await;
    assert!(methods.len() >= 29, "{methods:?}");
    for channel in [stack.berth.channel(), with(&revoked), with("made-up")] {
        for method in &methods {
            let refusal = reason(call(&channel, method, ID).await);
            assert_eq!(refusal, "API_KEY_REQUIRED", "{}", method.full_name());
        }
    }
    for method in methods.iter().filter(|method| !is_read(method)) {
        let refusal = reason(call(&with(&reader), method, ID).await);
        assert_eq!(refusal, "ROLE_TOO_LOW", "{}", method.full_name());
    }
}

#[tokio::test]
async fn no_rpc_shows_or_changes_anything_of_another_tenant() {
    let stack = Stack::start().await;
    let (id, secret) = (|| String::from(ID), || String::from(SECRET));
    stack.save_agent(Agent { agent_id: id(), description: secret(), ..Default::default() }).await;
    let environment =
        Environment { environment_id: id(), description: secret(), ..Default::default() };
    stack.save_environment(environment).await;
    let task = berth_api::v1::RunTaskRequest {
        task: format!("$ echo {SECRET} | tee file"),
        request_id: id(),
        title: secret(),
        ..Default::default()
    };
    assert!(stack.chat(ID).run_with(task).await.unwrap().success);
    let [owner, other] = ["default", "other"]
        .map(|tenant| stack.chat(ID).with_key(&create_key(&stack.berth, tenant, "admin")));
    let (owner_channel, stranger) = (owner.channel(), other.channel());
    let methods = methods(&stranger).await;

    // The owner's answers show that the requests reach what they are aimed at. Downloading is
    // logged, so it goes first.
    let reads = Vec::from_iter(methods.iter().filter(|method| is_read(method)));
    let seen = join_all(reads.iter().map(|method| call(&owner_channel, method, ID))).await;
    let revealing = seen.iter().flatten().filter(|text| text.contains(SECRET)).count();
    assert!(revealing >= 11, "{seen:?}");
    let view = async || {
        let quiet = reads.iter().filter(|method| !method.is_server_streaming());
        let answers = join_all(quiet.map(|method| call(&owner_channel, method, ID))).await;
        Vec::from_iter(answers.into_iter().map(|answer| answer.map_err(|status| status.code())))
    };
    let before = view().await;

    // Each RPC gets a tenant of its own, so that none finds what another has created.
    let strangers = methods.iter().enumerate().map(|(index, method)| {
        let key = create_key(&stack.berth, &format!("stranger-{index}"), "admin");
        (method, stack.chat(ID).with_key(&key).channel())
    });
    let strangers = Vec::from_iter(strangers);
    join_all(strangers.iter().map(async |(method, channel)| {
        let (name, answer) = (method.full_name(), call(channel, method, ID).await);
        assert!(!format!("{answer:?}").contains(SECRET), "{name}: {answer:?}");
        let names_something = request(method.input(), ID).encoded_len() > 0;
        if names_something && !method.name().starts_with("Create") {
            let unused = call(channel, method, "unused-id").await.map_err(|status| status.code());
            let answer = answer.map_err(|status| status.code());
            assert_eq!(answer, unused, "{name} tells an id in use from one that is not");
            assert!(
                matches!(answer, Err(Code::NotFound | Code::InvalidArgument)),
                "{name}: {answer:?}"
            );
        }
    }))
    .await;
    assert_eq!(reason(other.try_get().await), "SESSION_NOT_FOUND");

    assert_eq!(view().await, before);
    assert_eq!(owner.download("file").await.unwrap(), format!("{SECRET}\n").as_bytes());
}
