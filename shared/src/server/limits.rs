//! Bounds the number of calls in flight and the size of a request. A call over either limit fails
//! immediately with `RESOURCE_EXHAUSTED` and a message that says what to do.

use std::{num::NonZeroU32, sync::Arc};

use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use tokio::sync::Semaphore;
use tonic::{Code, Status};

use super::Refuse;
use crate::{MAX_MESSAGE_BYTES, reason::TOO_MANY_CALLS, status};

#[derive(Clone)]
pub struct CallLimit {
    max: NonZeroU32,
    free: Arc<Semaphore>,
}

impl CallLimit {
    pub fn new(max: NonZeroU32) -> Self {
        Self { max, free: Arc::new(Semaphore::new(max.get() as usize)) }
    }
}

pub async fn enforce(
    State((limit, refuse)): State<(CallLimit, Refuse)>,
    request: Request,
    next: Next,
) -> Response {
    let Ok(permit) = limit.free.try_acquire_owned() else {
        let message = format!(
            "the server has its limit of {} calls in flight; try again, or raise --max-calls",
            limit.max
        );
        let status = status::with_reason(Code::ResourceExhausted, TOO_MANY_CALLS, message);
        return refuse(request.headers().get(CONTENT_TYPE), status);
    };
    let response = next.run(request).await;
    if Status::from_header_map(response.headers()).is_some_and(|status| is_too_large(&status)) {
        return request_too_large().into_http();
    }
    // The response body owns the permit, so a stream counts as in flight until it ends.
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held = &permit;
            error
        }))
    })
}

pub fn request_too_large() -> Status {
    let message = format!(
        "the request is larger than {} MiB; send large content as a file",
        MAX_MESSAGE_BYTES >> 20
    );
    status::with_reason(Code::ResourceExhausted, "REQUEST_TOO_LARGE", message)
}

/// tonic says `OUT_OF_RANGE` here, where gRPC's list of codes says `RESOURCE_EXHAUSTED`.
fn is_too_large(status: &Status) -> bool {
    status.code() == Code::OutOfRange && status.message().contains("message length too large")
}
