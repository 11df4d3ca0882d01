//! Fuzzes the framing of a Connect stream. The first byte says whether gzip is declared, and how the
//! rest is split. It checks that:
//!
//! - The messages and the error do not depend on how the bytes are split.
//! - No message is over the limit, even after it is decompressed.
//! - Without compression, wrapping the messages of a valid stream gives the same bytes.

#![no_main]

#[allow(dead_code)]
#[path = "../../../orchestrator/src/edge/connect/envelope.rs"]
mod envelope;

use bytes::Bytes;
use envelope::{Fault, Reader};
use libfuzzer_sys::fuzz_target;

const MAX_BYTES: usize = 256;

fuzz_target!(|input: &[u8]| {
    let Some((options, stream)) = input.split_first() else { return };
    let (gzip, piece_size) = (options & 1 == 1, usize::from(options >> 1) + 1);
    let (mut whole, mut split) = (Vec::new(), Vec::new());
    let end = read([stream], gzip, &mut whole);
    assert_eq!(read(stream.chunks(piece_size), gzip, &mut split), end);
    assert_eq!(whole, split);
    assert!(whole.iter().all(|message| message.len() <= MAX_BYTES));
    if end.is_ok() && !gzip {
        let wrapped = whole.iter().flat_map(|message| envelope::wrap(envelope::PLAIN, message));
        assert_eq!(Vec::from_iter(wrapped), stream);
    }
});

fn read<'a>(
    pieces: impl IntoIterator<Item = &'a [u8]>,
    gzip: bool,
    messages: &mut Vec<Bytes>,
) -> Result<(), Fault> {
    let mut reader = Reader::new(MAX_BYTES, gzip);
    for piece in pieces {
        reader.push(piece);
        while let Some(message) = reader.pop()? {
            messages.push(message);
        }
    }
    reader.finish()
}
