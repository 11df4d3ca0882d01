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
}

/// A file, or for a search by content one of its lines.
#[derive(Clone, PartialEq, Message)]
pub struct Hit {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(uint64, tag = "2")]
    pub line_number: u64,
    #[prost(string, tag = "3")]
    pub line: String,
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
