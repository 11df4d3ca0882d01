//! The frame format: `START kind stream length payload END`.
//!
//! `START` and `END` are not zero, so a truncated frame that the next greeting's zeros complete is
//! never mistaken for a real one.

use bytes::{Buf, BufMut, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::Broken;

/// The most that one frame carries. A message up to this size is never copied to reassemble it.
pub const MAX_PAYLOAD: usize = 256 << 10;
pub const HEADER: usize = 14;
const START: u8 = 0xB7;
const END: u8 = 0xB8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Starts a stream.
    Open = 1,
    /// A piece of a message, with more to come.
    Part,
    /// A whole message, or its last piece.
    Message,
    /// The sender has no more messages.
    Finish,
    /// The sender has closed the stream. A payload is the fault that caused that.
    Close,
    /// The sender has consumed this many more bytes.
    Credit,
    /// A whole message that the receiver answers with a `Receipt` as soon as it arrives.
    Bulk,
    /// This much more bulk data has arrived, over all streams.
    Receipt,
}

pub struct Frame {
    pub kind: Kind,
    pub stream: u64,
    pub payload: Bytes,
}

impl Frame {
    /// The number in a `Credit` or a `Receipt`. Zero if it has none.
    pub fn amount(&self) -> usize {
        self.payload[..].try_into().map_or(0, u32::from_le_bytes) as usize
    }
}

pub fn write(out: &mut Vec<u8>, kind: Kind, stream: u64, payload: &[u8]) {
    out.reserve(HEADER + payload.len() + 1);
    out.put_slice(&[START, kind as u8]);
    out.put_u64_le(stream);
    out.put_u32_le(payload.len() as u32);
    out.put_slice(payload);
    out.put_u8(END);
}

pub async fn read(input: &mut (impl AsyncRead + Unpin)) -> Result<Frame, Broken> {
    let mut header = [0; HEADER];
    input.read_exact(&mut header).await?;
    let mut header = &header[..];
    let kind = match (header.get_u8(), header.get_u8()) {
        (START, 1) => Kind::Open,
        (START, 2) => Kind::Part,
        (START, 3) => Kind::Message,
        (START, 4) => Kind::Finish,
        (START, 5) => Kind::Close,
        (START, 6) => Kind::Credit,
        (START, 7) => Kind::Bulk,
        (START, 8) => Kind::Receipt,
        _ => return Err(Broken::Violation("bytes that are not a frame")),
    };
    let stream = header.get_u64_le();
    let length = header.get_u32_le() as usize;
    if length > MAX_PAYLOAD {
        return Err(Broken::Violation("an oversized frame"));
    }
    let mut payload = Vec::with_capacity(length + 1);
    while payload.len() <= length {
        let missing = length + 1 - payload.len();
        if input.read_buf(&mut (&mut payload).limit(missing)).await? == 0 {
            return Err(Broken::Ended);
        }
    }
    if payload.pop() != Some(END) {
        return Err(Broken::Violation("a frame that was cut short"));
    }
    Ok(Frame { kind, stream, payload: payload.into() })
}
