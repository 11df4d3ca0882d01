//! Snapshots of a sandbox's workspace and home, in a directory or an S3 bucket.
//!
//! Files are cut into chunks, named by their hash. A snapshot stores only the chunks that its
//! *baseline* lacks: the snapshot last taken of the sandbox or restored into it. New chunks are
//! gathered into packs, so thousands of small files cost a few writes. The listing is stored the
//! same way, in pages, so an unchanged part of it costs nothing either. A snapshot exists once its
//! root has been written, which happens last.

mod baseline;
mod check;
mod collect;
mod format;
mod packs;
mod restore;
mod room;
mod save;
mod store;

pub use format::Root;
pub use restore::Contents;
pub use room::Room;
pub use save::{Order, SaveOptions};
pub use store::{Location, Store};

use crate::tree::TreeError;

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("there is no snapshot '{0}'")]
    NotFound(String),
    #[error("the snapshot store cannot be used (see --snapshot-store): {0}")]
    Store(#[from] object_store::Error),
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
        matches!(self, Self::Store(_) | Self::Interrupted(_))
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
