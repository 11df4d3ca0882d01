//! Executions: work that the guest keeps by id, so that requesting it twice runs it once.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::{Enumeration, Message, Oneof};

use super::{Edit, Write};

/// How much of each end of a stream an [`Excerpt`] holds.
pub const EXCERPT_END: usize = 512 << 10;
/// The most rich results that one cell has, and their total size.
pub const MAX_DISPLAYS: usize = 64;
pub const MAX_DISPLAY_BYTES: usize = 12 << 20;

/// Starts `job` unless `id` is known, and then reports on the execution with that id.
#[derive(Clone, PartialEq, Message)]
pub struct Execute {
    #[prost(string, tag = "1")]
    pub id: String,
    /// If unset, the execution must already exist.
    #[prost(oneof = "Job", tags = "2, 3, 4, 5, 6, 10, 11, 20")]
    pub job: Option<Job>,
    /// Zero means no limit.
    #[prost(uint64, tag = "7")]
    pub timeout_ms: u64,
    /// Stream the output from these offsets, before the result.
    #[prost(message, optional, tag = "8")]
    pub follow: Option<Offsets>,
    /// The answer to the tool call that the cell is waiting for.
    #[prost(message, optional, tag = "9")]
    pub answer: Option<ToolAnswer>,
    /// Follow only the output so far, and answer [`Event::Running`] instead of waiting.
    #[prost(bool, tag = "21")]
    pub peek: bool,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Job {
    #[prost(message, tag = "2")]
    Command(Program),
    #[prost(message, tag = "3")]
    Cell(Program),
    /// Answered with one [`Process`] as soon as it has started.
    #[prost(message, tag = "4")]
    Process(Program),
    #[prost(message, tag = "5")]
    Write(Write),
    #[prost(message, tag = "6")]
    Edit(Edit),
    /// A write that picks another name rather than replace an existing file.
    #[prost(message, tag = "10")]
    Add(Write),
    #[prost(message, tag = "11")]
    OneShot(OneShot),
    /// Ends as soon as the input is queued.
    #[prost(message, tag = "20")]
    Input(Input),
}

/// A command that runs in a process of its own, and shares no shell's state.
#[derive(Clone, PartialEq, Message)]
pub struct OneShot {
    /// If this is empty, a new shell runs `command`.
    #[prost(string, repeated, tag = "1")]
    pub argv: Vec<String>,
    #[prost(string, tag = "2")]
    pub command: String,
    /// Absolute. Empty means the work folder.
    #[prost(string, tag = "3")]
    pub cwd: String,
    #[prost(btree_map = "string, string", tag = "4")]
    pub env: BTreeMap<String, String>,
    /// Empty means the sandbox's.
    #[prost(string, tag = "5")]
    pub user: String,
    #[prost(bytes = "bytes", tag = "6")]
    pub stdin: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct Program {
    #[prost(string, tag = "1")]
    pub source: String,
    /// The name of the shell or Python interpreter.
    #[prost(string, tag = "2")]
    pub interpreter: String,
    /// Replace the interpreter with a fresh one first.
    #[prost(bool, tag = "3")]
    pub restart: bool,
    /// A command's input.
    #[prost(bytes = "bytes", tag = "4")]
    pub stdin: Bytes,
    /// Give a background process a pipe for input.
    #[prost(bool, tag = "5")]
    pub open_stdin: bool,
    /// The tools that a cell may call.
    #[prost(string, repeated, tag = "6")]
    pub tools: Vec<String>,
    /// The absolute directory for this command or process alone. Empty means the shell's.
    #[prost(string, tag = "7")]
    pub cwd: String,
    /// Run in a copy of the shell if it is busy.
    #[prost(bool, tag = "8")]
    pub take_over: bool,
    /// Give a background process a terminal.
    #[prost(bool, tag = "9")]
    pub tty: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Offsets {
    #[prost(uint64, tag = "1")]
    pub stdout: u64,
    #[prost(uint64, tag = "2")]
    pub stderr: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Update {
    #[prost(oneof = "Event", tags = "1, 2, 3, 4, 5, 6")]
    pub event: Option<Event>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Event {
    #[prost(message, tag = "1")]
    Stdout(Chunk),
    #[prost(message, tag = "2")]
    Stderr(Chunk),
    /// Displays come just before the result.
    #[prost(message, tag = "3")]
    Display(Display),
    /// The result, which is always the last event.
    #[prost(message, tag = "4")]
    Ended(Box<ExecutionResult>),
    /// The cell is waiting for a tool call. A follower gets this instead of the result.
    #[prost(message, tag = "5")]
    Asked(ToolRequest),
    /// Ends a peek at an execution that has no result yet.
    #[prost(message, tag = "6")]
    Running(()),
}

#[derive(Clone, PartialEq, Message)]
pub struct Chunk {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(bytes = "bytes", tag = "2")]
    pub data: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct ExecutionResult {
    #[prost(int32, tag = "1")]
    pub exit_code: i32,
    #[prost(message, required, tag = "2")]
    pub stdout: Excerpt,
    #[prost(message, required, tag = "3")]
    pub stderr: Excerpt,
    #[prost(bool, tag = "4")]
    pub timed_out: bool,
    #[prost(bool, tag = "5")]
    pub cancelled: bool,
    /// The interpreter died, during this execution or since the last.
    #[prost(bool, tag = "6")]
    pub restarted: bool,
    #[prost(enumeration = "Limit", tag = "7")]
    pub exceeded: i32,
    /// Set for a cell, and only then.
    #[prost(message, optional, tag = "8")]
    pub cell: Option<CellResult>,
    /// For a write that keeps its file's style: how the file differs from the text that was sent.
    #[prost(string, tag = "11")]
    pub style_note: String,
    /// How many occurrences an edit replaced.
    #[prost(uint32, tag = "9")]
    pub replacements: u32,
    /// The path that an added file was given.
    #[prost(string, tag = "10")]
    pub path: String,
    /// The command ran in a copy of a busy shell.
    #[prost(bool, tag = "20")]
    pub took_over: bool,
}

/// An output stream: all of it in `head`, or else its beginning and its end.
#[derive(Clone, PartialEq, Message)]
pub struct Excerpt {
    #[prost(bytes = "vec", tag = "1")]
    pub head: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub omitted: u64,
    #[prost(bytes = "vec", tag = "3")]
    pub tail: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Enumeration)]
pub enum Limit {
    None = 0,
    Memory = 1,
    Processes = 2,
    Disk = 3,
}

#[derive(Clone, PartialEq, Message)]
pub struct CellResult {
    #[prost(string, tag = "1")]
    pub value: String,
    /// Empty unless the cell raised.
    #[prost(string, tag = "2")]
    pub error_name: String,
    #[prost(string, tag = "3")]
    pub error_message: String,
    #[prost(string, tag = "4")]
    pub traceback: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Display {
    #[prost(string, tag = "1")]
    pub media_type: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub data: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct Process {
    #[prost(string, tag = "1")]
    pub id: String,
    /// Truncated if it is long.
    #[prost(string, tag = "2")]
    pub command: String,
    #[prost(int32, tag = "3")]
    pub pid: i32,
    /// Milliseconds since the Unix epoch.
    #[prost(uint64, tag = "4")]
    pub started_ms: u64,
    /// Unset while it runs.
    #[prost(int32, optional, tag = "5")]
    pub exit_code: Option<i32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Signal {
    #[prost(string, tag = "1")]
    pub id: String,
    /// Such as `TERM` or `SIGTERM`.
    #[prost(string, tag = "2")]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Input {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub data: Bytes,
    #[prost(bool, tag = "3")]
    pub close: bool,
}

pub const MAX_TOOL_REQUEST_BYTES: usize = 1 << 20;

#[derive(Clone, PartialEq, Message)]
pub struct ToolRequest {
    #[prost(uint32, tag = "1")]
    pub index: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub arguments_json: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ToolAnswer {
    #[prost(uint32, tag = "1")]
    pub index: u32,
    #[prost(string, tag = "2")]
    pub text: String,
    #[prost(bool, tag = "3")]
    pub is_error: bool,
}
