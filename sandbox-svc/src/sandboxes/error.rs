//! Why an operation on a sandbox failed. The API layer converts each variant to a gRPC status.

use std::io;

use bytesize::ByteSize;

use super::capacity::CapacityError;
use crate::backend::BackendError;
use crate::link::LinkError;
use crate::snapshots::SnapshotError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no sandbox '{0}'")]
    NoSandbox(String),
    #[error("the {kind} id '{id}' is in use for something else; choose another")]
    Taken { kind: &'static str, id: String },
    #[error("the sandbox was parked after boot {0}, so the call was not started")]
    BootEnded(String),
    #[error("the lease of '{holder}' is at epoch {current}, so epoch {given} no longer holds it")]
    StaleLease { holder: String, given: i64, current: i64 },
    #[error("this service is draining and takes no new sandboxes; use another")]
    Draining,
    #[error("this service is at capacity: {0}")]
    AtCapacity(CapacityError),
    #[error(
        "the sandbox needs more memory than this service's {0}; ask for less, or raise --max-memory"
    )]
    TooLarge(ByteSize),
    #[error("the sandbox's volumes have been removed, so it has no files to save")]
    FilesLost,
    #[error(
        "the engine's disk has {free} free, less than the floor of {floor}; \
         free some space or lower --min-free-space"
    )]
    DiskLow { free: ByteSize, floor: ByteSize },
    #[error("{limit} images are already being prepared; try again when some are ready")]
    TooManyImageJobs { limit: usize },
    #[error(
        "the snapshot holds changes to the image {digest}, which this node cannot get ({cause}); \
         load that image into its engine, or use a node that has it"
    )]
    ImageOfSnapshot { digest: String, cause: String },
    #[error("the caller hung up")]
    Cancelled,
    #[error("the data directory cannot be written: {0}")]
    DataDirectory(#[from] io::Error),
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error("the work ended unexpectedly: {0}")]
    Task(#[from] tokio::task::JoinError),
}
