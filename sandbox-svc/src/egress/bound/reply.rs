//! Takes secrets out of a host's response.

use std::sync::Arc;
use std::time::Duration;

use async_compression::tokio::bufread::{GzipDecoder, ZlibDecoder};
use async_stream::try_stream;
use bytes::Bytes;
use futures::TryStreamExt;
use http::header::{
    CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, SEC_WEBSOCKET_EXTENSIONS, TRANSFER_ENCODING,
    UPGRADE,
};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::time::sleep;
use tokio_util::io::{ReaderStream, StreamReader};

use super::redact::{Redacting, Redactor};
use super::request::is_only;
use crate::egress::message::{Body, Problem, Reply, full, streamed};

/// How long the last word of a stream waits for more.
const PAUSE: Duration = Duration::from_millis(250);

/// Decompresses a body. The request asked for no compression, but a host may store a file that way.
pub fn decode(response: Response<Body>, method: &Method) -> Result<Response<Body>, Problem> {
    if !has_body(&response, method) {
        return Ok(response);
    }
    let (mut head, body) = response.into_parts();
    let headers = &mut head.headers;
    let is = |name, value| is_only(headers, name, value);
    let unreadable = "the reply has an encoding that cannot be checked for secrets";
    if headers.contains_key(TRANSFER_ENCODING) && !is(TRANSFER_ENCODING, "chunked") {
        return Err(Problem::bad_gateway(unreadable));
    }
    if !headers.contains_key(CONTENT_ENCODING) || is(CONTENT_ENCODING, "identity") {
        return Ok(Response::from_parts(head, body));
    }
    let compressed = StreamReader::new(body.into_data_stream());
    let body = if is(CONTENT_ENCODING, "gzip") {
        let mut decoder = GzipDecoder::new(compressed);
        decoder.multiple_members(true);
        streamed(ReaderStream::new(decoder))
    } else if is(CONTENT_ENCODING, "deflate") {
        streamed(ReaderStream::new(ZlibDecoder::new(compressed)))
    } else {
        return Err(Problem::bad_gateway(unreadable));
    };
    headers.remove(CONTENT_ENCODING);
    headers.remove(CONTENT_LENGTH);
    Ok(Response::from_parts(head, body))
}

/// The reply has no trailers, and the usual words for its status.
pub fn redact(response: Response<Body>, method: &Method, redactor: Arc<Redactor>) -> Reply {
    let mut reply = head(&response, &redactor);
    let headers = reply.headers_mut();
    // These are about the connection to the host, which the client's does not depend on.
    for name in [CONNECTION.as_str(), TRANSFER_ENCODING.as_str(), "keep-alive"] {
        headers.remove(name);
    }
    if !has_body(&response, method) {
        return reply;
    }
    if redactor.is_empty() {
        return reply.map(|_| response.into_body());
    }
    // A stand-in's length differs from its value's.
    headers.remove(CONTENT_LENGTH);
    let mut chunks = response.into_body().into_data_stream();
    let mut redacting = Redacting::new(redactor);
    reply.map(|_| {
        streamed(try_stream! {
            let mut is_flushed = true;
            loop {
                let next = tokio::select! {
                    biased;
                    next = chunks.try_next() => Some(next),
                    () = sleep(PAUSE), if !is_flushed && redacting.is_holding() => None,
                };
                is_flushed = next.is_none();
                yield Bytes::from(match next.transpose()? {
                    Some(Some(chunk)) => redacting.push(&chunk),
                    Some(None) => break,
                    None => redacting.flush(),
                });
            }
            yield Bytes::from(redacting.finish());
        })
    })
}

pub fn redact_upgrade<B>(response: Response<B>, redactor: &Redactor) -> Result<Reply, Problem> {
    let headers = response.headers();
    if !is_only(headers, UPGRADE, "websocket") || headers.contains_key(SEC_WEBSOCKET_EXTENSIONS) {
        return Err(Problem::bad_gateway("the host switched to a protocol that was not offered"));
    }
    Ok(head(&response, redactor))
}

fn head<B>(response: &Response<B>, redactor: &Redactor) -> Reply {
    let mut headers = HeaderMap::new();
    for (name, value) in response.headers() {
        let value = HeaderValue::from_bytes(&redactor.whole(value.as_bytes()));
        if let Ok(value) = value
            && redactor.whole(name.as_ref()) == name.as_str().as_bytes()
        {
            headers.append(name, value);
        }
    }
    let mut reply = Response::new(full(Bytes::new()));
    *reply.status_mut() = response.status();
    *reply.headers_mut() = headers;
    reply
}

fn has_body(response: &Response<Body>, method: &Method) -> bool {
    let is_bodiless =
        [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&response.status());
    method != Method::HEAD && !is_bodiless && !response.body().is_end_stream()
}
