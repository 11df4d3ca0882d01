//! Why a snapshot could not be taken, read, restored or deleted.

use std::error::Error;
use std::io::{self, ErrorKind};

use bytesize::ByteSize;
use object_store::path::Path;

use crate::link::tree::{GuestFailure, TreeError};

pub type Result<T> = std::result::Result<T, SnapshotError>;

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("there is no snapshot '{0}'")]
    NotFound(String),
    #[error("the snapshot store cannot be used (see --snapshot-store): {0}")]
    Store(#[source] object_store::Error),
    #[error("the snapshot store's disk is full: {0}; delete sessions or snapshots, or add space")]
    Full(NoSpace),
    #[error("the copy was cancelled, because its sandbox or snapshot was deleted")]
    Cancelled,
    #[error("copying the sandbox's files was cut short, because {0}; try again")]
    Interrupted(Interruption),
    #[error("the snapshot is damaged: {0}")]
    Damaged(Damage),
    #[error("the sandbox's files cannot be copied: {0}")]
    Files(FilesProblem),
}

#[derive(Debug, thiserror::Error)]
pub enum NoSpace {
    /// The operating system's description of the write that failed.
    #[error("{message}")]
    WriteFailed { message: String },
    #[error("no space is left")]
    PinNotStored,
    #[error("{free} is free, and {reserve} is kept in reserve")]
    BelowReserve { free: ByteSize, reserve: ByteSize },
}

#[derive(Debug, thiserror::Error)]
pub enum Interruption {
    #[error(transparent)]
    Guest(GuestFailure),
    #[error("other copies have the memory for listings")]
    NoMemory,
    #[error("files kept being moved or removed")]
    FilesKeptMoving,
    #[error("the store changed under a collection")]
    StoreChanged,
    #[error("the bucket refused a conditional write (If-Match)")]
    ConditionalWriteRefused,
    #[error("it took more than an hour")]
    TimedOut,
}

#[derive(Debug, thiserror::Error)]
pub enum Damage {
    #[error("{0} cannot be read")]
    RootUnreadable(Path),
    #[error(transparent)]
    PageUnreadable(prost::DecodeError),
    #[error("{0} is missing")]
    PackMissing(Path),
    #[error("{0} is cut short")]
    PackTruncated(Path),
    #[error("{0} does not match its hashes")]
    HashMismatch(Path),
    #[error("it may lack files that moved")]
    MayBeIncomplete,
}

/// A problem that repeating the call will not solve.
#[derive(Debug, thiserror::Error)]
pub enum FilesProblem {
    /// The guest reported an error, or listed too many files.
    #[error(transparent)]
    Tree(TreeError),
    #[error("they hold more than {limit}, which is twice disk_bytes; remove some")]
    FilesTooLarge { limit: ByteSize },
    #[error("the snapshot holds {size}; use a sandbox with a larger disk_bytes")]
    SnapshotTooLarge { size: ByteSize },
    #[error("{path_and_reason}; remove or rename it")]
    LeftOut { path_and_reason: String },
    #[error(
        "the snapshot was taken with another {0}, and holds changes that depend on it; \
         use the same, or leave it empty when you create the sandbox"
    )]
    OtherOrigin(&'static str),
    #[error("the snapshot takes files in the volumes from the image; create a sandbox from it")]
    NeedsNewVolumes,
    #[error("the paths that the source does not hold have more than {limit} components in all")]
    TooManyUnlisted { limit: usize },
}

impl SnapshotError {
    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Store(_) | Self::Full(_) | Self::Cancelled | Self::Interrupted(_))
    }
}

impl From<TreeError> for SnapshotError {
    fn from(error: TreeError) -> Self {
        match error {
            TreeError::Guest(failure) => Self::Interrupted(Interruption::Guest(failure)),
            TreeError::Reported { .. } | TreeError::TooManyFiles => {
                Self::Files(FilesProblem::Tree(error))
            }
        }
    }
}

impl From<object_store::Error> for SnapshotError {
    fn from(error: object_store::Error) -> Self {
        let causes = std::iter::successors(error.source(), |&cause| cause.source());
        let full = causes.filter_map(|cause| cause.downcast_ref::<io::Error>()).find(|cause| {
            matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        });
        match full {
            Some(cause) => Self::Full(NoSpace::WriteFailed { message: cause.to_string() }),
            None => Self::Store(error),
        }
    }
}

/// For operations that bypass `object_store` and use a store's directory directly.
impl From<io::Error> for SnapshotError {
    fn from(error: io::Error) -> Self {
        object_store::Error::Generic { store: "directory", source: error.into() }.into()
    }
}
