//! Makes one Connect call as a gRPC call, and writes its response.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;

use async_stream::{stream, try_stream};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::header::{ACCEPT_ENCODING, CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderValue, Method, Version};
use axum::response::{IntoResponse, Response};
use berth_shared::server;
use berth_shared::status::with_reason;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost_reflect::MethodDescriptor;
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};
use tower::ServiceExt;

use super::codec::Codec;
use super::error::{self, Failure};
use super::{envelope, is_streaming, request};

/// A call's responses. An error is the last item.
type Replies = BoxStream<'static, Result<Bytes, Status>>;

pub async fn serve(grpc: Router, method: MethodDescriptor, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let request::Call { codec, timeout, messages } = match request::parse(&method, &head, body) {
        Ok(call) => call,
        Err(refusal) => return *refusal,
    };
    let (input, output) = (method.input(), method.output());
    let frames = messages.map(move |message| {
        Ok::<_, Status>(envelope::wrap(envelope::PLAIN, &codec.read(&input, message?)?))
    });
    (head.method, head.version) = (Method::POST, Version::HTTP_2);
    head.headers.remove("grpc-encoding");

    let deadline = timeout.map(|timeout| Instant::now() + timeout);
    let streaming = is_streaming(&method);
    // As with gRPC, a stream's headers tell its client that it has been accepted.
    let response =
        match start(grpc, Request::from_parts(head, Body::from_stream(frames)), deadline).await {
            Ok(response) => response,
            Err(status) => {
                return error::refuse(
                    Some(&HeaderValue::from_static(codec.content_type(streaming))),
                    status,
                );
            }
        };
    let replies = replies(response).map(move |reply| codec.write(&output, reply?)).boxed();
    let replies = match deadline {
        Some(deadline) => until(deadline, replies).boxed(),
        None => replies,
    };
    if streaming { streamed(codec, replies) } else { unary(codec, replies).await.into_response() }
}

async fn start(
    grpc: Router,
    request: Request,
    deadline: Option<Instant>,
) -> Result<Response, Status> {
    let Ok(response) = match deadline {
        Some(deadline) => {
            timeout_at(deadline, grpc.oneshot(request)).await.map_err(|_| expired())?
        }
        None => grpc.oneshot(request).await,
    };
    match Status::from_header_map(response.headers()) {
        Some(status) if status.code() != Code::Ok => Err(status),
        _ => Ok(response),
    }
}

fn expired() -> Status {
    with_reason(Code::DeadlineExceeded, "TIMED_OUT", "the call outlasted its connect-timeout-ms")
}

fn replies(response: Response) -> impl Stream<Item = Result<Bytes, Status>> {
    try_stream! {
        let mut status = Status::from_header_map(response.headers());
        let (mut body, mut reader) = (response.into_body(), envelope::Reader::new(usize::MAX, false));
        while let Some(frame) = body.frame().await {
            match frame.map_err(|error| Status::from_error(error.into()))?.into_data() {
                Ok(data) => reader.push(&data),
                Err(frame) => status = frame.trailers_ref().and_then(Status::from_header_map),
            }
            while let Some(message) = reader.pop()? {
                yield message;
            }
        }
        let status = status.unwrap_or_else(|| Status::internal("the call ended with no status"));
        if status.code() != Code::Ok {
            Err(status)?;
        }
    }
}

fn until(deadline: Instant, mut replies: Replies) -> impl Stream<Item = Result<Bytes, Status>> {
    try_stream! {
        while let Some(reply) = timeout_at(deadline, replies.try_next()).await.map_err(|_| expired())?? {
            yield reply;
            // A timeout passes a reply that is ready, so a busy stream needs this check too.
            if Instant::now() > deadline {
                Err(expired())?;
            }
        }
    }
}

async fn unary(codec: Codec, replies: Replies) -> Result<Response, Failure> {
    let reply = replies.try_collect::<Vec<_>>().await?.pop();
    let reply = reply.ok_or_else(|| Status::internal("the call ended with no response"))?;
    let headers = [
        (CONTENT_TYPE, codec.content_type(false)),
        (ACCEPT_ENCODING, "gzip"),
        (CACHE_CONTROL, "no-store"),
    ];
    Ok((headers, reply).into_response())
}

fn streamed(codec: Codec, replies: Replies) -> Response {
    let replies = AssertUnwindSafe(replies).catch_unwind();
    let mut replies = replies.map(|reply| reply.unwrap_or_else(|_| Err(server::panicked())));
    let frames = stream! {
        let status = loop {
            match replies.next().await {
                Some(Ok(reply)) => yield Frame::data(envelope::wrap(envelope::PLAIN, &reply)),
                Some(Err(status)) => break status,
                None => break Status::ok(""),
            }
        };
        yield Frame::data(error::end_of_stream(&status));
        // For the server's log and metrics. The client does not get them.
        yield Frame::trailers(status.into_http::<()>().into_parts().0.headers);
    };
    let headers = [("content-type", codec.content_type(true)), ("connect-accept-encoding", "gzip")];
    (headers, Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))).into_response()
}
