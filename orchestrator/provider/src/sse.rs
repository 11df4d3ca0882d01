//! Splits a body into the data of its server-sent events, in bounded memory and linear time.
//!
//! Lines other than `data:` are ignored. That includes event names, which all three protocols
//! repeat in the data, and whatever a proxy adds to keep the connection open.

use bytes::BytesMut;
use tokio_util::codec::{AnyDelimiterCodec, Decoder};

use crate::error::{CallError, Malformed};

/// The last event of Responses repeats the reply, the instructions and the tools.
pub(crate) const MAX_EVENT_BYTES: usize = 16 << 20;

pub(crate) struct Events {
    lines: AnyDelimiterCodec,
    buffer: BytesMut,
    data: String,
}

impl Events {
    pub fn new() -> Self {
        let lines =
            AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_EVENT_BYTES);
        Self { lines, buffer: BytesMut::new(), data: String::new() }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The data of the next whole event.
    pub fn next(&mut self) -> Result<Option<String>, CallError> {
        // The codec's only error is a line that is too long.
        while let Some(line) =
            self.lines.decode(&mut self.buffer).map_err(|_| CallError::TooLarge)?
        {
            let line = line.strip_suffix(b"\r").unwrap_or(&line);
            let (line, is_malformed) = encoding_rs::UTF_8.decode_with_bom_removal(line);
            if is_malformed {
                return Err(Malformed::NotUtf8.into());
            }
            if let Some(data) = line.strip_prefix("data:") {
                if self.data.len() + data.len() > MAX_EVENT_BYTES {
                    return Err(CallError::TooLarge);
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
