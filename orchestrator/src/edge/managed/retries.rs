//! Gives each POST a request id that survives the SDK's retries, which carry no idempotency key.
//!
//! The SDK numbers its tries in a header. A cookie names the last answer that the client received,
//! which tells a retry from an identical request. It is optional, and grants nothing.

use axum::extract::Request;
use axum::http::header::{CONTENT_TYPE, COOKIE, SET_COOKIE};
use axum::http::{HeaderMap, Method};
use axum::middleware::Next;
use axum::response::{AppendHeaders, IntoResponse, Response};

use super::extract::{self, Call, RequestId};
use super::{Result, api_key, error};
use crate::ids;
use crate::service::retries;

const RETRY_COUNT: &str = "x-stainless-retry-count";
const COOKIE_PREFIX: &str = "berth_last_answer=";

pub async fn assign_request_id(call: Call, mut request: Request, next: Next) -> Result<Response> {
    // An upload starts no work, and each of its tries has another boundary.
    let content_type = request.headers().get(CONTENT_TYPE);
    let is_upload = content_type.is_some_and(|it| it.as_bytes().starts_with(b"multipart/"));
    if request.method() != Method::POST || is_upload {
        request.extensions_mut().insert(RequestId(ids::generate()));
        return Ok(next.run(request).await);
    }

    let (mut head, body) = request.into_parts();
    let body = extract::read_body(Request::from_parts(head.clone(), body)).await?;
    let key = api_key(&head.headers).unwrap_or_default();
    let attempt = retries::Request {
        parts: &[key.as_bytes(), head.uri.path().as_bytes(), &body],
        previous_id: last_answer(&head.headers).unwrap_or_default(),
        is_retry: head.headers.get(RETRY_COUNT).is_some_and(|count| count != "0"),
    };
    let request_id = retries::begin(&call.service, &call.caller, attempt).await?;
    head.extensions.insert(RequestId(request_id.clone()));

    let response = next.run(Request::from_parts(head, body.into())).await;
    if error::is_retryable(response.status()) {
        return Ok(response);
    }
    retries::finish(&call.service, &call.caller, &request_id).await?;
    let cookie = format!("{COOKIE_PREFIX}{request_id}; Path=/; HttpOnly; SameSite=Strict");
    Ok((AppendHeaders([(SET_COOKIE, cookie)]), response).into_response())
}

fn last_answer(headers: &HeaderMap) -> Option<&str> {
    let lines = headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(';')).find_map(|it| it.trim().strip_prefix(COOKIE_PREFIX))
}
