//! Reads a Connect request: its encoding, its timeout and its messages.

use std::collections::HashMap;
use std::time::Duration;

use async_stream::try_stream;
use axum::body::{Body, Bytes};
use axum::http::header::{ALLOW, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use berth_shared::MAX_MESSAGE_BYTES;
use berth_shared::status::{invalid, with_reason};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use prost_reflect::MethodDescriptor;
use prost_types::method_options::IdempotencyLevel;
use tonic::{Code, Status};

use super::codec::Codec;
use super::envelope::{self, Fault};
use super::error::{self, Failure};
use super::is_streaming;

const TIMEOUT: &str = "connect-timeout-ms";
const VERSION: &str = "connect-protocol-version";

pub struct Call {
    pub codec: Codec,
    pub timeout: Option<Duration>,
    /// Decompressed, but still in the client's codec. The body is not read until this is polled,
    /// which is after the caller has been authenticated.
    pub messages: BoxStream<'static, Result<Bytes, Status>>,
}

/// Fails with the response that refuses the request.
pub fn parse(method: &MethodDescriptor, head: &Parts, body: Body) -> Result<Call, Box<Response>> {
    let (streaming, content_type) = (is_streaming(method), head.headers.get(CONTENT_TYPE));
    let query: HashMap<_, _> =
        url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).collect();
    let parameter = |name| query.get(name).map(|value| &**value);
    let codec = match head.method {
        Method::POST => Codec::of(content_type, streaming),
        Method::GET if allows_get(method) => match parameter("encoding") {
            Some("json") => Some(Codec::Json),
            Some("proto") => Some(Codec::Proto),
            _ => None,
        },
        _ => return Err(wrong_method(method).into()),
    };
    let codec = codec.ok_or_else(|| wrong_codec(&head.method, streaming))?;

    let call = || {
        if header(&head.headers, VERSION).is_some_and(|version| version != "1") {
            return Err(invalid(VERSION, "must be 1"));
        }
        let messages = if head.method == Method::GET {
            let is_base64 = parameter("base64") == Some("1");
            let message = from_query(parameter("message").unwrap_or_default(), is_base64)?;
            single(message.into(), is_gzip(parameter("compression"))?).boxed()
        } else if streaming {
            let gzip = is_gzip(header(&head.headers, "connect-content-encoding"))?;
            enveloped(body, gzip, method.is_client_streaming()).boxed()
        } else {
            single(body, is_gzip(header(&head.headers, "content-encoding"))?).boxed()
        };
        Ok(Call { codec, timeout: timeout(&head.headers)?, messages })
    };
    call().map_err(|status| error::refuse(content_type.filter(|_| streaming), status).into())
}

fn allows_get(method: &MethodDescriptor) -> bool {
    let options = method.method_descriptor_proto().options.as_ref();
    let is_read =
        options.is_some_and(|it| it.idempotency_level() == IdempotencyLevel::NoSideEffects);
    is_read && !is_streaming(method)
}

fn wrong_method(method: &MethodDescriptor) -> Response {
    let allowed = if allows_get(method) { "GET, POST" } else { "POST" };
    let status = invalid("method", format!("{} takes only {allowed}", method.name()));
    ([(ALLOW, allowed)], Failure::with_http_status(StatusCode::METHOD_NOT_ALLOWED, status))
        .into_response()
}

fn wrong_codec(http_method: &Method, streaming: bool) -> Response {
    let [json, proto] = [Codec::Json, Codec::Proto].map(|codec| codec.content_type(streaming));
    let status = match *http_method {
        Method::GET => invalid("encoding", "must be json or proto"),
        _ => invalid(CONTENT_TYPE, format!("must be {json} or {proto} for this call")),
    };
    let failure = Failure::with_http_status(StatusCode::UNSUPPORTED_MEDIA_TYPE, status);
    ([("accept-post", format!("{json}, {proto}"))], failure).into_response()
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("not ASCII"))
}

fn timeout(headers: &HeaderMap) -> Result<Option<Duration>, Status> {
    let Some(text) = header(headers, TIMEOUT) else { return Ok(None) };
    match text.parse() {
        Ok(millis) if text.len() <= 10 => Ok(Some(Duration::from_millis(millis))),
        _ => Err(invalid(TIMEOUT, "must be a whole number of at most 10 digits")),
    }
}

fn is_gzip(encoding: Option<&str>) -> Result<bool, Status> {
    match encoding {
        None | Some("" | "identity") => Ok(false),
        Some("gzip") => Ok(true),
        Some(other) => {
            let message =
                format!("the compression {other:?} is not supported; use gzip or identity");
            Err(with_reason(Code::Unimplemented, "UNSUPPORTED", message))
        }
    }
}

fn from_query(message: &str, is_base64: bool) -> Result<Vec<u8>, Status> {
    if !is_base64 {
        return Ok(message.into());
    }
    let decoded = BASE64_URL_SAFE_NO_PAD.decode(message.trim_end_matches('='));
    decoded.map_err(|fault| invalid("message", format!("is not URL-safe base64: {fault}")))
}

/// A body's bytes. One that breaks off fails, so that it is never taken for a complete one.
pub fn pieces(body: Body) -> impl Stream<Item = Result<Bytes, Status>> + Send + Unpin {
    body.into_data_stream().map_err(|fault| invalid("body", fault))
}

fn single(body: Body, gzip: bool) -> impl Stream<Item = Result<Bytes, Status>> {
    stream::once(async move {
        let (mut pieces, mut message) = (pieces(body), Vec::new());
        while let Some(piece) = pieces.try_next().await? {
            if message.len() + piece.len() > MAX_MESSAGE_BYTES {
                return Err(Fault::TooLarge.into());
            }
            message.extend_from_slice(&piece);
        }
        Ok(if gzip { envelope::gunzip(&message, MAX_MESSAGE_BYTES)? } else { message.into() })
    })
}

fn enveloped(
    body: Body,
    gzip: bool,
    takes_many: bool,
) -> impl Stream<Item = Result<Bytes, Status>> {
    // gRPC's list of codes gives this one to the wrong number of messages.
    let not_one =
        || with_reason(Code::Unimplemented, "UNSUPPORTED", "this call takes exactly one message");
    try_stream! {
        let (mut pieces, mut reader) = (pieces(body), envelope::Reader::new(MAX_MESSAGE_BYTES, gzip));
        let mut is_empty = true;
        while let Some(piece) = pieces.try_next().await? {
            reader.push(&piece);
            while let Some(message) = reader.pop()? {
                if !is_empty && !takes_many {
                    Err(not_one())?;
                }
                is_empty = false;
                yield message;
            }
        }
        reader.finish()?;
        if is_empty && !takes_many {
            Err(not_one())?;
        }
    }
}
