//! An execution's output so far, with redrawn lines condensed.

use bytes::Bytes;
use prost::Message;

use super::Offsets;

#[derive(Clone, PartialEq, Message)]
pub struct Condense {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, required, tag = "2")]
    pub since: Offsets,
}

#[derive(Clone, PartialEq, Message)]
pub struct Condensed {
    #[prost(bytes = "bytes", tag = "1")]
    pub stdout: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub stderr: Bytes,
    #[prost(message, required, tag = "3")]
    pub lengths: Offsets,
}

/// The most that a guest sends for one stream.
pub const MAX_CONDENSED_BYTES: usize = 2 << 20;
