//! Terminals: pseudo-terminals that the guest keeps by id, with their recent output.

use bytes::Bytes;
use prost::{Message, Oneof};

use super::Chunk;

/// Attaches to a terminal. With no `run_id`, it is started unless it is running.
#[derive(Clone, PartialEq, Message)]
pub struct Attach {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub run_id: String,
    /// Empty means an interactive shell.
    #[prost(string, tag = "3")]
    pub command: String,
    #[prost(string, tag = "4")]
    pub term: String,
    #[prost(message, optional, tag = "5")]
    pub size: Option<Size>,
    #[prost(uint64, tag = "6")]
    pub output_offset: u64,
    /// If this is empty, the offsets of [`Keys`] are not read.
    #[prost(string, tag = "7")]
    pub writer_id: String,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Size {
    #[prost(uint32, tag = "1")]
    pub rows: u32,
    #[prost(uint32, tag = "2")]
    pub columns: u32,
}

/// What an attached client sends.
#[derive(Clone, PartialEq, Message)]
pub struct Keys {
    #[prost(bytes = "bytes", tag = "1")]
    pub data: Bytes,
    /// How many bytes the writer has sent before these.
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    #[prost(message, optional, tag = "3")]
    pub size: Option<Size>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TerminalUpdate {
    #[prost(oneof = "TerminalEvent", tags = "1, 2, 3")]
    pub event: Option<TerminalEvent>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum TerminalEvent {
    #[prost(message, tag = "1")]
    Output(Chunk),
    /// How many of the writer's bytes have been typed.
    #[prost(uint64, tag = "2")]
    Typed(u64),
    /// Always the last event.
    #[prost(int32, tag = "3")]
    Exited(i32),
}

#[derive(Clone, PartialEq, Message)]
pub struct TerminalInfo {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub run_id: String,
    /// Truncated if it is long.
    #[prost(string, tag = "3")]
    pub command: String,
    /// Milliseconds since the Unix epoch.
    #[prost(uint64, tag = "4")]
    pub started_ms: u64,
    #[prost(int32, tag = "5")]
    pub attachments: i32,
}
