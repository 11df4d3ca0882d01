//! Tests the Connect protocol's rules, and what HTTP shares with gRPC: TLS, limits and telemetry.

use std::io::Write;

use berth_shared::status::{field, reason};
use berth_tests::{Certificates, Launch, eventually};
use flate2::write::GzEncoder;
use futures::{StreamExt, TryStreamExt};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::{Code, Status};

use super::connect::{envelope, messages, status};
use super::{answer, read, request, rpc, shell};

const STREAM: &str = "application/connect+json";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

async fn stream_error(request: RequestBuilder) -> Status {
    messages(request.send().await.unwrap()).try_collect::<Vec<_>>().await.unwrap_err()
}

#[tokio::test]
async fn a_unary_call_follows_the_protocol_and_names_what_is_wrong() {
    let berth = Launch::orchestrator_alone().flag("model", "anthropic/scripted").start().await;
    let create = || rpc(&berth, "VaultService/CreateVault");
    let as_json = |body: &[u8]| {
        create().header("content-type", "application/json; charset=utf-8").body(body.to_vec())
    };

    // Either spelling is read, and camel case is written.
    let (code, created) = answer(create().json(&json!({ "vault_id": "a" }))).await;
    assert_eq!((code, &created["vault"]["vaultId"]), (200, &json!("a")), "{created}");
    let compressed = as_json(&gzip(br#"{"vaultId": "b"}"#)).header("content-encoding", "gzip");
    assert_eq!(answer(compressed).await.1["vault"]["vaultId"], "b");
    let get = "/berth.v1.VaultService/GetVault?connect=v1&encoding=json&message=";
    for message in [r#"{"vaultId":"a"}"#, "eyJ2YXVsdElkIjoiYSJ9&base64=1"] {
        assert_eq!(
            answer(request(&berth, Method::GET, &format!("{get}{message}"))).await.1,
            created
        );
    }

    let (code, error) =
        answer(rpc(&berth, "VaultService/GetVault").json(&json!({ "vaultId": "c" }))).await;
    assert_eq!((code, &error["code"]), (404, &json!("not_found")));
    assert_eq!(error["details"][0]["type"], "google.rpc.ErrorInfo");
    assert_eq!(error["details"][0]["debug"]["reason"], reason(&status(&error)).unwrap());

    let agent =
        |agent: Value| rpc(&berth, "AgentService/CreateAgent").json(&json!({ "agent": agent }));
    for (call, http_status, at_fault, text) in [
        (as_json(br#"{"vaultid": "a"}"#), 400, "body", "vaultid"),
        (agent(json!({ "modle": {} })), 400, "agent", "modle"),
        (agent(json!({ "model": { "name": 1 } })), 400, "agent.model.name", "expected a string"),
        (as_json(b"{} {}"), 400, "body", "trailing"),
        (as_json(b"{}").header("content-encoding", "gzip"), 400, "body", "gzip"),
        (as_json(b"{}").header("connect-timeout-ms", "soon"), 400, "connect-timeout-ms", "number"),
        (
            as_json(b"{}").header("connect-protocol-version", "2"),
            400,
            "connect-protocol-version",
            "1",
        ),
        (
            create().header("content-type", "application/proto").body(vec![0xff]),
            400,
            "body",
            "decode",
        ),
        (
            create().header("content-type", "text/plain").body("{}"),
            415,
            "content-type",
            "application/json",
        ),
        (rpc(&berth, "SessionService/StreamEvents").json(&json!({})), 415, "content-type", STREAM),
        (request(&berth, Method::GET, "/berth.v1.VaultService/CreateVault"), 405, "method", "POST"),
    ] {
        let (code, error) = answer(call).await;
        assert_eq!(
            (code, field(&status(&error)).as_deref()),
            (http_status, Some(at_fault)),
            "{error}"
        );
        assert!(status(&error).message().contains(text), "{error}");
    }
    for (call, http_status) in [
        (as_json(b"{}").header("content-encoding", "br"), 501),
        (rpc(&berth, "VaultService/Invented").json(&json!({})), 404),
        (rpc(&berth, "HookService/Decide").json(&json!({})), 404),
    ] {
        let (code, error) = answer(call).await;
        assert_eq!((code, &error["code"]), (http_status, &json!("unimplemented")));
    }
}

#[tokio::test]
async fn streams_report_errors_in_their_last_message_and_every_edge_is_limited_and_observed() {
    let model = berth_tests::model::Model::replies([]).await;
    let berth = Launch::orchestrator_alone().model(&model).flag("max-calls", 1).start().await;
    let idle = async || {
        let is_idle =
            async || berth.metrics().await.contains("berth_rpc_in_flight 0").then_some(());
        eventually("the last call's end", is_idle).await;
    };
    let session = json!({ "sessionId": "a" });
    assert_eq!(answer(rpc(&berth, "SessionService/CreateSession").json(&session)).await.0, 200);
    let watch = |body| {
        rpc(&berth, "SessionService/StreamEvents")
            .header("content-type", STREAM)
            .body::<Vec<u8>>(body)
    };
    let message = envelope(0, session.to_string().as_bytes());
    let compressed = envelope(1, &gzip(br#"{"sessionId": "absent"}"#));
    for (call, code) in [
        (watch(message.clone()).header("connect-timeout-ms", "50"), Code::DeadlineExceeded),
        (watch(compressed.clone()).header("connect-content-encoding", "gzip"), Code::NotFound),
        (watch(compressed), Code::InvalidArgument),
        (watch(session.to_string().into()), Code::InvalidArgument),
        (watch(message[..8].to_vec()), Code::InvalidArgument),
        (watch(Vec::new()), Code::Unimplemented),
        (watch(message.repeat(2)), Code::Unimplemented),
    ] {
        idle().await;
        let error = stream_error(call).await;
        assert_eq!(error.code(), code, "{error}");
    }

    idle().await;
    let mut open = messages(watch(message.clone()).send().await.unwrap());
    assert!(open.next().await.unwrap().unwrap()["event"]["sessionCreated"].is_object());
    assert_eq!(reason(&stream_error(watch(message)).await).unwrap(), "TOO_MANY_CALLS");
    let (code, error) = answer(rpc(&berth, "SessionService/GetSession").json(&session)).await;
    assert_eq!((code, reason(&status(&error)).unwrap()), (429, "TOO_MANY_CALLS".into()));
    let managed = request(&berth, Method::GET, "/v1/dreams/x").header("x-request-id", "mine");
    let managed = managed.send().await.unwrap();
    assert_eq!(managed.headers()["request-id"], "mine");
    let (code, error) = read(managed).await;
    assert_eq!((code, &error["error"]["type"]), (429, &json!("rate_limit_error")));
    assert_eq!(error["request_id"], "mine");

    drop(open);
    idle().await;
    let metrics = berth.metrics().await;
    for (method, code) in [
        ("berth.v1.SessionService/CreateSession", "OK"),
        ("berth.v1.SessionService/StreamEvents", "NOT_FOUND"),
        ("berth.v1.SessionService/StreamEvents", "CANCELLED"),
        ("GET /v1/dreams/{*rest}", "RESOURCE_EXHAUSTED"),
    ] {
        let line = format!("berth_rpc_total{{method=\"{method}\",code=\"{code}\"}} 1");
        assert!(metrics.contains(&line), "{line} is not in {metrics}");
    }
}

#[tokio::test]
async fn both_versions_of_http_use_the_servers_mutual_tls_and_the_sandbox_service_has_neither() {
    let certificates = Certificates::new();
    let [ca, cert, key] = [&certificates.ca, &certificates.client_cert, &certificates.client_key]
        .map(|it| it.display());
    let berth = Launch::orchestrator_alone().tls(&certificates).flag("tls-client-ca", &ca);
    let (berth, sandbox) = tokio::join!(berth.start(), Launch::sandbox().start());
    let script = format!(
        r#"call() {{
            curl -s -o /dev/null -w '%{{http_version}} %{{http_code}},' --cacert {ca} --json {{}} "$@" || true
        }}
        for version in --http1.1 --http2; do
            call $version --cert {cert} --key {key} $BERTH/berth.v1.VaultService/ListVaults
            call $version $BERTH/berth.v1.VaultService/ListVaults
        done
        call {}/berth.sandbox.v1.SandboxService/GetNode"#,
        sandbox.url()
    );
    assert_eq!(shell(&berth, &script).await, "1.1 200,0 000,2 200,0 000,0 000,");
}

#[tokio::test]
async fn a_refusal_before_the_body_keeps_the_connection_or_says_that_it_closes() {
    let berth = Launch::orchestrator_alone().switch("require-keys").start().await;
    let head =
        |size| format!("POST /v1/agents HTTP/1.1\r\nHost: a\r\nContent-Length: {size}\r\n\r\n");
    let mut stream = TcpStream::connect(berth.address()).await.unwrap();
    stream.write_all(head(2).as_bytes()).await.unwrap();
    stream.read_u8().await.unwrap();
    stream.write_all(format!("{{}}{}", head(1 << 30)).as_bytes()).await.unwrap();
    let mut replies = String::new();
    stream.read_to_string(&mut replies).await.unwrap();
    let count = |text| replies.matches(text).count();
    assert_eq!((count("401 Unauthorized"), count("connection: close")), (2, 1), "{replies}");
}
