//! Tests the limits on HTTP requests, on connections and on slow clients.

use std::io::Write;
use std::time::Duration;

use berth_api::v1::{CreateSessionRequest, SetContextRequest, StreamEventsRequest};
use berth_tests::model::Model;
use berth_tests::{Launch, Service, WAIT_TIMEOUT, eventually};
use flate2::write::GzEncoder;
use futures::{StreamExt, channel::mpsc};
use reqwest::{Client, ClientBuilder, RequestBuilder, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rows::padded;
use crate::tally::Tally;
use crate::{KIB, MIB};

const LIST: &str = "/berth.v1.VaultService/ListVaults";
const HTTP2_PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

fn client() -> ClientBuilder {
    berth_shared::install_crypto_provider();
    Client::builder().no_proxy().tls_certs_only([])
}

fn envelope(json: &str) -> Vec<u8> {
    [&[0][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat()
}

async fn send(request: RequestBuilder) -> Result<(), String> {
    let response = request.send().await.map_err(|error| format!("{error:?}"))?;
    let (status, body) = (response.status(), response.text().await.unwrap());
    if status == 200 && !body.contains("resource_exhausted") {
        Ok(())
    } else {
        Err(format!("{status} {body}"))
    }
}

async fn connect(berth: &Service, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(berth.address()).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

/// What the server sends until it closes the connection.
async fn until_closed(stream: &mut (impl AsyncReadExt + Unpin)) -> String {
    let mut bytes = Vec::new();
    let closed = tokio::time::timeout(WAIT_TIMEOUT, stream.read_to_end(&mut bytes)).await;
    assert!(closed.is_ok(), "the connection is still open");
    String::from_utf8_lossy(&bytes).into()
}

#[tokio::test]
async fn the_body_and_headers_of_a_request_are_limited() {
    let berth = Launch::orchestrator_alone().start().await;
    let (http1, http2) =
        (client().build().unwrap(), client().http2_prior_knowledge().build().unwrap());
    let list = |client: &Client| {
        client.post(berth.url() + LIST).header("content-type", "application/json")
    };
    let json = |size| padded("{", size, "}").replace('x', " ");
    let mut tally = Tally::default();

    let words = ["REQUEST_TOO_LARGE", "16 MiB"];
    tally
        .refuses("a body", 16 * MIB, &words, async |size| send(list(&http1).body(json(size))).await)
        .await;
    let compressed = async |size| {
        let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(json(size).as_bytes()).unwrap();
        send(list(&http1).header("content-encoding", "gzip").body(gzip.finish().unwrap())).await
    };
    tally.refuses("a compressed body", 16 * MIB, &words, compressed).await;
    let streamed = async |size| {
        let call = http2.post(berth.url() + "/berth.v1.SessionService/StreamEvents");
        send(call.header("content-type", "application/connect+json").body(envelope(&json(size))))
            .await
    };
    tally.refuses("a stream's message", 16 * MIB, &words, streamed).await;

    // Each version counts some overhead of its own.
    for (client, limit) in [(&http1, 64 * KIB), (&http2, 16 * KIB)] {
        let with_header = |size| send(list(client).header("padding", "x".repeat(size)).body("{}"));
        with_header(limit - KIB).await.unwrap();
        with_header(2 * limit).await.unwrap_err();
    }
    let with_headers = async |count| {
        let others = "A: b\r\n".repeat(count - 2);
        let request =
            format!("GET /absent HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{others}\r\n");
        let response = until_closed(&mut connect(&berth, &request).await).await;
        if response.starts_with("HTTP/1.1 404") { Ok(()) } else { Err(response) }
    };
    tally.refuses("headers", 100, &["431"], with_headers).await;
}

#[tokio::test]
async fn connections_over_the_limit_are_closed() {
    let berth = Launch::orchestrator_alone().flag("max-connections", 2).start().await;
    let served = async || {
        let mut stream = connect(&berth, "GET /absent HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
        stream.read_u8().await.ok().map(|_| stream)
    };
    let (first, _second) = (served().await.unwrap(), served().await.unwrap());
    assert!(served().await.is_none());
    assert!(berth.metrics().await.contains("berth_connections_refused_total 1"));
    drop(first);
    eventually("a free connection", served).await;
}

async fn read_until(response: &mut Response, text: &str) {
    let mut seen = String::new();
    while !seen.contains(text) {
        seen += &String::from_utf8_lossy(&response.chunk().await.unwrap().expect(&seen));
    }
}

#[tokio::test]
async fn stalled_clients_are_cut_off_and_quiet_streams_are_not() {
    let (sandbox, model) = tokio::join!(Launch::sandbox().start(), Model::replies([]));
    let berth =
        Launch::orchestrator(&sandbox).model(&model).flag("client-timeout", "2s").start().await;
    let session = CreateSessionRequest { session_id: "a".into(), ..Default::default() };
    // Its connection is closed while idle, and it has to connect again.
    let mut sessions = berth.sessions();
    sessions.create_session(session).await.unwrap();
    let watch = StreamEventsRequest { session_id: "a".into(), ..Default::default() };
    let mut grpc_events = berth.sessions().stream_events(watch).await.unwrap().into_inner();
    let http2 =
        client().http2_prior_knowledge().http2_initial_stream_window_size(1024).build().unwrap();
    let stream = |client: &Client, name| {
        client
            .post(format!("{}/berth.v1.{name}", berth.url()))
            .header("content-type", "application/connect+json")
    };
    let (keys, typed) = mpsc::unbounded::<Vec<u8>>();
    keys.unbounded_send(envelope(r#"{"sessionId": "a", "command": "read line; exit 7"}"#)).unwrap();
    let typed = reqwest::Body::wrap_stream(typed.map(std::io::Result::Ok));
    let mut terminal =
        stream(&http2, "WorkspaceService/AttachTerminal").body(typed).send().await.unwrap();
    let events = stream(&client().build().unwrap(), "SessionService/StreamEvents");
    let mut events = events.body(envelope(r#"{"sessionId": "a"}"#)).send().await.unwrap();

    // One reader stalls on the terminal's connection, and one asks for more than TCP can hold.
    let _unread = http2.get(berth.url() + "/openapi.json").send().await.unwrap();
    let describe = "GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n";
    let _also_unread = connect(&berth, &describe.repeat(200)).await;

    let head =
        format!("POST {LIST} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n");
    let (mut trickle, mut drops) =
        connect(&berth, &format!("{head}Content-Length: 9999\r\n\r\n")).await.into_split();
    tokio::spawn(async move {
        while drops.write_all(b" ").await.is_ok() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    });
    let idle = ["", "PRI", HTTP2_PREFACE, &head, describe];
    let idle = idle.map(async |text| until_closed(&mut connect(&berth, text).await).await);
    let (refusal, _) = tokio::join!(until_closed(&mut trickle), futures::future::join_all(idle));
    assert!(refusal.contains("too slowly") && refusal.contains("16 KiB"), "{refusal}");
    let cut_off = r#"berth_rpc_total{method="GET /openapi.json",code="CANCELLED"} 2"#;
    eventually("both readers' end", async || berth.metrics().await.contains(cut_off).then_some(()))
        .await;

    keys.unbounded_send(envelope(r#"{"input": "Cg=="}"#)).unwrap();
    read_until(&mut terminal, r#""exitCode":7"#).await;
    let news = SetContextRequest {
        session_id: "a".into(),
        name: "news".into(),
        text: "Still here".into(),
    };
    sessions.set_context(news).await.unwrap();
    read_until(&mut events, "news").await;
    while !format!("{:?}", grpc_events.message().await.unwrap().unwrap()).contains("news") {}
}
