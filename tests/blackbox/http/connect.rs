//! A small Connect client, which calls any RPC in JSON given its descriptor.

use async_stream::try_stream;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use futures::StreamExt;
use futures::stream::BoxStream;
use prost::Message;
use prost::bytes::Bytes;
use prost_reflect::{DynamicMessage, MethodDescriptor};
use reqwest::Response;
use serde_json::Value;
use tonic::{Code, Status};

#[derive(Clone)]
pub struct Connect {
    pub client: reqwest::Client,
    pub url: String,
    pub key: Option<String>,
}

impl Connect {
    /// Sends one message, and returns the responses as protobuf.
    pub async fn call(
        &self,
        method: &MethodDescriptor,
        request: &DynamicMessage,
    ) -> Result<BoxStream<'static, Result<Bytes, Status>>, Status> {
        let url = format!("{}/{}/{}", self.url, method.parent_service().full_name(), method.name());
        let call = self.key.iter().fold(self.client.post(url), |call, key| call.bearer_auth(key));
        let output = method.output();
        let protobuf = move |json: Value| {
            Bytes::from(DynamicMessage::deserialize(output.clone(), json).unwrap().encode_to_vec())
        };
        if !method.is_client_streaming() && !method.is_server_streaming() {
            return match super::answer(call.json(request)).await {
                (200, reply) => Ok(futures::stream::iter([Ok(protobuf(reply))]).boxed()),
                (_, error) => Err(status(&error)),
            };
        }
        let call = call.header("content-type", "application/connect+json");
        let call = call.body(envelope(0, &serde_json::to_vec(request).unwrap()));
        let response = call.send().await.unwrap();
        // A stream that is refused has only its last message.
        let is_refused = response.content_length().is_some();
        let mut replies = messages(response).map(move |reply| reply.map(&protobuf));
        if is_refused {
            Err(replies.next().await.unwrap().unwrap_err())
        } else {
            Ok(replies.boxed())
        }
    }
}

pub fn envelope(flags: u8, payload: &[u8]) -> Vec<u8> {
    [&[flags][..], &(payload.len() as u32).to_be_bytes(), payload].concat()
}

/// The messages of a JSON stream, and then its error if it has one.
pub fn messages(mut response: Response) -> BoxStream<'static, Result<Value, Status>> {
    assert_eq!(response.status(), 200);
    assert_eq!(response.headers()["content-type"], "application/connect+json");
    let mut buffer = Vec::new();
    Box::pin(try_stream! {
        loop {
            let end = buffer.first_chunk().map(|&[_, length @ ..]: &[u8; 5]| 5 + u32::from_be_bytes(length) as usize);
            let Some(end) = end.filter(|end| *end <= buffer.len()) else {
                buffer.extend(response.chunk().await.unwrap().expect("the stream's last message"));
                continue;
            };
            let envelope = Vec::from_iter(buffer.drain(..end));
            let message: Value = serde_json::from_slice(&envelope[5..]).unwrap();
            match (envelope[0], message.get("error")) {
                (0, _) => yield message,
                (2, None) => break,
                (2, Some(error)) => Err(status(error))?,
                (flags, _) => panic!("the flags are {flags}"),
            }
        }
    })
}

/// A Connect error as a gRPC status, with its details.
pub fn status(error: &Value) -> Status {
    let name = error["code"].as_str().unwrap().replace('_', "").replace("canceled", "cancelled");
    let code = (1..=16).map(Code::from).find(|code| format!("{code:?}").to_lowercase() == name);
    let details = error["details"].as_array().unwrap().iter().map(|detail| prost_types::Any {
        type_url: format!("type.googleapis.com/{}", detail["type"].as_str().unwrap()),
        value: BASE64_STANDARD_NO_PAD.decode(detail["value"].as_str().unwrap()).unwrap(),
    });
    let details = tonic_types::pb::Status { details: details.collect(), ..Default::default() };
    let message = error["message"].as_str().unwrap();
    Status::with_details(code.unwrap(), message, details.encode_to_vec().into())
}
