//! Fuzzes how the service reads what a guest sends. The first byte is the size of the chunks in
//! which the data arrives, and `script` turns the rest into bytes on the pipe. It checks that:
//!
//! - The chunk size does not affect the result.
//! - The greeting ends at the first welcome with the service's nonce, and nowhere else.
//! - A stream gets only the messages that were sent on it, in order, and loses none without cause.
//! - A stream that nobody reads holds no more than its window.
//! - An answer that decodes is not much larger than its bytes, and encodes to the same answer.

#![no_main]

#[allow(dead_code)]
#[path = "../../../sandbox-svc/tree/src/frames.rs"]
mod tree;

use std::collections::VecDeque;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use berth_wire::message::{
    Boot, Content, Fault, FileInfo, Hit, Listener, Process, TerminalInfo, TerminalUpdate, Update,
};
use berth_wire::{Broken, Connection, MAX_PAYLOAD, Stream, StreamError, greeting};
use bytes::Bytes;
use libfuzzer_sys::fuzz_target;
use prost::Message;
use tokio::io::{AsyncRead, BufReader, ReadBuf};

const WELCOME: &[u8] = b"\xB5berth guest00000000000000000000000000000000";
const WINDOW: usize = 1 << 20;
const PART: u8 = 2;
const MESSAGE: u8 = 3;
const BULK: u8 = 7;

fuzz_target!(|input: &[u8]| {
    let [size, rest @ ..] = input else { return };
    let writes = script(rest);
    let heard = listen(&writes, usize::MAX);
    assert!(heard == listen(&writes, usize::from(*size) + 1), "the pieces changed the result");

    let sent = writes.concat();
    let start = sent.windows(WELCOME.len()).position(|bytes| bytes == WELCOME);
    let greeted = start.and_then(|start| sent[start + WELCOME.len()..].split_first_chunk());
    let version = greeted.map(|(version, _)| u32::from_le_bytes(*version));
    assert_eq!(heard.as_ref().map(|heard| heard.version), version);
    let Some((heard, (_, frames))) = heard.zip(greeted) else { return };

    for (id, inbox) in (1..).zip(&heard.inboxes) {
        let expected = messages(frames, id);
        assert!(expected.starts_with(&inbox.messages), "stream {id} got what was not sent");
        if heard.broken == Broken::Ended
            && !matches!(inbox.end, Some(Err(StreamError::Malformed(_))))
        {
            assert_eq!(inbox.messages.len(), expected.len());
        }
        inbox.messages.iter().filter(|message| message.len() < MAX_PAYLOAD).for_each(decode);
    }
    assert!(heard.inboxes[1].messages.iter().map(Bytes::len).sum::<usize>() <= WINDOW);
});

/// Each step is a letter, a stream, a length, and that many bytes.
fn script(mut input: &[u8]) -> Vec<Vec<u8>> {
    let (mut writes, mut full_frames) = (Vec::new(), 0);
    while let [step, stream, length, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min(usize::from(*length)));
        let frame = |kind: u8, payload: &[u8]| {
            let (stream, length) = (u64::from(stream % 8), payload.len() as u32);
            [&[0xB7, kind], &stream.to_le_bytes()[..], &length.to_le_bytes(), payload, &[0xB8]]
                .concat()
        };
        writes.push(match step {
            b'w' => [WELCOME, bytes].concat(),
            b'1'..=b'8' => frame(step - b'0', bytes),
            b'P' | b'M' | b'C' if full_frames < 5 => {
                full_frames += 1;
                let kind = [PART, MESSAGE, 5][b"PMC".iter().position(|s| s == step).unwrap()];
                frame(kind, &vec![*length; MAX_PAYLOAD])
            }
            _ => bytes.to_vec(),
        });
    }
    writes
}

#[derive(PartialEq)]
struct Heard {
    version: u32,
    broken: Broken,
    inboxes: [Inbox; 2],
}

#[derive(Default, PartialEq)]
struct Inbox {
    messages: Vec<Bytes>,
    end: Option<Result<(), StreamError>>,
}

