//! Tests of both ends of a connection, joined by in-memory pipes.

#![allow(clippy::unwrap_used, reason = "the tests' helpers may fail as the tests do")]

use std::sync::Arc;

use berth_wire::greeting::{self, VERSION};
use berth_wire::message::{Cause, Fault};
use berth_wire::{Connection, MAX_BULK, MAX_PAYLOAD, Stream, StreamError};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex, split};
use tokio::sync::mpsc;

/// Serves connection after connection, as a guest does, and hands over their streams.
fn guest() -> (DuplexStream, mpsc::UnboundedReceiver<Stream>) {
    let (ours, theirs) = duplex(64 << 10);
    let (opened, streams) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let (input, mut output) = split(ours);
        let mut input = BufReader::new(input);
        while greeting::answer(&mut input, &mut output, VERSION).await.is_ok() {
            let connection = Connection::new();
            connection.run(&mut input, &mut output, Some(|stream| drop(opened.send(stream)))).await;
            connection.close();
        }
    });
    (theirs, streams)
}

async fn greet(pipe: &mut DuplexStream, nonce: u128) {
    let (input, mut output) = split(pipe);
    assert_eq!(
        greeting::greet(&mut BufReader::new(input), &mut output, nonce).await.unwrap(),
        VERSION
    );
}

async fn connect(mut pipe: DuplexStream) -> Arc<Connection> {
    greet(&mut pipe, 2).await;
    let connection = Connection::new();
    let running = connection.clone();
    tokio::spawn(async move {
        let (input, mut output) = split(pipe);
        running.run(&mut BufReader::new(input), &mut output, None::<fn(Stream)>).await;
        running.close();
    });
    connection
}

/// The bytes that open a stream and send it one message.
async fn recorded_call(message: &[u8]) -> Vec<u8> {
    let (mut recording, mut output) = duplex(1 << 20);
    let (_silent, input) = duplex(1);
    let connection = Connection::new();
    let stream = connection.open().unwrap();
    stream.sender.send_bytes(message).await.unwrap();
    let mut bytes = Vec::with_capacity(1 << 20);
    let mut input = BufReader::new(input);
    tokio::select! {
        broken = connection.run(&mut input, &mut output, None::<fn(Stream)>) => panic!("{broken}"),
        _ = recording.read_buf(&mut bytes) => bytes,
    }
}

#[tokio::test]
async fn a_frame_cut_at_any_byte_is_dropped_and_the_next_connection_works() {
    let short = recorded_call(b"rm -r build").await;
    let long = recorded_call(&[7; MAX_PAYLOAD]).await;
    let short_cuts = (0..short.len()).map(|cut| &short[..cut]);
    for sent in short_cuts.chain([29, 30, long.len() / 2, long.len() - 1].map(|cut| &long[..cut])) {
        let (mut pipe, mut streams) = guest();
        greet(&mut pipe, 1).await;
        pipe.write_all(sent).await.unwrap();

        let connection = connect(pipe).await;
        let ours = connection.open().unwrap();
        ours.sender.send_bytes(b"fresh").await.unwrap();
        let first_message = loop {
            if let Ok(message) = streams.recv().await.unwrap().receiver.receive_bytes().await {
                break message.unwrap();
            }
        };
        assert_eq!(first_message, "fresh", "after {} bytes", sent.len());
    }
}

#[tokio::test]
async fn output_for_an_earlier_connection_is_skipped() {
    let (mut pipe, mut streams) = guest();
    greet(&mut pipe, 1).await;
    pipe.write_all(&recorded_call(b"download").await).await.unwrap();
    let old = streams.recv().await.unwrap();
    old.sender.send_bytes(&b"\xB5berth guest".repeat(20_000)).await.unwrap();
    pipe.read_exact(&mut [0; 100]).await.unwrap();

    let mut ours = connect(pipe).await.open().unwrap();
    ours.sender.finish().await.unwrap();
    streams.recv().await.unwrap().sender.send_bytes(b"fresh").await.unwrap();
    assert_eq!(ours.receiver.receive_bytes().await, Ok(Some("fresh".into())));
    assert!(old.sender.is_abandoned());
}

#[tokio::test]
async fn an_unread_stream_blocks_only_its_own_sender() {
    let (pipe, mut streams) = guest();
    let connection = connect(pipe).await;
    let upload = connection.open().unwrap();
    let content: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(20_000);
    let sent = content.clone();
    let uploading = tokio::spawn(async move { upload.sender.send_bytes(&sent).await });
    let mut stalled = streams.recv().await.unwrap();

    for _ in 0..100 {
        let cancel = connection.open().unwrap();
        cancel.sender.send_bytes(b"cancel").await.unwrap();
        let mut arrived = streams.recv().await.unwrap();
        assert_eq!(arrived.receiver.receive_bytes().await, Ok(Some("cancel".into())));
    }
    assert!(!uploading.is_finished());
    assert!(stalled.receiver.receive_bytes().await == Ok(Some(content.into())));
}

#[tokio::test]
async fn a_fault_arrives_after_the_messages_before_it() {
    let (pipe, mut streams) = guest();
    let mut ours = connect(pipe).await.open().unwrap();
    ours.sender.finish().await.unwrap();
    let theirs = streams.recv().await.unwrap();
    let fault = Fault::new(Cause::Denied, "no");
    theirs.sender.send_bytes(b"half").await.unwrap();
    theirs.sender.fail(&fault);

    assert_eq!(ours.receiver.receive_bytes().await, Ok(Some("half".into())));
    assert_eq!(ours.receiver.receive_bytes().await, Err(StreamError::Fault(fault)));
}

#[tokio::test]
async fn a_spliced_socket_can_answer_after_its_input_has_ended() {
    let (pipe, mut streams) = guest();
    let (mut client, near) = duplex(1024);
    let (mut server, far) = duplex(1024);
    tokio::spawn(connect(pipe).await.open().unwrap().splice(near));
    client.write_all(b"question").await.unwrap();
    client.shutdown().await.unwrap();
    tokio::spawn(streams.recv().await.unwrap().splice(far));

    let mut question = String::new();
    let mut answer = Vec::new();
    server.read_to_string(&mut question).await.unwrap();
    tokio::spawn(async move { server.write_all(&[1; 3 << 20]).await });
    client.read_to_end(&mut answer).await.unwrap();
    assert_eq!((question.as_str(), answer.len()), ("question", 3 << 20));
}

#[tokio::test]
async fn a_call_waits_behind_little_bulk_data_however_much_the_pipe_holds() {
    let (ours, mut theirs) = duplex(64 << 20);
    let connection = Connection::new();
    let running = connection.clone();
    tokio::spawn(async move {
        let (input, mut output) = split(ours);
        running.run(&mut BufReader::new(input), &mut output, None::<fn(Stream)>).await
    });
    for _ in 0..8 {
        let stream = connection.open().unwrap();
        tokio::spawn(async move { while stream.sender.send_bulk(&[0; MAX_BULK]).await.is_ok() {} });
    }
    for _ in 0..1000 {
        tokio::task::yield_now().await;
    }
    let call = connection.open().unwrap();
    call.sender.send_bytes(b"urgent").await.unwrap();
    let mut sent = Vec::new();
    while !sent.windows(6).any(|bytes| bytes == b"urgent") {
        theirs.read_buf(&mut sent).await.unwrap();
    }
    assert!((MAX_BULK..3 * MAX_BULK).contains(&sent.len()), "{}", sent.len());
}
