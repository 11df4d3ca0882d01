//! Sends each request to the gRPC services or to the HTTP routes. gRPC and Connect use the same
//! paths, so the content type decides.

use std::time::Duration;

use axum::{Router, extract::Request, response::Response};
use http::{HeaderMap, Version, header::CONTENT_TYPE};
use tonic::{Status, TimeoutExpired};
use tower::ServiceExt;

pub struct Dispatch {
    pub grpc: Router,
    pub http: Option<Router>,
}

impl Dispatch {
    pub fn call(&self, request: Request) -> impl Future<Output = Response> + Send + use<> {
        let (routes, timeout) = match &self.http {
            Some(http) if !is_grpc(&request) => (http, None),
            _ => (&self.grpc, grpc_timeout(request.headers())),
        };
        let call = routes.clone().oneshot(request);
        async move {
            let Ok(response) = match timeout {
                None => call.await,
                Some(timeout) => tokio::time::timeout(timeout, call).await.unwrap_or_else(|_| {
                    // What tonic's clients report when their own timer wins.
                    Ok(Status::cancelled(TimeoutExpired(()).to_string()).into_http())
                }),
            };
            response
        }
    }
}

pub fn is_grpc(request: &Request) -> bool {
    let content_type = request.headers().get(CONTENT_TYPE);
    let suffix = content_type.and_then(|it| it.as_bytes().strip_prefix(b"application/grpc"));
    request.version() == Version::HTTP_2 && matches!(suffix, Some([] | [b'+' | b';', ..]))
}

/// A malformed timeout is ignored.
fn grpc_timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grpc_timeout_is_a_count_and_a_unit() {
        let millis = |text: &str| {
            let headers = [("grpc-timeout".parse().unwrap(), text.parse().unwrap())];
            grpc_timeout(&HeaderMap::from_iter(headers)).map(|timeout| timeout.as_millis())
        };
        assert_eq!(["2H", "3M", "4S", "5m"].map(millis), [7_200_000, 180_000, 4000, 5].map(Some));
        assert_eq!(["6000u", "7000000n"].map(millis), [6, 7].map(Some));
        assert_eq!(["", "S", "5", "-1S", "99999999999999H"].map(millis), [None; 5]);
    }
}
