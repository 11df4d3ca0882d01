//! Reading the files that apply to a folder and all below it.

use bytes::Bytes;
use prost::Message;

pub const MAX_PROJECT_FILES: usize = 32;
pub const MAX_PROJECT_FILE_BYTES: usize = 32 << 10;

#[derive(Clone, PartialEq, Message)]
pub struct ProjectSearch {
    /// Each folder gives the first of these that it has.
    #[prost(string, repeated, tag = "1")]
    pub names: Vec<String>,
    /// Absolute, or relative to the workspace or to the shell's directory.
    #[prost(string, repeated, tag = "2")]
    pub paths: Vec<String>,
    #[prost(string, tag = "3")]
    pub shell: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ProjectFile {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub data: Bytes,
    #[prost(bool, tag = "3")]
    pub truncated: bool,
}
