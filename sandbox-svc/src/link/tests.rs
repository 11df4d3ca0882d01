//! A link against guests that misbehave.

use std::time::Duration;

use berth_api::sandbox::v1::{ExecRequest, GlobRequest, RunPythonRequest};
use berth_shared::status;
use berth_wire::message::{Boot, Call, Chunk, Display, Event, Hit, Request, Update};
use berth_wire::{Connection, MAX_PAYLOAD, Sender, Stream, greeting};
use tokio::io::{AsyncWriteExt, BufReader, DuplexStream, WriteHalf, duplex, split};
use tokio::sync::oneshot;
use tokio_util::io::ReaderStream;

use super::{Link, LinkError, MAX_CALLS, PATIENCE, Settings};
use crate::data;

type RawOutput = WriteHalf<DuplexStream>;

async fn connect(pipe: DuplexStream, patience: Duration) -> Result<Link, LinkError> {
    let (output, input) = split(pipe);
    Link::connect_with_patience(ReaderStream::new(output), input, Settings::default(), patience)
        .await
}

/// A guest that starts well and gives every client's call to `answer`. Awaiting the returned future
/// stops it and yields its output, for writing anything at all.
async fn guest<F: Future<Output = ()> + Send + 'static>(
    patience: Duration,
    answer: fn(Sender) -> F,
) -> (Link, impl Future<Output = RawOutput>) {
    let (ours, theirs) = duplex(64 << 10);
    let (stop, stopped) = oneshot::channel::<()>();
    let accept = move |mut stream: Stream| {
        tokio::spawn(async move {
            match stream.receiver.receive::<Request>().await.unwrap().call.unwrap() {
                Call::Configure(_) | Call::Ping(()) | Call::Cancel(_) => {
                    stream
                        .sender
                        .send(&Boot { id: "boot".into(), takes_secrets: true })
                        .await
                        .unwrap();
                }
                _ => answer(stream.sender).await,
            }
        });
    };
    let serving = tokio::spawn(async move {
        let (input, mut output) = split(theirs);
        let (mut input, connection) = (BufReader::new(input), Connection::new());
        greeting::answer(&mut input, &mut output, greeting::VERSION).await.unwrap();
        tokio::select! {
            _ = connection.run(&mut input, &mut output, Some(accept)) => {}
            Ok(()) = stopped => {}
        }
        output
    });
    let take_over = async {
        stop.send(()).unwrap();
        serving.await.unwrap()
    };
    (connect(ours, patience).await.unwrap(), take_over)
}

async fn never(sender: Sender) {
    sender.abandoned().await;
}

async fn forever(sender: Sender, message: impl prost::Message) {
    while sender.send(&message).await.is_ok() {}
}

fn frame(kind: u8, stream: u64, length: usize) -> Vec<u8> {
    let header = [&[0xB7, kind][..], &stream.to_le_bytes(), &(length as u32).to_le_bytes()];
    [&header.concat()[..], &vec![1; length], &[0xB8]].concat()
}

#[tokio::test]
async fn bytes_that_break_the_rules_end_the_link() {
    // Stream 1 was the configuration, and 2 is the call below.
    let cases = [
        (b"Segmentation fault\n".to_vec(), "bytes that are not a frame"),
        (frame(3, 2, MAX_PAYLOAD + 1), "an oversized frame"),
        (frame(3, 2, 1000), "more than it had credit for"),
        (frame(3, 2, 0), "more than it had credit for"),
        (frame(6, 2, 4), "credit for bytes that it was never sent"),
        (frame(5, 2, 100_000), "an oversized error"),
        (frame(3, 99, 1000), "frames for no stream"),
        (frame(1, 99, 0), "frames for no stream"),
    ];
    for (bytes, complaint) in cases {
        let (link, take_over) = guest(PATIENCE, never).await;
        let mut output = take_over.await;
        let _unread = link.call(Call::Stat("/".into())).await.unwrap();
        tokio::spawn(async move { while output.write_all(&bytes).await.is_ok() {} });
        assert_eq!(link.closed().await, LinkError::Misbehaved(complaint));
    }
}

