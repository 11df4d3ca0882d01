//! Snapshots of a sandbox's workspace and home, in a directory or an S3 bucket.
//!
//! Files are cut into chunks, named by their hash. A snapshot stores only the chunks that its
//! *baseline* lacks: the snapshot last taken of the sandbox or restored into it. New chunks are
//! gathered into packs, so thousands of small files cost a few writes. The listing is stored the
//! same way, in pages, so an unchanged part of it costs nothing either. A snapshot exists once its
//! root has been written, which happens last.

mod backlog;
mod baseline;
mod capture;
mod check;
mod collect;
mod delete;
mod erase;
mod extents;
mod format;
mod in_flight;
mod notes;
mod packs;
mod reserve;
mod restore;
mod room;
mod save;
mod store;

use std::error::Error;
use std::io::{self, ErrorKind};

pub use backlog::Unwanted;
pub use baseline::Baseline;
pub use check::Contents;
pub use collect::Scope;
pub use format::Root;
pub use in_flight::Ticket;
pub use room::Room;
pub use save::{Order, SaveOptions, refuse_left_out};
pub use store::{Location, Store};

use crate::tree::TreeError;

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("there is no snapshot '{0}'")]
    NotFound(String),
    #[error("the snapshot store cannot be used (see --snapshot-store): {0}")]
    Store(#[source] object_store::Error),
    #[error("the snapshot store's disk is full: {0}; delete sessions or snapshots, or add space")]
    Full(String),
    #[error("the copy was cancelled, because its sandbox or snapshot was deleted")]
    Cancelled,
    #[error("copying the sandbox's files was cut short, because {0}; try again")]
    Interrupted(String),
    #[error("the snapshot is damaged: {0}")]
    Damaged(String),
    #[error("the sandbox's files cannot be copied: {0}")]
    Files(String),
}

type Result<T> = std::result::Result<T, SnapshotError>;

impl SnapshotError {
    /// Whether the same call may well succeed later.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Store(_) | Self::Full(_) | Self::Cancelled | Self::Interrupted(_))
    }
}

impl From<TreeError> for SnapshotError {
    fn from(error: TreeError) -> Self {
        match error {
            TreeError::Failed(cause) => Self::Files(cause),
            TreeError::Lost(_) => Self::Interrupted(error.to_string()),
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
            Some(cause) => Self::Full(cause.to_string()),
            None => Self::Store(error),
        }
    }
}

/// For what is done to a store's directory directly.
impl From<io::Error> for SnapshotError {
    fn from(error: io::Error) -> Self {
        object_store::Error::Generic { store: "directory", source: error.into() }.into()
    }
}
