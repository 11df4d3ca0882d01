//! Gives each call a request id and a span, and records its status and duration. A call ends with
//! the last frame of its response, so a stream is measured in full. A panic fails only the call in
//! which it happened.
//!
//! An HTTP route reports a failure as a [`Status`] in its response's extensions. One that fails in
//! mid-stream ends its body with an error, or with gRPC's trailers, which are not sent.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use futures::FutureExt;
use http::{
    HeaderMap, HeaderValue,
    header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
};
use http_body::{Frame, SizeHint};
use tonic::{Code, Status};
use tracing::{Instrument, Span, field::Empty};

use super::{Refuse, dispatch, methods::Methods};
use crate::{REQUEST_ID_HEADER, id::ClientId, telemetry};

pub async fn call(
    State((methods, refuse)): State<(Methods, Refuse)>,
    request: Request,
    next: Next,
) -> Response {
    let (method, is_grpc) = (methods.label(&request), dispatch::is_grpc(&request));
    let content_type = request.headers().get(CONTENT_TYPE).cloned();
    let (request_id, span) = open_span(&method, request.headers());
    let mut call = Call::start(method, is_grpc, span.clone());

    let handled = AssertUnwindSafe(next.run(request).instrument(span)).catch_unwind().await;
    let mut response = handled
        .unwrap_or_else(|_| call.span.in_scope(|| refuse(content_type.as_ref(), panicked())));
    call.status = early_status(&mut response);
    let headers = response.headers_mut();
    if let Ok(request_id) = HeaderValue::from_str(&request_id) {
        if !is_grpc {
            // Where Anthropic's SDKs look for it.
            headers.insert("request-id", request_id.clone());
        }
        headers.insert(REQUEST_ID_HEADER, request_id);
    }
    if !is_grpc {
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    }
    response.map(|body| Body::new(ObservedBody { body, call }))
}

/// The call's status, if the head of the response already tells it.
fn early_status(response: &mut Response) -> Option<Status> {
    let reported = response.extensions_mut().remove::<Status>();
    reported.or_else(|| Status::from_header_map(response.headers())).or_else(|| {
        let status = response.status();
        let code = if status.is_server_error() { Code::Unknown } else { Code::InvalidArgument };
        (status.as_u16() >= 400).then(|| Status::new(code, status.to_string()))
    })
}

fn open_span(method: &str, headers: &HeaderMap) -> (ClientId, Span) {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let request_id = header(REQUEST_ID_HEADER)
        .and_then(|id| ClientId::parse(REQUEST_ID_HEADER, id).ok())
        .unwrap_or_else(ClientId::generate);
    let span = tracing::info_span!(
        parent: None,
        "call",
        rpc.method = method,
        request_id = request_id.as_str(),
        tenant = Empty,
        session_id = Empty,
        sandbox_id = Empty,
        otel.name = method,
        otel.kind = "server",
        otel.status_code = Empty,
    );
    telemetry::set_parent(&span, header(telemetry::TRACEPARENT_HEADER).unwrap_or_default());
    (request_id, span)
}

pub fn panicked() -> Status {
    Status::internal("Berth hit a bug; the server's log has it under this call's x-request-id")
}

/// Logs the call and records its metrics on drop, which also covers a client that disconnects.
struct Call {
    method: Arc<str>,
    is_grpc: bool,
    span: Span,
    started: Instant,
    status: Option<Status>,
}

impl Call {
    fn start(method: Arc<str>, is_grpc: bool, span: Span) -> Self {
        metrics::gauge!("berth_rpc_in_flight").increment(1);
        Self { method, is_grpc, span, started: Instant::now(), status: None }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let _entered = self.span.enter();
        let status = self.status.take().unwrap_or_else(|| Status::cancelled("the client left"));
        let (code, seconds) = (code_name(status.code()), self.started.elapsed().as_secs_f64());
        let method = self.method.clone();
        metrics::gauge!("berth_rpc_in_flight").decrement(1);
        metrics::counter!("berth_rpc_total", "method" => method.clone(), "code" => code)
            .increment(1);
        metrics::histogram!("berth_rpc_duration_seconds", "method" => method).record(seconds);
        let system = if self.is_grpc { "grpc" } else { "http" };
        telemetry::set_attribute(&self.span, "rpc.system.name", system);
        telemetry::set_attribute(&self.span, "rpc.response.status_code", code);
        match status.code() {
            Code::Ok => tracing::debug!(code, seconds, "call ended"),
            Code::Internal | Code::Unknown | Code::DataLoss | Code::Unavailable => {
                self.span.record("otel.status_code", "error");
                tracing::warn!(code, seconds, error = status.message(), "call failed");
            }
            // The message may quote what the client sent, so it stays out of the log.
            _ => tracing::info!(code, seconds, "call ended"),
        }
    }
}

struct ObservedBody {
    body: Body,
    call: Call,
}

