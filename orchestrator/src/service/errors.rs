//! The one place where the orchestrator's errors become gRPC statuses.

use berth_machine::Rejection;
use berth_shared::status::with_reason;
use tonic::{Code, Status};

use crate::runtime::SubmitError;
use crate::secrets;
use crate::store::Error;

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let (code, reason) = match &error {
            Error::Database(_) => {
                tracing::warn!(%error, "refusing a call");
                let message = format!(
                    "{error}. Nothing acknowledged is lost; repeat the call when the database is back or has room"
                );
                return with_reason(Code::Unavailable, "DATABASE_UNAVAILABLE", message);
            }
            Error::Closed => return rejected(Rejection::Closed),
            Error::Corrupt(_) => (Code::DataLoss, "RECORD_UNREADABLE"),
            Error::NoSession => (Code::NotFound, "SESSION_NOT_FOUND"),
            Error::Fenced | Error::Closing => (Code::Unavailable, "SESSION_CHANGING"),
            Error::TooNew => (Code::Unavailable, "SERVER_TOO_OLD"),
            Error::InboxFull(_) => (Code::ResourceExhausted, "INBOX_FULL"),
            Error::Quota { .. } => (Code::ResourceExhausted, "QUOTA_EXCEEDED"),
            Error::VersionConflict(_) => (Code::Aborted, "VERSION_CONFLICT"),
            Error::CheckpointGone => (Code::FailedPrecondition, "CHECKPOINT_GONE"),
        };
        with_reason(code, reason, error)
    }
}

impl From<SubmitError> for Status {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::Stopping => stopping(),
            SubmitError::Full(_) => with_reason(Code::ResourceExhausted, "POOL_FULL", error),
            SubmitError::Blocked(_) => {
                with_reason(Code::InvalidArgument, "POLICY_VIOLATION", error)
            }
            SubmitError::Store(error) => error.into(),
            SubmitError::Secrets(error) => error.into(),
        }
    }
}

impl From<secrets::Error> for Status {
    fn from(error: secrets::Error) -> Self {
        let reason = match error {
            secrets::Error::Store(error) => return error.into(),
            secrets::Error::NoKey => "NO_VAULT_KEY",
            secrets::Error::Unreadable { .. } => "SECRET_UNREADABLE",
        };
        with_reason(Code::FailedPrecondition, reason, error)
    }
}

pub fn rejected(rejection: Rejection) -> Status {
    let (code, reason, message) = match rejection {
        Rejection::Closed => (
            Code::FailedPrecondition,
            "SESSION_CLOSED",
            "session_id: the session is archived or expired; fork it to go on with its files, or start a new one",
        ),
        Rejection::Busy => (
            Code::FailedPrecondition,
            "SESSION_BUSY",
            "session_id: the session has a turn to finish; wait or interrupt it",
        ),
        Rejection::WorkspaceInUse => (
            Code::FailedPrecondition,
            "SESSION_BUSY",
            "session_id: a client's command or transfer is running in the session's sandbox; wait for it or stop it",
        ),
        Rejection::Unsaved => return not_saved("the latest checkpoint failed, or left files out"),
        Rejection::NoSuchPendingMessage => (
            Code::FailedPrecondition,
            "MESSAGE_NOT_PENDING",
            "message_request_id: the message is no longer pending",
        ),
        Rejection::NoSuchOpenCall => (
            Code::NotFound,
            "CALL_NOT_OPEN",
            "call_id: no such call is waiting for this; it is unknown or already settled",
        ),
        Rejection::SandboxReplaced => (
            Code::Aborted,
            "SANDBOX_REPLACED",
            "the session moved to another sandbox meanwhile, without this change; do it again",
        ),
        Rejection::NoGoal => (
            Code::FailedPrecondition,
            "NO_GOAL",
            "session_id: the session has no goal; set one first",
        ),
        Rejection::TooMuchContext => {
            let message = format!(
                "name: the session has its limit of {} pieces of context; remove one",
                berth_machine::MAX_SOURCES
            );
            return with_reason(Code::ResourceExhausted, "TOO_MUCH_CONTEXT", message);
        }
        Rejection::Thread => (
            Code::FailedPrecondition,
            "SUB_AGENT",
            "session_id: this is a sub-agent; use its parent_session_id",
        ),
        Rejection::Internal | Rejection::Late => {
            (Code::Internal, "INTERNAL", "the orchestrator failed on this request; see its log")
        }
    };
    with_reason(code, reason, message)
}

pub fn not_saved(cause: &str) -> Status {
    let message = format!(
        "session_id: the session's files could not be saved, so nothing was changed; mend the cause and try again: {cause}"
    );
    with_reason(Code::FailedPrecondition, "FILES_NOT_SAVED", message)
}

pub fn stopping() -> Status {
    with_reason(
        Code::Unavailable,
        "SHUTTING_DOWN",
        "this orchestrator is shutting down; repeat the call, with the same request_id if it has one",
    )
}

pub fn not_found(what: &str, field: &str, name: &str) -> Status {
    with_reason(
        Code::NotFound,
        &format!("{}_NOT_FOUND", what.to_uppercase()),
        format!("{field}: there is no {what} {name:?}"),
    )
}
