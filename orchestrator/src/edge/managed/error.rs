//! Errors in this API's format. They are made from gRPC statuses, so every edge sorts an error alike.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use berth_shared::{status, telemetry};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::service::{Error, Invalid};

#[derive(Debug)]
pub struct ApiError(Status);

impl ApiError {
    pub fn invalid(field: impl Display, problem: impl Display) -> Self {
        Self(status::invalid(field, problem))
    }

    /// Refuses a part of the Managed Agents API that Berth lacks.
    pub fn unsupported(what: impl Display) -> Self {
        let message = format!("{what} is not supported by Berth");
        Self(status::with_reason(Code::InvalidArgument, "UNSUPPORTED", message))
    }

    pub fn not_found(message: impl Display) -> Self {
        Self(status::with_reason(Code::NotFound, "NOT_FOUND", message))
    }

    /// Says which part of a request the error is about.
    pub fn within(self, part: impl Display) -> Self {
        let message = format!("{part}: {}", self.0.message());
        Self(Status::with_details(self.0.code(), message, self.0.details().to_vec().into()))
    }

    /// The response's body, which is also the data of an `error` frame in a stream.
    pub fn body(&self) -> Value {
        let (_, kind) = self.class();
        let reason = status::reason(&self.0);
        json!({
            "type": "error",
            "error": { "type": kind, "message": self.0.message(), "reason": reason },
            "request_id": telemetry::request_id(),
        })
    }

    fn class(&self) -> (StatusCode, &'static str) {
        match self.0.code() {
            Code::ResourceExhausted
                if status::reason(&self.0).as_deref() == Some("REQUEST_TOO_LARGE") =>
            {
                (StatusCode::PAYLOAD_TOO_LARGE, "invalid_request_error")
            }
            Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange => {
                (StatusCode::BAD_REQUEST, "invalid_request_error")
            }
            Code::AlreadyExists | Code::Aborted => (StatusCode::CONFLICT, "invalid_request_error"),
            Code::Unauthenticated => (StatusCode::UNAUTHORIZED, "authentication_error"),
            Code::PermissionDenied => (StatusCode::FORBIDDEN, "permission_error"),
            Code::NotFound => (StatusCode::NOT_FOUND, "not_found_error"),
            Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error"),
            Code::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "overloaded_error"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "api_error"),
        }
    }
}

/// Whether a client should repeat a request that got this status.
pub fn is_retryable(status: StatusCode) -> bool {
    status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error()
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, _) = self.class();
        // Without this header the SDKs also retry a conflict.
        let should_retry = [("x-should-retry", is_retryable(status).to_string())];
        let mut response = (status, should_retry, axum::Json(self.body())).into_response();
        response.extensions_mut().insert(self.0);
        response
    }
}

impl From<Status> for ApiError {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl From<Invalid> for ApiError {
    fn from(invalid: Invalid) -> Self {
        Self(invalid.into())
    }
}
