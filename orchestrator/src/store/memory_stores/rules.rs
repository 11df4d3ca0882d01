//! What a memory store may hold. The same rules bind clients and sessions.

use std::sync::LazyLock;

use regex::Regex;
use sha2::{Digest, Sha256};

pub const MAX_FILE_BYTES: usize = 100 << 10;
pub const MAX_FILES: i64 = 2_000;
pub const MAX_STORE_BYTES: i64 = 32 << 20;
/// A version is removed once it is not current, and the store has this many later ones.
pub const KEPT_VERSIONS: i64 = 100_000;
pub const MAX_PATH_BYTES: usize = 1_024;
const MAX_SEGMENTS: usize = 20;
/// No file system takes a longer name.
const MAX_SEGMENT_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("memory_store_id: there is no memory store {0:?}")]
    NoStore(String),
    #[error("memory_file_id: the store has no file {0:?}")]
    NoFile(String),
    #[error("memory_version_id: the store has no version {0:?}")]
    NoVersion(String),
    #[error("memory_store_id: there is already a memory store {0:?}")]
    StoreExists(String),
    #[error("memory_store_id: the memory store {0:?} is archived")]
    Archived(String),
    #[error("path: it conflicts with the file {path:?} ({file_id})")]
    PathTaken { path: String, file_id: String },
    #[error("the file has changed, and its SHA-256 is now {0}; read it again")]
    Changed(String),
    #[error("memory_version_id: it is the file's current version; change or delete the file first")]
    Current,
    #[error("the memory store has its limit of {MAX_FILES} files; delete some")]
    TooManyFiles,
    #[error(
        "the memory store would be over its limit of {MAX_STORE_BYTES} bytes; delete some files"
    )]
    TooManyBytes,
}

/// Why a text is not a file's path. Each message follows the word "path".
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadPath {
    #[error("does not start with '/'")]
    Relative,
    #[error("is longer than {MAX_PATH_BYTES} bytes")]
    TooLong,
    #[error("has more than {MAX_SEGMENTS} segments")]
    TooDeep,
    #[error("has a segment that is empty, '.' or '..'")]
    BadSegment,
    #[error("has a segment that is longer than {MAX_SEGMENT_BYTES} bytes")]
    LongSegment,
    #[error("has a control, format or line-separating character")]
    Invisible,
    #[error("is not in Unicode Normalization Form C")]
    NotNormalized,
}

pub fn check_path(path: &str) -> Result<(), BadPath> {
    static INVISIBLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]").expect("the pattern is valid"));
    let segments = path.strip_prefix('/').ok_or(BadPath::Relative)?.split('/');
    if path.len() > MAX_PATH_BYTES {
        Err(BadPath::TooLong)
    } else if segments.clone().count() > MAX_SEGMENTS {
        Err(BadPath::TooDeep)
    } else if segments.clone().any(|segment| ["", ".", ".."].contains(&segment)) {
        Err(BadPath::BadSegment)
    } else if segments.clone().any(|segment| segment.len() > MAX_SEGMENT_BYTES) {
        Err(BadPath::LongSegment)
    } else if INVISIBLE.is_match(path) {
        Err(BadPath::Invisible)
    } else if !unicode_normalization::is_nfc(path) {
        Err(BadPath::NotNormalized)
    } else {
        Ok(())
    }
}

pub fn sha256(content: &str) -> String {
    hex::encode(Sha256::digest(content))
}
