//! Tests the sandbox service's limits on terminals and forwarded connections.

use berth_api::sandbox::v1::attach_terminal_response::Update;
use berth_api::sandbox::v1::{AttachTerminalRequest, AttachTerminalResponse, ForwardPortRequest};
use berth_tests::{Launch, Service};
use futures::stream;
use serde_json::json;
use tonic::{Code, Status, Streaming};

use crate::client::Client;
use crate::rows::*;
use crate::tally::Tally;
use crate::{KIB, MIB};

/// A call that is attached, and the terminal's `run_id`.
async fn attach(
    service: &Service,
    request: AttachTerminalRequest,
) -> Result<(Streaming<AttachTerminalResponse>, String), Status> {
    let request = AttachTerminalRequest { sandbox_id: "a".into(), ..request };
    let mut responses =
        service.sandboxes().attach_terminal(stream::iter([request])).await?.into_inner();
    let Some(Update::Attached(it)) = responses.message().await?.unwrap().update else { panic!() };
    Ok((responses, it.run_id))
}

fn running(name: usize, command: &str) -> AttachTerminalRequest {
    AttachTerminalRequest {
        terminal_id: name.to_string(),
        command: command.into(),
        ..Default::default()
    }
}

/// Where the output starts.
async fn read_to_end(mut responses: Streaming<AttachTerminalResponse>) -> Option<i64> {
    let mut start = None;
    while let Some(response) = responses.message().await.unwrap() {
        if let Some(Update::Output(output)) = response.update {
            start.get_or_insert(output.offset);
        }
    }
    start
}

#[track_caller]
fn assert_full<T>(result: Result<T, Status>, limit: &str) {
    let refusal = result.map(drop).unwrap_err();
    assert!(
        refusal.code() == Code::ResourceExhausted && refusal.message().contains(limit),
        "{refusal}"
    );
}

#[tokio::test]
async fn terminals_and_connections_are_limited_and_leave_room_for_commands() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    let (api, mut tally) = (Client::sandbox(&service), Tally::default());
    let request =
        json!({ "sandbox_id": "a", "command": "true", "size": { "rows": 1, "columns": 1 } });
    let rows = [
        most("command", 120 * KIB, |n| padded("#", n, "").into()),
        most("term", 64, text),
        most("size.rows", 65_535, number),
        least("size.columns", 1, number),
    ];
    tally.fields(&api, "AttachTerminal", request, rows).await;

    let finished = async |command: &str| {
        let (responses, run_id) = attach(&service, running(0, command)).await.unwrap();
        read_to_end(responses).await;
        AttachTerminalRequest { run_id, ..running(0, "") }
    };
    let is_kept = async |n| {
        let resume = finished(&format!("head -c {n} /dev/zero")).await;
        read_to_end(attach(&service, resume).await.unwrap().0).await == Some(0)
    };
    tally.cuts("recent output", MIB, is_kept).await;
    let is_remembered = async |n| {
        let resume = finished("true").await;
        for _ in 1..n {
            finished("true").await;
        }
        attach(&service, resume).await.is_ok()
    };
    tally.cuts("ended terminals", 8, is_remembered).await;

    let mut attached = Vec::new();
    for number in 0..64 {
        if number == 16 {
            assert_full(attach(&service, running(16, "cat")).await, "16 terminals");
        }
        attached.push(attach(&service, running(number % 16, "cat")).await.unwrap());
    }
    assert_full(attach(&service, running(0, "")).await, "64 clients");

    let listen = "import socket; it = socket.create_server(('127.0.0.1', 65535), backlog=300)";
    api.must("RunPython", json!({ "sandbox_id": "a", "code": listen })).await;
    let connect = async |port| {
        let request =
            ForwardPortRequest { sandbox_id: "a".into(), port, end: true, ..Default::default() };
        service.sandboxes().forward_port(stream::iter([request])).await
    };
    for port in [0, 65_536] {
        assert_eq!(connect(port).await.unwrap_err().code(), Code::InvalidArgument);
    }
    let mut connections = Vec::new();
    for _ in 0..256 {
        connections.push(connect(65_535).await.unwrap());
    }
    assert_full(connect(65_535).await, "256 forwarded connections");
    assert_eq!(sandbox.sh("echo still").await.trim(), "still");
}
