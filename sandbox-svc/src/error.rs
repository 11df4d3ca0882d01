//! Why the service could not do something, and the gRPC status that says so.

use std::io;

use berth_shared::reason;
use berth_shared::status::{with_reason, with_remedy};
use tonic::{Code, Status};

use crate::engine::EngineError;
use crate::images::ImageError;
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
    AtCapacity(String),
    #[error(
        "the sandbox needs more memory than this service's {0}; ask for less, or raise --max-memory"
    )]
    TooLarge(bytesize::ByteSize),
    #[error("the sandbox's volumes have been removed, so it has no files to save")]
    FilesLost,
    #[error(
        "the engine's disk has {free} free, less than the floor of {floor}; \
         free some space or lower --min-free-space"
    )]
    DiskLow { free: bytesize::ByteSize, floor: bytesize::ByteSize },
    #[error(
        "the guest did not start in the image '{image}' ({cause}); it needs a Linux image with sh, built for this processor"
    )]
    GuestDidNotStart { image: String, cause: LinkError },
    #[error("the caller hung up")]
    Cancelled,
    #[error("the data directory cannot be written: {0}")]
    DataDirectory(#[from] io::Error),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error("the work ended unexpectedly: {0}")]
    Task(#[from] tokio::task::JoinError),
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        let (code, reason) = match error {
            Error::NoSandbox(_) => (Code::NotFound, reason::SANDBOX_NOT_FOUND),
            Error::Taken { .. } => (Code::AlreadyExists, "ID_TAKEN"),
            Error::BootEnded(_) => (Code::FailedPrecondition, reason::BOOT_MISMATCH),
            Error::StaleLease { .. } => (Code::FailedPrecondition, reason::STALE_LEASE),
            Error::Draining => (Code::Unavailable, reason::DRAINING),
            Error::AtCapacity(_) => {
                return with_remedy(
                    Code::ResourceExhausted,
                    "AT_CAPACITY",
                    reason::PARK_ANOTHER,
                    message,
                );
            }
            Error::TooLarge(_) => (Code::ResourceExhausted, "AT_CAPACITY"),
            Error::FilesLost => (Code::FailedPrecondition, reason::FILES_LOST),
            Error::DiskLow { .. } => (Code::ResourceExhausted, "DISK_LOW"),
            Error::GuestDidNotStart { .. } => (Code::FailedPrecondition, "GUEST_DID_NOT_START"),
            Error::DataDirectory(_) => (Code::Unavailable, "DATA_DIRECTORY_UNAVAILABLE"),
            Error::Engine(error) | Error::Image(ImageError::Engine(error)) => match error {
                EngineError::Unreachable { .. } => (Code::Unavailable, reason::ENGINE_UNAVAILABLE),
                EngineError::Refused { .. } => (Code::FailedPrecondition, "ENGINE_REFUSED"),
                EngineError::LimitsDiscarded(_) => (Code::FailedPrecondition, "LIMITS_DISCARDED"),
                EngineError::NetworkNotAllowed { .. } => {
                    (Code::FailedPrecondition, "NETWORK_NOT_ALLOWED")
                }
            },
            Error::Image(ImageError::Unavailable { .. } | ImageError::Denied { .. }) => {
                (Code::FailedPrecondition, "IMAGE_UNAVAILABLE")
            }
            Error::Image(ImageError::Setup { .. }) => (Code::FailedPrecondition, "SETUP_FAILED"),
            Error::Image(ImageError::Busy) => (Code::ResourceExhausted, "AT_CAPACITY"),
            Error::Link(error) => return error.into(),
            Error::Snapshot(error) => match error {
                SnapshotError::NotFound(_) => (Code::NotFound, reason::SNAPSHOT_NOT_FOUND),
                SnapshotError::Store(_) => (Code::Unavailable, reason::SNAPSHOT_STORE_UNAVAILABLE),
                SnapshotError::Interrupted(_) => (Code::Unavailable, "SNAPSHOT_INTERRUPTED"),
                SnapshotError::Full(_) => (Code::ResourceExhausted, "SNAPSHOT_STORE_FULL"),
                SnapshotError::Cancelled => (Code::Aborted, "SNAPSHOT_CANCELLED"),
                SnapshotError::Damaged(_) => (Code::DataLoss, "SNAPSHOT_DAMAGED"),
                SnapshotError::Files(_) => (Code::FailedPrecondition, "SNAPSHOT_REFUSED"),
            },
            Error::Cancelled => return Status::cancelled(message),
            Error::Task(_) => return Status::internal(message),
        };
        with_reason(code, reason, message)
    }
}