/// The service reads stream 1 after each write, reads 2 only at the end, and has dropped 3.
fn listen(writes: &[Vec<u8>], size: usize) -> Option<Heard> {
    let mut input =
        BufReader::new(Pipe { writes: writes.iter().map(Vec::as_slice).collect(), size });
    let mut output = tokio::io::sink();
    let version = drive(greeting::greet(&mut input, &mut output, 0), || {}).ok()?;

    let connection = Connection::new();
    let [mut first, mut second, _] = [(); 3].map(|()| connection.open().unwrap());
    drive(first.sender.send_bytes(b"a request"), || {}).unwrap();
    let mut inboxes = <[Inbox; 2]>::default();
    let run = connection.run(&mut input, &mut output, None::<fn(Stream)>);
    let broken = drive(run, || inboxes[0].fill(&mut first));
    connection.close();
    for (inbox, stream) in inboxes.iter_mut().zip([&mut first, &mut second]) {
        inbox.fill(stream);
        assert!(inbox.end.is_some(), "a stream outlived its connection");
    }
    Some(Heard { version, broken, inboxes })
}

impl Inbox {
    fn fill(&mut self, stream: &mut Stream) {
        while self.end.is_none()
            && let Poll::Ready(next) = poll(pin!(stream.receiver.receive_bytes()))
        {
            match next {
                Ok(Some(message)) => self.messages.push(message),
                end => self.end = Some(end.map(drop)),
            }
        }
    }
}

/// The messages of one stream, according to a simple reference parser.
fn messages(mut frames: &[u8], id: u64) -> Vec<Bytes> {
    let (mut messages, mut partial) = (Vec::new(), Vec::new());
    while let Some(([0xB7, kind, stream @ .., a, b, c, d], rest)) = frames.split_first_chunk::<14>()
        && let Some((payload, [0xB8, rest @ ..])) =
            rest.split_at_checked(u32::from_le_bytes([*a, *b, *c, *d]) as usize)
    {
        frames = rest;
        match *kind {
            _ if u64::from_le_bytes(*stream) != id => {}
            PART => partial.extend_from_slice(payload),
            MESSAGE | BULK => {
                messages.push([&std::mem::take(&mut partial), payload].concat().into())
            }
            4 | 5 => break,
            _ => {}
        }
    }
    messages
}

fn decode(bytes: &Bytes) {
    fn as_a<M: Message + Default + PartialEq>(bytes: &Bytes) {
        let Ok(answer) = M::decode(bytes.clone()) else { return };
        let again = answer.encode_to_vec();
        assert!(again.len() <= bytes.len() + 32);
        assert!(M::decode(&again[..]) == Ok(answer));
    }
    as_a::<Boot>(bytes);
    as_a::<Listener>(bytes);
    as_a::<TerminalInfo>(bytes);
    as_a::<TerminalUpdate>(bytes);
    as_a::<Content>(bytes);
    as_a::<Fault>(bytes);
    as_a::<FileInfo>(bytes);
    as_a::<Hit>(bytes);
    as_a::<Process>(bytes);
    as_a::<Update>(bytes);
    as_a::<tree::ReplyFrame>(bytes);
}

/// Delivers each write in chunks, and returns `Pending` once after each.
struct Pipe<'a> {
    writes: VecDeque<&'a [u8]>,
    size: usize,
}

impl AsyncRead for Pipe<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let size = self.size;
        match self.writes.front_mut() {
            None => {}
            Some([]) => {
                self.writes.pop_front();
                return Poll::Pending;
            }
            Some(write) => {
                // A full frame in the smallest chunks would take most of the run.
                let size = if write.len() > 512 { size.max(write.len() - 512) } else { size };
                let size = size.min(write.len()).min(buffer.remaining());
                buffer.put_slice(write.split_off(..size).unwrap());
            }
        }
        Poll::Ready(Ok(()))
    }
}

fn drive<T>(future: impl Future<Output = T>, mut meanwhile: impl FnMut()) -> T {
    let mut future = pin!(future);
    loop {
        match poll(future.as_mut()) {
            Poll::Ready(result) => return result,
            Poll::Pending => meanwhile(),
        }
    }
}

fn poll<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}
