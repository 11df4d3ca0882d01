//! Splits a body into the data of its server-sent events, in bounded memory and linear time.
//!
//! Event names are ignored: all three protocols repeat them in the data.

use bytes::BytesMut;
use tokio_util::codec::{Decoder, LinesCodec, LinesCodecError};

use crate::fault::Fault;

/// The last event of Responses repeats the reply, the instructions and the tools.
pub(crate) const MAX_EVENT_BYTES: usize = 16 << 20;

pub(crate) struct Events {
    lines: LinesCodec,
    buffer: BytesMut,
    data: String,
}

impl Events {
    pub fn new() -> Self {
        let lines = LinesCodec::new_with_max_length(MAX_EVENT_BYTES);
        Self { lines, buffer: BytesMut::new(), data: String::new() }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The data of the next whole event.
    pub fn next(&mut self) -> Result<Option<String>, Fault> {
        while let Some(line) = self.lines.decode(&mut self.buffer).map_err(|error| match error {
            LinesCodecError::MaxLineLengthExceeded => Fault::TooLarge,
            LinesCodecError::Io(_) => Fault::Malformed("an event is not UTF-8".to_owned()),
        })? {
            if let Some(data) = line.trim_start_matches('\u{feff}').strip_prefix("data:") {
                if self.data.len() + data.len() > MAX_EVENT_BYTES {
                    return Err(Fault::TooLarge);
                }
                self.data.push_str(data);
                self.data.push('\n');
            } else if line.is_empty() {
                let data = std::mem::take(&mut self.data);
                if !data.trim().is_empty() {
                    return Ok(Some(data));
                }
            }
        }
        Ok(None)
    }
}
