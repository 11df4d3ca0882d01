//! Tests what forwarded connections do to a session.

use berth_api::v1::event::Kind;
use berth_api::v1::{ForwardPortRequest, ForwardPortResponse, ListPortsRequest};
use berth_tests::{eventually, reason};
use futures::channel::mpsc;
use tonic::{Status, Streaming};

use super::next;
use crate::sessions::{Chat, Stack};

type Connection = (mpsc::UnboundedSender<ForwardPortRequest>, Streaming<ForwardPortResponse>);

async fn connect(chat: &Chat, port: i32) -> Result<Connection, Status> {
    let (requests, all) = mpsc::unbounded();
    let first = ForwardPortRequest { session_id: "a".into(), port, ..Default::default() };
    requests.unbounded_send(first).unwrap();
    let mut responses = chat.workspace().forward_port(all).await?.into_inner();
    assert_eq!(next(&mut responses).await?, Some(ForwardPortResponse::default()));
    Ok((requests, responses))
}

#[tokio::test]
async fn connections_share_a_hold_that_keeps_the_sandbox_awake_and_wakes_it() {
    let stack =
        Stack::with(|it| it.flag("idle-timeout", "2s").flag("sweep-interval", "200ms")).await;
    let chat = stack.chat("a");
    chat.ask(">>> import socket; server = socket.create_server(('127.0.0.1', 8000))").await;
    let mut connections = Vec::new();
    for _ in 0..20 {
        connections.push(connect(&chat, 8000).await.unwrap());
    }
    let held = async || {
        let id = |kind| if let Kind::WorkspaceHeld(it) = kind { Some(it.hold_id) } else { None };
        std::collections::BTreeSet::from_iter(chat.logged(id).await).len()
    };
    assert_eq!(held().await, 1);
    // A session that became idle later is parked, and this one is not.
    let other = stack.chat("b");
    other.ask("$ true").await;
    let is_parked = async || (!other.get().await.sandbox.unwrap().running).then_some(());
    eventually("the other sandbox to be parked", is_parked).await;
    assert!(chat.get().await.sandbox.unwrap().running);
    let (requests, mut responses) = connect(&chat, 8000).await.unwrap();
    drop(requests);
    assert!(next(&mut responses).await.unwrap_err().message().contains("the connection is reset"));
    assert_eq!(reason(chat.archive().await), "SESSION_BUSY");

    // The proxy's port is Berth's own.
    let list = ListPortsRequest { session_id: "a".into(), ..Default::default() };
    let list = async || chat.workspace().list_ports(list.clone()).await.unwrap().into_inner().ports;
    assert_eq!(Vec::from_iter(list().await.iter().map(|it| it.port)), [8000]);
    assert_eq!(reason(connect(&chat, 3128).await), "PORT_CLOSED");

    chat.ask(">>> server.close()").await;
    assert_eq!(reason(next(&mut connections[0].1).await), "CONNECTION_RESET");
    drop(connections);
    let is_running = async || chat.get().await.sandbox.unwrap().running;
    eventually("the sandbox to be parked", async || (!is_running().await).then_some(())).await;
    assert_eq!(list().await, []);
    assert!(!is_running().await);
    assert_eq!(reason(connect(&chat, 8000).await), "PORT_CLOSED");
    assert!(is_running().await);
}
