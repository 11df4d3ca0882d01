//! The one place where the service's errors become gRPC statuses. Clients branch on the codes and
//! reasons here, so they never change.

use berth_shared::status::{invalid, with_reason};
use tonic::Code::{
    Aborted, AlreadyExists, DataLoss, FailedPrecondition, Internal, InvalidArgument, NotFound,
    PermissionDenied, ResourceExhausted, Unauthenticated, Unavailable,
};
use tonic::Status;
use tonic_types::StatusExt;

use crate::service::{Error, Invalid, Resource};

const POLICY_VIOLATION: &str = "POLICY_VIOLATION";

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let (code, reason) = match error {
            Error::Invalid(Invalid { field, problem }) => return invalid(field, problem),
            Error::InvalidRoundRobin(fault) => return invalid_round_robin(fault),
            Error::Sandbox(status) => return status,
            Error::RequestStream(cause) => return Status::from_error(cause),
            Error::TaskFailed(message) => return Status::internal(message),

            Error::KeyMissing | Error::KeyUnknown => (Unauthenticated, "API_KEY_REQUIRED"),
            Error::RoleTooLow { .. } => (PermissionDenied, "ROLE_TOO_LOW"),
            Error::PolicyViolation(_) => (InvalidArgument, POLICY_VIOLATION),

            Error::NotFound { resource, .. } => (NotFound, not_found_reason(resource)),
            Error::SessionGone => (NotFound, "SESSION_NOT_FOUND"),
            Error::MemoryDeleted => (NotFound, "MEMORY_NOT_FOUND"),
            Error::CallNotOpen => (NotFound, "CALL_NOT_OPEN"),

            Error::SessionExists { .. } => (AlreadyExists, "SESSION_EXISTS"),
            Error::AgentExists(_) => (AlreadyExists, "AGENT_EXISTS"),
            Error::EnvironmentExists(_) => (AlreadyExists, "ENVIRONMENT_EXISTS"),
            Error::SkillExists(_) => (AlreadyExists, "SKILL_EXISTS"),
            Error::RequestIdReused { .. } => (AlreadyExists, "REQUEST_ID_REUSED"),

            Error::SessionClosed => (FailedPrecondition, "SESSION_CLOSED"),
            Error::TurnRunning | Error::WorkspaceInUse => (FailedPrecondition, "SESSION_BUSY"),
            Error::SessionPinned { .. } => (FailedPrecondition, "SESSION_PINNED"),
            Error::Subagent | Error::SubagentHasNoFiles => (FailedPrecondition, "SUB_AGENT"),
            Error::MessageNotPending => (FailedPrecondition, "MESSAGE_NOT_PENDING"),
            Error::NoGoal => (FailedPrecondition, "NO_GOAL"),
            Error::NoModel => (FailedPrecondition, "NO_MODEL"),
            Error::NotCompacted(_) => (FailedPrecondition, "NOT_COMPACTED"),
            Error::FilesNotSaved(_) => (FailedPrecondition, "FILES_NOT_SAVED"),
            Error::CheckpointNeverSaved | Error::CheckpointExpired(_) => {
                (FailedPrecondition, "CHECKPOINT_GONE")
            }
            Error::CheckpointDamaged(_) => (FailedPrecondition, "CHECKPOINT_DAMAGED"),
            Error::SandboxFailed(_) => (FailedPrecondition, "SANDBOX_FAILED"),
            Error::NoRepository => (FailedPrecondition, "NO_REPOSITORY"),
            Error::DiffFailed(_) => (FailedPrecondition, "DIFF_FAILED"),
            Error::NoVaultKey(_) => (FailedPrecondition, "NO_VAULT_KEY"),
            Error::SecretUnreadable(_) => (FailedPrecondition, "SECRET_UNREADABLE"),
            Error::SkillsNotPinned(ref refusal) => (FailedPrecondition, refusal.reason()),
            Error::SkillBuiltIn(_) => (FailedPrecondition, "SKILL_BUILT_IN"),
            Error::CandidatePromoted(_) | Error::CandidateRejected => {
                (FailedPrecondition, "CANDIDATE_REVIEWED")
            }

            Error::VersionConflict(_) => (Aborted, "VERSION_CONFLICT"),
            Error::MessageWithdrawn => (Aborted, "MESSAGE_DROPPED"),
            Error::SandboxReplaced => (Aborted, "SANDBOX_REPLACED"),

            Error::RateLimited { .. } => (ResourceExhausted, "RATE_LIMITED"),
            Error::QuotaExceeded(_) => (ResourceExhausted, "QUOTA_EXCEEDED"),
            Error::InboxFull(_) => (ResourceExhausted, "INBOX_FULL"),
            Error::ReplicaFull(_) => (ResourceExhausted, "POOL_FULL"),
            Error::TooMuchContext => (ResourceExhausted, "TOO_MUCH_CONTEXT"),

            Error::ShuttingDown | Error::ShuttingDownAfterStoring { .. } => {
                (Unavailable, "SHUTTING_DOWN")
            }
            Error::DatabaseUnavailable(_) => (Unavailable, "DATABASE_UNAVAILABLE"),
            Error::SessionChanging(_) => (Unavailable, "SESSION_CHANGING"),
            Error::ServerTooOld(_) => (Unavailable, "SERVER_TOO_OLD"),
            Error::SandboxUnavailable(_) => (Unavailable, "SANDBOX_UNAVAILABLE"),

            Error::RecordUnreadable(_) => (DataLoss, "RECORD_UNREADABLE"),
            Error::OutputLost => (DataLoss, "OUTPUT_LOST"),
            Error::DriverFailed => (Internal, "INTERNAL"),
        };
        with_reason(code, reason, &error)
    }
}

