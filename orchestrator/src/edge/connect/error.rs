//! Errors in Connect's format, with the same details as over gRPC.

use std::sync::LazyLock;

use axum::body::Bytes;
use axum::http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use berth_shared::{server, status};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage};
use prost_types::Any;
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::codec::Codec;
use super::envelope::{self, Fault};

/// The types of the standard error details.
static DETAILS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let mut pool = DescriptorPool::global();
    // If this failed, details would only lack their `debug`.
    let _ = pool.decode_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET);
    pool
});

/// The failure of a call that has no stream to report it in.
pub struct Failure {
    http_status: StatusCode,
    status: Status,
}

impl Failure {
    pub fn with_http_status(http_status: StatusCode, status: Status) -> Self {
        Self { http_status, status }
    }
}

impl<T: Into<Status>> From<T> for Failure {
    fn from(error: T) -> Self {
        let status = error.into();
        let http_status = StatusCode::from_u16(name_and_http_status(status.code()).1);
        Self { http_status: http_status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), status }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let challenge = (self.http_status == StatusCode::UNAUTHORIZED)
            .then_some([(WWW_AUTHENTICATE, "Bearer")]);
        let body = Json(to_json(&self.status));
        (self.http_status, challenge, Extension(self.status), body).into_response()
    }
}

impl From<Fault> for Status {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::TooLarge => server::request_too_large(),
            fault => status::invalid("body", fault),
        }
    }
}

/// Fails a call before its first message. A stream's error is in its body.
pub fn refuse(content_type: Option<&HeaderValue>, status: Status) -> Response {
    let Some(codec) = Codec::of(content_type, true) else {
        return Failure::from(status).into_response();
    };
    let body = end_of_stream(&status);
    ([(CONTENT_TYPE, codec.content_type(true))], Extension(status), body).into_response()
}

/// The last envelope of a stream, which is JSON with either codec.
pub fn end_of_stream(status: &Status) -> Bytes {
    let end =
        if status.code() == Code::Ok { json!({}) } else { json!({ "error": to_json(status) }) };
    envelope::wrap(envelope::END_OF_STREAM, end.to_string().as_bytes())
}

fn to_json(status: &Status) -> Value {
    let (code, _) = name_and_http_status(status.code());
    let details = tonic_types::pb::Status::decode(status.details()).unwrap_or_default().details;
    let details = Vec::from_iter(details.iter().map(detail));
    json!({ "code": code, "message": status.message(), "details": details })
}

fn detail(any: &Any) -> Value {
    let name = any.type_url.rsplit('/').next().unwrap_or_default();
    let mut detail = json!({ "type": name, "value": BASE64_STANDARD_NO_PAD.encode(&any.value) });
    if let Some(descriptor) = DETAILS.get_message_by_name(name)
        && let Ok(message) = DynamicMessage::decode(descriptor, &*any.value)
        && let Ok(debug) = serde_json::to_value(message)
    {
        detail["debug"] = debug;
    }
    detail
}

pub fn name_and_http_status(code: Code) -> (&'static str, u16) {
    match code {
        Code::Cancelled => ("canceled", 499),
        Code::Ok | Code::Unknown => ("unknown", 500),
        Code::InvalidArgument => ("invalid_argument", 400),
        Code::DeadlineExceeded => ("deadline_exceeded", 504),
        Code::NotFound => ("not_found", 404),
        Code::AlreadyExists => ("already_exists", 409),
        Code::PermissionDenied => ("permission_denied", 403),
        Code::ResourceExhausted => ("resource_exhausted", 429),
        Code::FailedPrecondition => ("failed_precondition", 400),
        Code::Aborted => ("aborted", 409),
        Code::OutOfRange => ("out_of_range", 400),
        Code::Unimplemented => ("unimplemented", 501),
        Code::Internal => ("internal", 500),
        Code::Unavailable => ("unavailable", 503),
        Code::DataLoss => ("data_loss", 500),
        Code::Unauthenticated => ("unauthenticated", 401),
    }
}
