//! File operations. Every path is absolute, and is used with the rights of the sandbox's user.

use bytes::Bytes;
use prost::{Enumeration, Message};

use super::Page;

#[derive(Clone, PartialEq, Message)]
pub struct Read {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    #[prost(uint64, tag = "3")]
    pub limit: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Content {
    #[prost(bytes = "bytes", tag = "1")]
    pub data: Bytes,
    /// The size of the whole file.
    #[prost(uint64, tag = "2")]
    pub size: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Write {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub data: Bytes,
    /// As in the API's `WriteFileRequest`.
    #[prost(bool, tag = "3")]
    pub keep_style: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Edit {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(string, tag = "2")]
    pub old_text: String,
    #[prost(string, tag = "3")]
    pub new_text: String,
    #[prost(bool, tag = "4")]
    pub replace_all: bool,
    /// Made after the first, all or none.
    #[prost(message, repeated, tag = "5")]
    pub more: Vec<Replacement>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Replacement {
    #[prost(string, tag = "1")]
    pub old_text: String,
    #[prost(string, tag = "2")]
    pub new_text: String,
    #[prost(bool, tag = "3")]
    pub replace_all: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct FileInfo {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(enumeration = "FileKind", tag = "2")]
    pub kind: i32,
    #[prost(uint64, tag = "3")]
    pub size: u64,
    #[prost(uint32, tag = "4")]
    pub mode: u32,
    #[prost(int64, tag = "5")]
    pub modified_seconds: i64,
    #[prost(uint32, tag = "6")]
    pub modified_nanos: u32,
    #[prost(string, tag = "7")]
    pub link_target: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Enumeration)]
pub enum FileKind {
    Other = 0,
    File = 1,
    Directory = 2,
    Symlink = 3,
}

#[derive(Clone, PartialEq, Message)]
pub struct List {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(message, required, tag = "2")]
    pub page: Page,
}

#[derive(Clone, PartialEq, Message)]
pub struct Move {
    #[prost(string, tag = "1")]
    pub from: String,
    #[prost(string, tag = "2")]
    pub to: String,
    #[prost(bool, tag = "3")]
    pub overwrite: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Remove {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(bool, tag = "2")]
    pub recursive: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Search {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(string, tag = "2")]
    pub pattern: String,
    /// The most hits to send.
    #[prost(uint32, tag = "3")]
    pub limit: u32,
    #[prost(bool, tag = "4")]
    pub skip_ignored: bool,
    /// Used only by a search by content.
    #[prost(message, required, tag = "5")]
    pub options: GrepOptions,
}

/// As in the API's `GrepRequest`.
#[derive(Clone, PartialEq, Message)]
pub struct GrepOptions {
    #[prost(bool, tag = "1")]
    pub ignore_case: bool,
    #[prost(uint32, tag = "2")]
    pub lines_before: u32,
    #[prost(uint32, tag = "3")]
    pub lines_after: u32,
    #[prost(string, tag = "4")]
    pub glob: String,
    #[prost(string, tag = "5")]
    pub file_type: String,
    #[prost(enumeration = "GrepMode", tag = "6")]
    pub mode: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Enumeration)]
pub enum GrepMode {
    Lines = 0,
    Files = 1,
    Counts = 2,
}

/// As in the API's `SearchProblem`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
pub enum Problem {
    Unreadable = 0,
    Binary = 1,
    Special = 2,
    NotUtf8 = 3,
    IgnoredMatch = 4,
    Ignored = 5,
}

/// The most paths that a search names for one [`Problem`].
pub const MAX_NOTED_PATHS: usize = 50;
/// The most hits with a problem that a search sends.
pub const MAX_NOTES: usize = (Problem::Ignored as usize + 1) * MAX_NOTED_PATHS;

/// A file, or for a search by content one of its lines. Those with a problem come first, in the
/// order of their problems.
#[derive(Clone, PartialEq, Message)]
pub struct Hit {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(uint64, tag = "2")]
    pub line_number: u64,
    #[prost(string, tag = "3")]
    pub line: String,
    #[prost(bool, tag = "4")]
    pub is_context: bool,
    /// How many lines match, or how many files have the problem.
    #[prost(uint64, tag = "5")]
    pub count: u64,
    /// Set if this is not a match but a file that the search left out.
    #[prost(enumeration = "Problem", optional, tag = "6")]
    pub problem: Option<i32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Transfer {
    #[prost(string, tag = "1")]
    pub path: String,
    /// The bytes are a tar archive.
    #[prost(bool, tag = "2")]
    pub archive: bool,
    /// As in the API's `DownloadRequest`.
    #[prost(bool, tag = "3")]
    pub blank_unreadable: bool,
}

/// The most paths in [`Stored`], and their total size.
pub const MAX_STORED_PATHS: usize = 20_000;
pub const MAX_STORED_BYTES: usize = 1 << 20;
/// The most replaced files that [`Stored`] names.
pub const MAX_REPLACED_PATHS: usize = 100;

/// What an upload wrote.
#[derive(Clone, PartialEq, Message)]
pub struct Stored {
    /// The files and links that an upload wrote, or folders that hold them, separated by NULs.
    #[prost(string, tag = "1")]
    pub paths: String,
    /// The digest of each path, as in the API's `WrittenFile`, separated by NULs.
    #[prost(string, tag = "2")]
    pub digests: String,
    /// The first few files whose content was replaced, separated by NULs.
    #[prost(string, tag = "3")]
    pub replaced_paths: String,
    #[prost(int64, tag = "4")]
    pub replaced_count: i64,
}

/// The problems that a download had.
#[derive(Clone, PartialEq, Message)]
pub struct Packed {
    /// One warning for each file that changed or was left out, separated by NULs.
    #[prost(string, tag = "1")]
    pub warnings: String,
    /// Empty unless a file could not be read.
    #[prost(string, tag = "2")]
    pub failure: String,
}
