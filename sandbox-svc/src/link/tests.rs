//! Tests of a link against guests that break the protocol.

use std::time::Duration;

use berth_wire::message::Call;
use berth_wire::{MAX_PAYLOAD, greeting};
use tokio::io::{AsyncWriteExt, BufReader, duplex, split};

use super::fake_guest::{self, LONG_TIMEOUT, connect, never_answer};
use super::{LinkError, MAX_CALLS};

fn frame(kind: u8, stream: u64, length: usize) -> Vec<u8> {
    let header = [&[0xB7, kind][..], &stream.to_le_bytes(), &(length as u32).to_le_bytes()];
    [&header.concat()[..], &vec![1; length], &[0xB8]].concat()
}

#[tokio::test]
async fn protocol_violations_close_the_link() {
    // Stream 1 was the configuration, and 2 is the call below.
    let cases = [
        (b"Segmentation fault\n".to_vec(), "bytes that are not a frame"),
        (frame(3, 2, MAX_PAYLOAD + 1), "an oversized frame"),
        (frame(3, 2, 1000), "more than it had credit for"),
        (frame(3, 2, 0), "more than it had credit for"),
        (frame(6, 2, 4), "credit for bytes that it was never sent"),
        (frame(7, 2, 1000), "more than it had credit for"),
        (frame(8, 0, 4), "a receipt for bytes that it was never sent"),
        (frame(5, 2, 100_000), "an oversized error"),
        (frame(3, 99, 1000), "frames for no stream"),
        (frame(1, 99, 0), "frames for no stream"),
    ];
    for (bytes, violation) in cases {
        let (link, take_over) = fake_guest::start(LONG_TIMEOUT, never_answer).await;
        let mut output = take_over.await;
        let _unread = link.call(Call::Stat("/".into())).await.unwrap();
        tokio::spawn(async move { while output.write_all(&bytes).await.is_ok() {} });
        assert_eq!(link.closed().await, LinkError::Misbehaved(violation));
    }
}

#[tokio::test]
async fn a_greeting_that_is_missing_endless_or_of_another_version_is_refused() {
    let (ours, _silent) = duplex(64 << 10);
    assert_eq!(connect(ours, Duration::from_millis(50)).await.err(), Some(LinkError::Silent));

    let (ours, mut noisy) = duplex(1 << 20);
    tokio::spawn(async move { while noisy.write_all(&[b'y'; 64 << 10]).await.is_ok() {} });
    assert_eq!(connect(ours, LONG_TIMEOUT).await.err(), Some(LinkError::Lost));

    let (ours, theirs) = duplex(64 << 10);
    let (input, mut output) = split(theirs);
    tokio::spawn(
        async move { greeting::answer(&mut BufReader::new(input), &mut output, 99).await },
    );
    assert_eq!(connect(ours, LONG_TIMEOUT).await.err(), Some(LinkError::Version { guest: 99 }));
}

#[tokio::test]
async fn a_call_over_the_limit_is_refused_but_a_cancel_is_not() {
    let (link, _guest) = fake_guest::start(LONG_TIMEOUT, never_answer).await;
    let mut calls = Vec::new();
    for _ in 0..MAX_CALLS {
        calls.push(link.call(Call::Stat("/".into())).await.unwrap());
    }
    assert_eq!(link.call(Call::Stat("/".into())).await.err(), Some(LinkError::Busy));
    assert_eq!(link.cancel("id").await, Ok(()));
    calls.pop();
    assert!(link.call(Call::Stat("/".into())).await.is_ok());
}