#[tokio::test]
async fn answers_that_are_oversized_endless_or_nonsense_end_the_link_and_leave_the_outcome_unknown()
{
    async fn check<F: Future<Output = ()> + Send + 'static>(
        answer: fn(Sender) -> F,
        complaint: &'static str,
    ) {
        let (link, _guest) = guest(PATIENCE, answer).await;
        let error = data::run_python(&link, RunPythonRequest::default()).await.unwrap_err();
        assert_eq!(status::reason(&error).as_deref(), Some("OUTCOME_UNKNOWN"));
        assert_eq!(link.closed().await, LinkError::Misbehaved(complaint));
    }
    fn update(event: Event) -> Update {
        Update { event: Some(event) }
    }
    check(
        |to| async move { drop(to.send_bytes(&vec![0; 18 << 20]).await) },
        "an oversized message",
    )
    .await;
    check(
        |to| async move { drop(to.send_bytes(&[0xFF; 20]).await) },
        "a message that does not decode",
    )
    .await;
    check(|to| forever(to, Update::default()), "an update that makes no sense").await;
    let output = |to| forever(to, update(Event::Stdout(Chunk::default())));
    check(output, "output that nobody asked for").await;
    let displays = |to| forever(to, update(Event::Display(Display::default())));
    check(displays, "more rich results than a cell may have").await;
}

#[tokio::test]
async fn an_endless_list_is_cut_off() {
    let (link, _guest) = guest(PATIENCE, |to| forever(to, Hit::default())).await;
    let request = GlobRequest { pattern: "*".into(), ..GlobRequest::default() };
    let found = data::glob(&link, request).await.unwrap();
    assert_eq!((found.paths.len(), found.truncated), (1000, true));
}

#[tokio::test]
async fn silence_ends_the_link_and_its_calls() {
    let (link, take_over) = guest(Duration::from_secs(2), never).await;
    let _still_open = take_over.await;
    let error = data::exec(&link, ExecRequest::default()).await.unwrap_err();
    assert_eq!(status::reason(&error).as_deref(), Some("OUTCOME_UNKNOWN"));
    assert_eq!(link.closed().await, LinkError::Silent);

    let error = data::exec(&link, ExecRequest::default()).await.unwrap_err();
    assert_eq!((error.code(), status::reason(&error)), (tonic::Code::Unavailable, None));
}

#[tokio::test]
async fn a_greeting_that_is_missing_endless_or_of_another_version_is_refused() {
    let (ours, _mute) = duplex(64 << 10);
    assert_eq!(connect(ours, Duration::from_millis(50)).await.err(), Some(LinkError::Silent));

    let (ours, mut babbler) = duplex(1 << 20);
    tokio::spawn(async move { while babbler.write_all(&[b'y'; 64 << 10]).await.is_ok() {} });
    assert_eq!(connect(ours, PATIENCE).await.err(), Some(LinkError::Lost));

    let (ours, theirs) = duplex(64 << 10);
    let (input, mut output) = split(theirs);
    tokio::spawn(
        async move { greeting::answer(&mut BufReader::new(input), &mut output, 99).await },
    );
    assert_eq!(connect(ours, PATIENCE).await.err(), Some(LinkError::Version { guest: 99 }));
}

#[tokio::test]
async fn one_call_too_many_is_refused_but_a_cancel_is_not() {
    let (link, _guest) = guest(PATIENCE, never).await;
    let mut calls = Vec::new();
    for _ in 0..MAX_CALLS {
        calls.push(link.call(Call::Stat("/".into())).await.unwrap());
    }
    assert_eq!(link.call(Call::Stat("/".into())).await.err(), Some(LinkError::Busy));
    assert_eq!(link.cancel("id").await, Ok(()));
    calls.pop();
    assert!(link.call(Call::Stat("/".into())).await.is_ok());
}
