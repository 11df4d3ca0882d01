//! Calls any RPC listed by server reflection, using only its descriptors. A request starts with
//! just its ids, and each field that the server reports missing is then added.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use berth_shared::client::Channel;
use berth_shared::status;
use berth_tests::{Port, WAIT_TIMEOUT, run};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use prost::Message;
use prost::bytes::{Buf, BufMut, Bytes};
use prost_reflect::prost_types::FileDescriptorProto;
use prost_reflect::{
    DescriptorPool, DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, MethodDescriptor,
    ReflectMessage, Value,
};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Request, Status};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::http::connect::Connect;

/// How many refused fields may be fixed for one call.
const MAX_REPAIRS: usize = 12;

#[derive(Clone)]
pub struct Caller {
    pub channel: Channel,
    /// If set, calls are made over Connect instead.
    pub connect: Option<Connect>,
    /// The value for every field that names a resource.
    pub id: &'static str,
    /// The ids that the server generated, by field name. They are used instead of `id`.
    pub minted: BTreeMap<String, String>,
    /// The value for every other text field.
    pub text: &'static str,
    /// How long to wait on a silent stream. A stream that has sent `text` is closed at once.
    pub quiet: Duration,
}

impl Caller {
    /// Makes the call, and returns all its responses as text.
    pub async fn call(&self, method: &MethodDescriptor) -> Result<String, Status> {
        Ok(String::from_utf8_lossy(&self.answer(method).await?).into())
    }

    /// Makes a call that may create a resource, and records the resource's id.
    pub async fn make(&mut self, method: &MethodDescriptor) {
        let answer = self.answer(method).await.unwrap_or_default();
        let answer = DynamicMessage::decode(method.output(), &*answer).unwrap();
        for resource in answer.fields().filter_map(|(_, value)| value.as_message()) {
            if let Some((field, Value::String(id))) = resource.fields().next()
                && is_id(&field)
                && id != self.id
            {
                self.minted.insert(field.name().into(), id.clone());
            }
        }
    }

    async fn answer(&self, method: &MethodDescriptor) -> Result<Vec<u8>, Status> {
        let mut request = self.request(method.input());
        for _ in 0..MAX_REPAIRS {
            let answer = self.send(method, &request).await;
            match answer.as_ref().err().and_then(status::field) {
                Some(path) => self.repair(&mut request, &path),
                None => return answer,
            }
        }
        self.send(method, &request).await
    }

    /// Builds a request with the ids and description set, both in the message and in the resource
    /// that it contains.
    fn request(&self, descriptor: MessageDescriptor) -> DynamicMessage {
        let mut message = DynamicMessage::new(descriptor.clone());
        for field in descriptor.fields().filter(|field| !field.is_list() && !field.is_map()) {
            let is_wanted = match field.kind() {
                Kind::String => is_id(&field) || field.name() == "description",
                Kind::Message(inner) => inner
                    .fields()
                    .next()
                    .is_some_and(|id| id.name() == format!("{}_id", field.name())),
                _ => false,
            };
            if is_wanted {
                message.set_field(&field, self.sample(&field));
            }
        }
        message
    }

    /// Sets the field at a path such as `agent.tools[0].name`, or clears it if it was set.
    fn repair(&self, message: &mut DynamicMessage, path: &str) {
        let (first, rest) = path.split_once('.').unwrap_or((path, ""));
        let name = first.split('[').next().unwrap();
        let field = message.descriptor().get_field_by_name(name);
        let Some(field) = field.filter(|field| !field.is_map()) else { return };
        if !message.has_field(&field) {
            let value = self.sample(&field);
            message
                .set_field(&field, if field.is_list() { Value::List(vec![value]) } else { value });
        } else if rest.is_empty() {
            message.clear_field(&field);
        } else {
            let value = match message.get_field_mut(&field) {
                Value::List(items) => &mut items[0],
                value => value,
            };
            value.as_message_mut().into_iter().for_each(|inner| self.repair(inner, rest));
        }
    }

