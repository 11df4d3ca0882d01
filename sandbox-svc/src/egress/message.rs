//! The bodies that the proxy sends, and its own responses.

use std::io;

use berth_shared::egress::Refusal;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};

pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type Reply = Response<Body>;

pub fn full(content: impl Into<Bytes>) -> Body {
    Full::new(content.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn passed_on(body: Incoming) -> Body {
    body.map_err(io::Error::other).boxed_unsync()
}

pub fn streamed(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

/// Why the proxy answers a request itself.
#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub text: String,
}

impl Problem {
    pub fn new(status: StatusCode, text: impl ToString) -> Self {
        Self { status, text: text.to_string() }
    }

    pub fn forbidden(text: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, text)
    }

    pub fn bad_gateway(text: impl ToString) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, text)
    }

    pub fn reply(&self) -> Reply {
        let mut reply = Response::new(full(format!("Berth: {}\n", self.text)));
        *reply.status_mut() = self.status;
        // Git shows an error's body only if it has this type.
        reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        reply
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotListed(_) | Refusal::Private(_) => Self::forbidden(refusal),
            Refusal::Unreachable(_) => Self::bad_gateway(refusal),
        }
    }
}
