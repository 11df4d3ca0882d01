//! The framing of a stream's messages: a byte of flags, a 32-bit length, and the payload. gRPC frames
//! its messages in the same way.

use std::io::Read;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flate2::read::MultiGzDecoder;

pub const PLAIN: u8 = 0;
const COMPRESSED: u8 = 1;
pub const END_OF_STREAM: u8 = 2;

const HEADER_BYTES: usize = 5;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("a message is too large")]
    TooLarge,
    #[error("a message has the flags {0:#04x}; put a zero byte and a 32-bit length before each")]
    Flags(u8),
    #[error("a message is compressed, but connect-content-encoding does not say how")]
    UndeclaredCompression,
    #[error("a message is not valid gzip")]
    Gzip,
    #[error("it ends in the middle of a message")]
    Truncated,
}

pub fn wrap(flags: u8, payload: &[u8]) -> Bytes {
    let mut envelope = BytesMut::with_capacity(HEADER_BYTES + payload.len());
    envelope.put_u8(flags);
    envelope.put_u32(payload.len() as u32);
    envelope.put_slice(payload);
    envelope.freeze()
}

/// Splits bytes into messages, however they arrive.
pub struct Reader {
    buffer: BytesMut,
    max_bytes: usize,
    gzip: bool,
}

impl Reader {
    /// `max_bytes` bounds a message both before and after it is decompressed.
    pub fn new(max_bytes: usize, gzip: bool) -> Self {
        Self { buffer: BytesMut::new(), max_bytes, gzip }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next message, if all of it has arrived.
    pub fn pop(&mut self) -> Result<Option<Bytes>, Fault> {
        let Some(&[flags, length @ ..]) = self.buffer.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        match flags {
            PLAIN => {}
            COMPRESSED if self.gzip => {}
            COMPRESSED => return Err(Fault::UndeclaredCompression),
            _ => return Err(Fault::Flags(flags)),
        }
        let length = u32::from_be_bytes(length) as usize;
        if length > self.max_bytes {
            return Err(Fault::TooLarge);
        }
        if self.buffer.len() - HEADER_BYTES < length {
            return Ok(None);
        }
        self.buffer.advance(HEADER_BYTES);
        let payload = self.buffer.split_to(length).freeze();
        if flags == COMPRESSED {
            gunzip(&payload, self.max_bytes).map(Some)
        } else {
            Ok(Some(payload))
        }
    }

    /// Call this at the end of the stream, once every message has been taken.
    pub fn finish(&self) -> Result<(), Fault> {
        if self.buffer.is_empty() { Ok(()) } else { Err(Fault::Truncated) }
    }
}

pub fn gunzip(compressed: &[u8], max_bytes: usize) -> Result<Bytes, Fault> {
    let mut plain = Vec::new();
    // The protocol leaves an empty message as it is.
    if !compressed.is_empty() {
        let mut decoder =
            MultiGzDecoder::new(compressed).take((max_bytes as u64).saturating_add(1));
        decoder.read_to_end(&mut plain).map_err(|_| Fault::Gzip)?;
    }
    if plain.len() > max_bytes { Err(Fault::TooLarge) } else { Ok(plain.into()) }
}