    /// A sample value for a field. Add a line here for any field that needs a particular format.
    fn sample(&self, field: &FieldDescriptor) -> Value {
        match field.kind() {
            Kind::Message(inner) if inner.name() == "ModelSettings" => {
                let mut settings = DynamicMessage::new(inner);
                settings.set_field_by_name("name", Value::String("anthropic/scripted".into()));
                Value::Message(settings)
            }
            Kind::Bytes if field.name() == "archive" => Value::Bytes(self.skill().into()),
            Kind::String if field.full_name().ends_with("MemoryFileRequest.path") => {
                Value::String(format!("/{}", self.id))
            }
            Kind::String if is_id(field) => {
                Value::String(self.minted.get(field.name()).map_or(self.id, |id| id).into())
            }
            Kind::String if field.full_name() == "berth.v1.NewGrant.server_url" => {
                // Validating the credential connects to it.
                static SERVER: LazyLock<Port> = LazyLock::new(Port::reserve);
                Value::String(format!("http://{}/{}", SERVER.address(), self.id))
            }
            Kind::String if field.name() == "server_url" => {
                Value::String(format!("https://mcp.test/{}", self.id))
            }
            Kind::String if field.name() == "url" => {
                static RECEIVER: LazyLock<Port> = LazyLock::new(Port::reserve);
                Value::String(format!("http://{}/", RECEIVER.address()))
            }
            Kind::String if field.name() == "event_types" => {
                Value::String("session.thread_created".into())
            }
            Kind::String => Value::String(self.text.into()),
            Kind::Bytes => Value::Bytes(self.text.into()),
            Kind::Message(inner) => Value::Message(self.request(inner)),
            Kind::Enum(_) => Value::EnumNumber(1),
            Kind::Bool => Value::Bool(true),
            Kind::Int32 => Value::I32(1),
            Kind::Int64 => Value::I64(1),
            Kind::Double => Value::F64(1.0),
            kind => panic!("there is no sample of {kind:?} for {}", field.full_name()),
        }
    }

    fn skill(&self) -> Vec<u8> {
        let (folder, Self { id, text, .. }) = (tempfile::tempdir().unwrap(), self);
        let skill = format!("---\nname: {id}\ndescription: {text}\n---\n{text}\n");
        std::fs::write(folder.path().join("SKILL.md"), skill).unwrap();
        let zip = ["-m", "zipfile", "-c", "skill.zip", "SKILL.md"];
        run(Command::new("python3").args(zip).current_dir(&folder));
        std::fs::read(folder.path().join("skill.zip")).unwrap()
    }

    /// On the wire, every kind of RPC is a pair of streams.
    async fn open(
        &self,
        method: &MethodDescriptor,
        request: &DynamicMessage,
    ) -> Result<BoxStream<'static, Result<Bytes, Status>>, Status> {
        if let Some(connect) = &self.connect {
            return connect.call(method, request).await;
        }
        let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
        let request = Request::new(stream::iter([request.encode_to_vec()]));
        let mut client = tonic::client::Grpc::new(self.channel.clone());
        client.ready().await.unwrap();
        Ok(client.streaming(request, path.parse().unwrap(), Raw).await?.into_inner().boxed())
    }

    async fn send(
        &self,
        method: &MethodDescriptor,
        request: &DynamicMessage,
    ) -> Result<Vec<u8>, Status> {
        let mut answers = self.open(method, request).await?;
        let wait = if method.is_server_streaming() { self.quiet } else { WAIT_TIMEOUT };
        let mut bytes = Vec::new();
        while !String::from_utf8_lossy(&bytes).contains(self.text)
            && let Ok(Some(answer)) = tokio::time::timeout(wait, answers.next()).await
        {
            bytes.extend(answer?);
        }
        Ok(bytes)
    }
}

fn is_id(field: &FieldDescriptor) -> bool {
    field.name().ends_with("_id") || ["name", "path", "identity"].contains(&field.name())
}

async fn reflect(channel: &Channel, request: MessageRequest) -> MessageResponse {
    let request = ServerReflectionRequest { message_request: Some(request), ..Default::default() };
    let mut client = ServerReflectionClient::new(channel.clone());
    let mut answers = client.server_reflection_info(stream::iter([request])).await.unwrap();
    answers.get_mut().message().await.unwrap().unwrap().message_response.unwrap()
}

/// Health and reflection need no key, and are left out.
pub async fn methods(channel: &Channel) -> Vec<MethodDescriptor> {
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
