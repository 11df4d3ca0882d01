//! What can go wrong with a call to a guest, and how a client hears of it.

use berth_shared::status;
use berth_wire::message::{Cause, Fault};
use berth_wire::{Broken, greeting};
use tonic::{Code, Status};

/// A status travels in headers, which clients limit to 8 KiB once it is escaped and repeated.
const MAX_STATUS_TEXT: usize = 1024;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LinkError {
    /// The link had ended before the call, so the guest never saw it.
    #[error("the sandbox's container has just gone; repeat the call")]
    Closed,
    #[error("the connection to the sandbox's container ended")]
    Lost,
    #[error("the sandbox's guest sent {0}")]
    Misbehaved(&'static str),
    #[error("the sandbox's guest stopped answering")]
    Silent,
    #[error("the sandbox's guest speaks version {guest}, and this service {}", greeting::VERSION)]
    Version { guest: u32 },
    #[error("the sandbox has {} calls in progress; let some end", super::MAX_CALLS)]
    Busy,
    /// The guest is well, and answered with this.
    #[error("{}", .0.message)]
    Refused(Fault),
}

impl LinkError {
    /// The status for a call that must not simply be repeated if it may have reached the guest.
    pub fn into_status_of_effect(self) -> Status {
        match self {
            Self::Lost | Self::Misbehaved(_) | Self::Silent => {
                outcome_unknown(format!("{self}, so the outcome is unknown"))
            }
            Self::Closed | Self::Version { .. } | Self::Busy | Self::Refused(_) => self.into(),
        }
    }
}

impl From<Broken> for LinkError {
    fn from(broken: Broken) -> Self {
        match broken {
            Broken::Ended => Self::Lost,
            Broken::Violation(what) => Self::Misbehaved(what),
        }
    }
}

impl From<LinkError> for Status {
    fn from(error: LinkError) -> Self {
        let mut fault = match error {
            LinkError::Refused(fault) => fault,
            LinkError::Busy => return Status::resource_exhausted(error.to_string()),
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

fn outcome_unknown(message: String) -> Status {
    status::with_reason(Code::Aborted, berth_shared::reason::OUTCOME_UNKNOWN, message)
}