impl HttpBody for ObservedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Self { body, call } = self.get_mut();
        let poll = || call.span.in_scope(|| Pin::new(&mut *body).poll_frame(context));
        let frame = ready!(catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|_| {
            *body = Body::empty();
            if !call.is_grpc {
                return Poll::Ready(Some(Err(axum::Error::new(panicked()))));
            }
            let trailers = panicked().into_http::<()>().into_parts().0.headers;
            Poll::Ready(Some(Ok(Frame::trailers(trailers))))
        }));
        match &frame {
            Some(Ok(frame)) => {
                if let Some(trailers) = frame.trailers_ref() {
                    call.status = Status::from_header_map(trailers);
                    if !call.is_grpc {
                        return Poll::Ready(None);
                    }
                }
            }
            Some(Err(error)) => call.status = Some(status_of(error)),
            None => drop(call.status.get_or_insert_with(|| Status::ok(""))),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ObservedBody {
    fn drop(&mut self) {
        // hyper does not poll a body that says it has ended.
        if self.body.is_end_stream() {
            self.call.status.get_or_insert_with(|| Status::ok(""));
        }
    }
}

fn status_of(error: &(dyn std::error::Error + 'static)) -> Status {
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    let status = causes.find_map(|cause| cause.downcast_ref::<Status>()).cloned();
    status.unwrap_or_else(|| Status::unknown(error.to_string()))
}

fn code_name(code: Code) -> &'static str {
    match code {
        Code::Ok => "OK",
        Code::Cancelled => "CANCELLED",
        Code::Unknown => "UNKNOWN",
        Code::InvalidArgument => "INVALID_ARGUMENT",
        Code::DeadlineExceeded => "DEADLINE_EXCEEDED",
        Code::NotFound => "NOT_FOUND",
        Code::AlreadyExists => "ALREADY_EXISTS",
        Code::PermissionDenied => "PERMISSION_DENIED",
        Code::ResourceExhausted => "RESOURCE_EXHAUSTED",
        Code::FailedPrecondition => "FAILED_PRECONDITION",
        Code::Aborted => "ABORTED",
        Code::OutOfRange => "OUT_OF_RANGE",
        Code::Unimplemented => "UNIMPLEMENTED",
        Code::Internal => "INTERNAL",
        Code::Unavailable => "UNAVAILABLE",
        Code::DataLoss => "DATA_LOSS",
        Code::Unauthenticated => "UNAUTHENTICATED",
    }
}

#[cfg(test)]
mod tests {
    use axum::{Router, middleware::from_fn_with_state, routing::get};
    use http_body_util::BodyExt;
    use tower::ServiceExt;

    use super::{super::GRPC, *};

    async fn observed(handler: fn() -> Body, request_id: &str) -> Response {
        let router = Router::new()
            .route("/", get(async move || handler()))
            .layer(from_fn_with_state((Methods::of_api().unwrap(), GRPC), call));
        let request = Request::builder()
            .version(http::Version::HTTP_2)
            .header(CONTENT_TYPE, "application/grpc")
            .header(REQUEST_ID_HEADER, request_id);
        router.oneshot(request.body(Body::empty()).unwrap()).await.unwrap()
    }

    #[tokio::test]
    async fn a_panic_in_a_handler_or_a_stream_is_an_internal_error() {
        let response = observed(|| panic!("a bug"), "mine").await;
        assert_eq!(Status::from_header_map(response.headers()).unwrap().code(), Code::Internal);
        assert_eq!(response.headers()[REQUEST_ID_HEADER], "mine");

        let stream = || {
            let bug = |_: &mut Context| -> Poll<Option<Result<Bytes, Status>>> { panic!("a bug") };
            Body::from_stream(futures::stream::poll_fn(bug))
        };
        let body = observed(stream, "mine").await.into_body().collect().await.unwrap();
        assert_eq!(
            Status::from_header_map(body.trailers().unwrap()).unwrap().code(),
            Code::Internal
        );
    }

    #[tokio::test]
    async fn an_invalid_request_id_is_replaced() {
        let response = observed(Body::empty, "x level=ERROR").await;
        assert_eq!(response.headers()[REQUEST_ID_HEADER].len(), 32);
    }

    #[tokio::test]
    async fn a_panic_in_an_http_route_is_in_its_format_or_breaks_its_stream() {
        let refuse: Refuse = |_, status| Response::new(format!("{:?}", status.code()).into());
        let bug = |_: &mut Context| -> Poll<Option<Result<Bytes, Status>>> { panic!("a bug") };
        let router = Router::new()
            .route("/head", get(async || -> Body { panic!("a bug") }))
            .route("/body", get(async move || Body::from_stream(futures::stream::poll_fn(bug))))
            .layer(from_fn_with_state((Methods::of_api().unwrap(), refuse), call));
        let body = async |path| {
            let request = Request::get(path).body(Body::empty()).unwrap();
            router.clone().oneshot(request).await.unwrap().into_body().collect().await
        };
        assert_eq!(body("/head").await.unwrap().to_bytes(), "Internal");
        assert!(body("/body").await.is_err());
    }
}
