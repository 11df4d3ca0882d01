//! Gives each call a request id and a span, and records its status and duration. A call ends with
//! the last frame of its response, so a stream is measured in full. A panic fails only the call in
//! which it happened.

use std::{
    collections::HashSet,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use axum::{
    body::{Body, Bytes},
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use futures::FutureExt;
use http::{HeaderMap, HeaderValue};
use http_body::Frame;
use prost::Message;
use tonic::{Code, Status};
use tracing::{Instrument, Span, field::Empty};

use crate::{REQUEST_ID_HEADER, id::ClientId, telemetry};

/// The API's method names, used as metric labels. Any other path is labelled "unknown", so that a
/// caller cannot create an unbounded number of series.
#[derive(Clone)]
pub struct Methods(Arc<HashSet<Arc<str>>>);

impl Methods {
    pub fn of_api() -> anyhow::Result<Self> {
        let mut names = HashSet::new();
        for file in prost_types::FileDescriptorSet::decode(berth_api::FILE_DESCRIPTOR_SET)?.file {
            for service in &file.service {
                let service_name = format!("{}.{}", file.package(), service.name());
                let methods = service.method.iter();
                names.extend(methods.map(|rpc| format!("{service_name}/{}", rpc.name()).into()));
            }
        }
        Ok(Self(Arc::new(names)))
    }

    fn name(&self, path: &str) -> Arc<str> {
        self.0.get(path.trim_start_matches('/')).cloned().unwrap_or_else(|| "unknown".into())
    }
}

pub async fn call(State(methods): State<Methods>, request: Request, next: Next) -> Response {
    let method = methods.name(request.uri().path());
    let (request_id, span) = open_span(&method, request.headers());
    let mut call = Call::start(method, span.clone());

    let handled = AssertUnwindSafe(next.run(request).instrument(span)).catch_unwind().await;
    let mut response = handled.unwrap_or_else(|_| panicked().into_http());
    call.status = Status::from_header_map(response.headers());
    if let Ok(request_id) = HeaderValue::from_str(&request_id) {
        response.headers_mut().insert(REQUEST_ID_HEADER, request_id);
    }
    response.map(|body| Body::new(ObservedBody { body, call }))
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

fn panicked() -> Status {
    Status::internal("Berth hit a bug; the server's log has it under this call's x-request-id")
}

/// Logs the call and records its metrics on drop, which also covers a client that disconnects.
struct Call {
    method: Arc<str>,
    span: Span,
    started: Instant,
    status: Option<Status>,
}

impl Call {
    fn start(method: Arc<str>, span: Span) -> Self {
        metrics::gauge!("berth_rpc_in_flight").increment(1);
        Self { method, span, started: Instant::now(), status: None }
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
        telemetry::set_attribute(&self.span, "rpc.system.name", "grpc");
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

impl http_body::Body for ObservedBody {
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
            let trailers = panicked().into_http::<()>().into_parts().0.headers;
            Poll::Ready(Some(Ok(Frame::trailers(trailers))))
        }));
        if let Some(trailers) = frame.as_ref().and_then(|f| f.as_ref().ok()?.trailers_ref()) {
            call.status = Status::from_header_map(trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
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

    use super::*;

    async fn observed(handler: fn() -> Body, request_id: &str) -> Response {
        let router = Router::new()
            .route("/", get(async move || handler()))
            .layer(from_fn_with_state(Methods::of_api().unwrap(), call));
        let request = Request::builder().header(REQUEST_ID_HEADER, request_id);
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

    #[test]
    fn only_the_apis_methods_become_labels() {
        let methods = Methods::of_api().unwrap();
        let run_task = "berth.v1.SessionService/RunTask";
        assert_eq!(&*methods.name(&format!("/{run_task}")), run_task);
        assert_eq!(&*methods.name("/berth.v1.SessionService/Invented"), "unknown");
    }
}
