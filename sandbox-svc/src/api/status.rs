//! Converts the service's errors to gRPC statuses. Each error's code and reason are chosen here.

use berth_shared::reason;
use berth_shared::status::{self, with_reason, with_remedy};
use berth_wire::message::Cause;
use tonic::{Code, Status};

use crate::backend::BackendError;
use crate::link::LinkError;
use crate::sandboxes::Error;
use crate::snapshots::SnapshotError;

/// A status travels in headers, which clients limit to 8 KiB. Its text is escaped and repeated
/// there, so the limit on the text is much lower.
const MAX_STATUS_TEXT: usize = 1024;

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
            Error::TooLarge(_) | Error::TooManyImageJobs { .. } => {
                (Code::ResourceExhausted, "AT_CAPACITY")
            }
            Error::FilesLost => (Code::FailedPrecondition, reason::FILES_LOST),
            Error::DiskLow { .. } => (Code::ResourceExhausted, "DISK_LOW"),
            Error::DataDirectory(_) => (Code::Unavailable, "DATA_DIRECTORY_UNAVAILABLE"),
            Error::Backend(BackendError::GuestRefused(fault)) => {
                return LinkError::Refused(fault).into();
            }
            Error::ImageOfSnapshot { .. } => (Code::FailedPrecondition, "IMAGE_UNAVAILABLE"),
            Error::Backend(error) => backend_code_and_reason(&error),
            Error::Link(error) => return error.into(),
            Error::Snapshot(error) => snapshot_code_and_reason(&error),
            Error::Cancelled => return Status::cancelled(message),
            Error::Task(_) => return Status::internal(message),
        };
        with_reason(code, reason, message)
    }
}

fn backend_code_and_reason(error: &BackendError) -> (Code, &'static str) {
    match error {
        BackendError::Unreachable(_) => (Code::Unavailable, reason::ENGINE_UNAVAILABLE),
        BackendError::Refused(_) => (Code::FailedPrecondition, "ENGINE_REFUSED"),
        BackendError::LimitsNotEnforced(_) => (Code::FailedPrecondition, "LIMITS_DISCARDED"),
        BackendError::NetworkNotAllowed(_) => (Code::FailedPrecondition, "NETWORK_NOT_ALLOWED"),
        BackendError::ImageUnavailable(_) => (Code::FailedPrecondition, "IMAGE_UNAVAILABLE"),
        BackendError::SetupFailed { .. } => (Code::FailedPrecondition, "SETUP_FAILED"),
        BackendError::GuestDidNotStart { .. } | BackendError::GuestRefused(_) => {
            (Code::FailedPrecondition, "GUEST_DID_NOT_START")
        }
    }
}

fn snapshot_code_and_reason(error: &SnapshotError) -> (Code, &'static str) {
    match error {
        SnapshotError::NotFound(_) => (Code::NotFound, reason::SNAPSHOT_NOT_FOUND),
        SnapshotError::Store(_) => (Code::Unavailable, reason::SNAPSHOT_STORE_UNAVAILABLE),
        SnapshotError::Interrupted(_) => (Code::Unavailable, "SNAPSHOT_INTERRUPTED"),
        SnapshotError::Full(_) => (Code::ResourceExhausted, "SNAPSHOT_STORE_FULL"),
        SnapshotError::Cancelled => (Code::Aborted, "SNAPSHOT_CANCELLED"),
        SnapshotError::Damaged(_) => (Code::DataLoss, "SNAPSHOT_DAMAGED"),
        SnapshotError::Files(_) => (Code::FailedPrecondition, "SNAPSHOT_REFUSED"),
    }
}

impl From<LinkError> for Status {
    fn from(error: LinkError) -> Self {
        let mut fault = match error {
            LinkError::Refused(fault) => fault,
            LinkError::Busy | LinkError::Full { .. } => {
                return Status::resource_exhausted(error.to_string());
            }
            _ => return Status::unavailable(error.to_string()),
        };
        let mut message = std::mem::take(&mut fault.message);
        message.truncate(message.floor_char_boundary(MAX_STATUS_TEXT));
        let code = match fault.cause() {
            Cause::Invalid => return status::invalid(&fault.field, message),
            Cause::Expired => return outcome_unknown(message),
            Cause::Internal => Code::Internal,
            Cause::NotFound => Code::NotFound,
            Cause::Exists => Code::AlreadyExists,
            Cause::Denied => Code::PermissionDenied,
            Cause::Unready | Cause::Unsupported => Code::FailedPrecondition,
            Cause::Exhausted => Code::ResourceExhausted,
            Cause::Cancelled => Code::Cancelled,
        };
        Status::new(code, message)
    }
}

/// The status for a call with side effects. If it may have reached the guest, the client must not
/// simply repeat it, so the status says that the outcome is unknown.
pub fn status_of_effect(error: LinkError) -> Status {
    match error {
        LinkError::Lost | LinkError::Misbehaved(_) | LinkError::Silent => {
            outcome_unknown(format!("{error}, so the outcome is unknown"))
        }
        LinkError::Closed
        | LinkError::Version { .. }
        | LinkError::Busy
        | LinkError::Full { .. }
        | LinkError::Refused(_) => error.into(),
    }
}

fn outcome_unknown(message: String) -> Status {
    with_reason(Code::Aborted, reason::OUTCOME_UNKNOWN, message)
}