fn not_found_reason(resource: Resource) -> &'static str {
    match resource {
        Resource::Agent => "AGENT_NOT_FOUND",
        Resource::Blob => "BLOB_NOT_FOUND",
        Resource::Candidate => "CANDIDATE_NOT_FOUND",
        Resource::Environment => "ENVIRONMENT_NOT_FOUND",
        Resource::Memory => "MEMORY_NOT_FOUND",
        Resource::Message => "MESSAGE_NOT_FOUND",
        Resource::Pack => "PACK_NOT_FOUND",
        Resource::Profile => "PROFILE_NOT_FOUND",
        Resource::Secret => "SECRET_NOT_FOUND",
        Resource::Session => "SESSION_NOT_FOUND",
        Resource::Skill => "SKILL_NOT_FOUND",
        Resource::Vault => "VAULT_NOT_FOUND",
    }
}

/// Has both the field at fault and the reason that clients of a round-robin look for.
fn invalid_round_robin(Invalid { field, problem }: Invalid) -> Status {
    let plain = invalid(field, problem);
    let mut details = with_reason(InvalidArgument, POLICY_VIOLATION, "").get_error_details();
    if let Some(bad_request) = plain.get_details_bad_request() {
        details.set_bad_request(bad_request.field_violations);
    }
    let message = format!("{POLICY_VIOLATION}: {}", plain.message());
    Status::with_error_details(InvalidArgument, message, details)
}

#[cfg(test)]
mod tests {
    use berth_shared::status::{field, reason};
    use tonic::Code;

    use super::*;

    #[test]
    fn an_invalid_round_robin_has_both_a_field_and_a_reason() {
        let fault = Invalid { field: "options.round_robin".into(), problem: "is empty".into() };
        let status = Status::from(Error::InvalidRoundRobin(fault));
        assert_eq!(status.message(), "POLICY_VIOLATION: options.round_robin: is empty");
        assert_eq!(field(&status).as_deref(), Some("options.round_robin"));
        assert_eq!(reason(&status).as_deref(), Some("POLICY_VIOLATION"));
    }

    #[test]
    fn a_sandbox_refusal_and_a_broken_request_stream_keep_their_status() {
        let original = || with_reason(Code::OutOfRange, "THEIRS", "as they put it");
        for error in [Error::Sandbox(original()), Error::RequestStream(original().into())] {
            let status = Status::from(error);
            assert_eq!((status.code(), status.message()), (Code::OutOfRange, "as they put it"));
            assert_eq!(reason(&status).as_deref(), Some("THEIRS"));
        }
    }
}
