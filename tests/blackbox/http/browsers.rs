//! Tests what a web page can and cannot do to a server, through the headers that browsers send.

use berth_api::v1::ListSessionsRequest;
use berth_api::v1::session_service_client::SessionServiceClient;
use berth_tests::{Launch, Service};
use reqwest::Method;
use serde_json::json;
use tonic::transport::Endpoint;

use super::{read, request, rpc, shell};
use crate::sessions::create_key;

const APP: &str = "https://app.test";

/// The reason for which every edge refuses these headers, or `None` if none does.
async fn refusal(berth: &Service, headers: &[(&str, &str)]) -> Option<String> {
    let stream = rpc(berth, "SessionService/StreamEvents")
        .header("content-type", "application/connect+json");
    let connect = "/details/0/debug/reason";
    let mut reasons = Vec::new();
    for (call, reason) in [
        (rpc(berth, "SessionService/ListSessions").json(&json!({})), connect),
        (stream, connect),
        (request(berth, Method::GET, "/openapi.json"), connect),
        (request(berth, Method::GET, "/workspaces/a/b"), connect),
        (request(berth, Method::GET, "/absent"), connect),
        (request(berth, Method::POST, "/v1/dreams"), "/error/reason"),
        (request(berth, Method::GET, "/v1/absent"), "/error/reason"),
    ] {
        let call = headers.iter().fold(call, |call, (name, value)| call.header(*name, *value));
        let response = call.send().await.unwrap();
        if response.status() == 403 {
            assert!(!response.headers().contains_key("access-control-allow-origin"));
            reasons
                .push(read(response).await.1.pointer(reason).unwrap().as_str().map(String::from));
        } else {
            reasons.push(None);
        }
    }
    assert!(reasons.iter().all(|reason| *reason == reasons[0]), "{headers:?}: {reasons:?}");
    reasons.remove(0)
}

#[tokio::test]
async fn only_the_servers_own_origin_and_the_listed_ones_may_call_it() {
    let berth =
        Launch::orchestrator_alone().flag("allow-origin", APP).switch("require-keys").start().await;
    let own = berth.url();
    for headers in [
        &[("origin", "https://other.test")][..],
        &[("origin", "null")],
        &[("origin", "http://app.test")],
        &[("origin", "https://app.test.other.test")],
        &[("origin", "http://127.0.0.1:1")],
        &[("sec-fetch-site", "cross-site")],
        &[("sec-fetch-site", "same-site")],
    ] {
        assert_eq!(
            refusal(&berth, headers).await.as_deref(),
            Some("ORIGIN_NOT_ALLOWED"),
            "{headers:?}"
        );
    }
    for headers in [
        &[("origin", &*own), ("sec-fetch-site", "same-origin")][..],
        &[("origin", "https://proxy.test"), ("host", "proxy.test")],
        &[("origin", APP), ("sec-fetch-site", "cross-site")],
        &[("sec-fetch-site", "none")],
    ] {
        assert_eq!(refusal(&berth, headers).await, None, "{headers:?}");
    }

    for path in ["/berth.v1.SessionService/RunTask", "/v1/dreams", "/workspaces/a/b"] {
        let preflight = |origin| {
            request(&berth, Method::OPTIONS, path)
                .header("origin", origin)
                .header("access-control-request-method", "POST")
                .header("access-control-request-headers", "authorization")
                .send()
        };
        assert_eq!(preflight("https://other.test").await.unwrap().status(), 403);
        let allowed = preflight(APP).await.unwrap();
        assert_eq!(allowed.status(), 200);
        assert_eq!(allowed.headers()["access-control-allow-origin"], APP);
        assert_eq!(allowed.headers()["access-control-allow-headers"], "authorization");
    }
    // A listed page still needs a key, and can read the error that says so.
    let call = rpc(&berth, "SessionService/ListSessions").header("origin", APP).json(&json!({}));
    let response = call.send().await.unwrap();
    assert_eq!(response.status(), 401);
    assert_eq!(response.headers()["access-control-allow-origin"], APP);

    let said = Launch::orchestrator_alone().flag("allow-origin", "*").refusal().await;
    assert!(said.contains("--allow-origin") && said.contains("SCHEME://HOST"), "{said}");
}

#[tokio::test]
async fn a_server_answers_only_to_its_own_names_until_it_has_a_key() {
    let berth = Launch::orchestrator_alone().flag("server-name", "berth.test").start().await;
    for host in ["localhost:7420", "[::1]", "Berth.test:80"] {
        assert_eq!(refusal(&berth, &[("host", host)]).await, None, "{host}");
    }
    let rebound = [("host", "rebound.test"), ("origin", "http://rebound.test")];
    for headers in [&rebound[..], &rebound[..1], &[("host", "localhost.rebound.test")]] {
        assert_eq!(refusal(&berth, headers).await.as_deref(), Some("HOST_NOT_ALLOWED"));
    }
    let over_http2 = "curl -s --http2-prior-knowledge -H 'Host: rebound.test' $BERTH/openapi.json";
    assert!(shell(&berth, over_http2).await.contains("HOST_NOT_ALLOWED"));

    // gRPC clients know a server by names such as a Kubernetes service's.
    let name = "http://orchestrator.test".parse().unwrap();
    let endpoint = Endpoint::from_shared(berth.url()).unwrap().origin(name);
    let mut grpc = SessionServiceClient::new(endpoint.connect_lazy());
    grpc.list_sessions(ListSessionsRequest::default()).await.unwrap();
    let mut from_page = tonic::Request::new(ListSessionsRequest::default());
    from_page.metadata_mut().insert("origin", "http://orchestrator.test".parse().unwrap());
    assert_eq!(berth_tests::reason(grpc.list_sessions(from_page).await), "HOST_NOT_ALLOWED");

    create_key(&berth, "default", "read");
    assert_eq!(refusal(&berth, &rebound).await, None);
}
