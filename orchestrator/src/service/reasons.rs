//! The kind and the stable reason of each error. Clients branch on these, so they never change, and
//! every edge reports the same ones.

use super::{Error, Resource};

/// The canonical error codes of AIP-193 that the service uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    Aborted,
    AlreadyExists,
    DataLoss,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
}

impl Error {
    /// `None` for an error that has no reason: a bad field, or an error that is only passed on.
    pub fn classify(&self) -> Option<(ErrorKind, &'static str)> {
        use ErrorKind::*;
        Some(match self {
            Self::Invalid(_) | Self::Sandbox(_) | Self::RequestStream(_) | Self::TaskFailed(_) => {
                return None;
            }

            Self::KeyMissing | Self::KeyUnknown | Self::KeyExpired => {
                (Unauthenticated, "API_KEY_REQUIRED")
            }
            Self::KeyOutlivesCreator(_) => (PermissionDenied, "KEY_OUTLIVES_CREATOR"),
            Self::RoleTooLow { .. } | Self::NetworkTooWide(_) => (PermissionDenied, "ROLE_TOO_LOW"),
            Self::AgentTooWide(_) => (PermissionDenied, "ROLE_TOO_LOW"),
            Self::PolicyViolation(_) | Self::InvalidRoundRobin(_) => {
                (InvalidArgument, "POLICY_VIOLATION")
            }

            Self::NotFound { resource, .. } | Self::VersionNotFound { resource, .. } => {
                (NotFound, not_found_reason(*resource))
            }
            Self::SessionGone => (NotFound, "SESSION_NOT_FOUND"),
            Self::ResourceGone => (NotFound, "RESOURCE_NOT_FOUND"),
            Self::FileGone(_) => (NotFound, "FILE_NOT_FOUND"),
            Self::MemoryStore(refusal) => super::memory_stores::classify(refusal),
            Self::MemoryDeleted => (NotFound, "MEMORY_NOT_FOUND"),
            Self::CallNotOpen => (NotFound, "CALL_NOT_OPEN"),
            Self::TerminalGone(_) => (NotFound, berth_shared::reason::TERMINAL_GONE),

            Self::SessionExists { .. } => (AlreadyExists, "SESSION_EXISTS"),
            Self::AgentExists(_) => (AlreadyExists, "AGENT_EXISTS"),
            Self::EnvironmentExists(_) => (AlreadyExists, "ENVIRONMENT_EXISTS"),
            Self::ScheduleExists(_) => (AlreadyExists, "SCHEDULE_EXISTS"),
            Self::SkillExists(_) => (AlreadyExists, "SKILL_EXISTS"),
            Self::WebhookExists(_) => (AlreadyExists, "WEBHOOK_EXISTS"),
            Self::CredentialExists(_) => (AlreadyExists, "CREDENTIAL_EXISTS"),
            Self::RequestIdReused { .. } => (AlreadyExists, "REQUEST_ID_REUSED"),

            Self::SessionClosed => (FailedPrecondition, "SESSION_CLOSED"),
            Self::TurnRunning | Self::WorkspaceInUse => (FailedPrecondition, "SESSION_BUSY"),
            Self::SessionPinned { .. } => (FailedPrecondition, "SESSION_PINNED"),
            Self::Subagent | Self::SubagentHasNoFiles => (FailedPrecondition, "SUB_AGENT"),
            Self::MessageNotPending => (FailedPrecondition, "MESSAGE_NOT_PENDING"),
            Self::PathTaken => (FailedPrecondition, "PATH_TAKEN"),
            Self::TooManyFiles => (FailedPrecondition, "TOO_MANY_FILES"),
            Self::NoGoal => (FailedPrecondition, "NO_GOAL"),
            Self::NoBudget => (FailedPrecondition, "BUDGET_CREATE_ONLY"),
            Self::BudgetTooLow => (FailedPrecondition, "BUDGET_NOT_RAISED"),
            Self::BudgetReached => (FailedPrecondition, "BUDGET_REACHED"),
            Self::ModelUnpriced(_) => (FailedPrecondition, "MODEL_NOT_BUDGETABLE"),
            Self::NoModel => (FailedPrecondition, "NO_MODEL"),
            Self::NotCompacted(_) => (FailedPrecondition, "NOT_COMPACTED"),
            Self::FilesNotSaved(_) => (FailedPrecondition, "FILES_NOT_SAVED"),
            Self::CheckpointNeverSaved | Self::CheckpointExpired(_) => {
                (FailedPrecondition, "CHECKPOINT_GONE")
            }
            Self::CheckpointDamaged(_) => (FailedPrecondition, "CHECKPOINT_DAMAGED"),
            Self::SandboxFailed(_) => (FailedPrecondition, "SANDBOX_FAILED"),
            Self::CloneNotKept => (FailedPrecondition, "CHECKPOINT_GONE"),
            Self::DiffFailed(_) => (FailedPrecondition, "DIFF_FAILED"),
            Self::NoVaultKey(_) => (FailedPrecondition, "NO_VAULT_KEY"),
            Self::SecretUnreadable(_) => (FailedPrecondition, "SECRET_UNREADABLE"),
            Self::ScheduleArchived => (FailedPrecondition, "SCHEDULE_ARCHIVED"),
            Self::TemplateUnreadable => (FailedPrecondition, "SECRET_UNREADABLE"),
            Self::VaultArchived { .. } => (FailedPrecondition, "VAULT_ARCHIVED"),
            Self::CredentialArchived => (FailedPrecondition, "CREDENTIAL_ARCHIVED"),
            Self::FirstKeyNotAdmin => (FailedPrecondition, "FIRST_KEY_NOT_ADMIN"),
            Self::LastAdminKey => (FailedPrecondition, "LAST_ADMIN_KEY"),
            Self::SkillsNotPinned(refusal) => (FailedPrecondition, refusal.reason()),
            Self::DefinitionArchived(_) => (FailedPrecondition, "ARCHIVED"),
            Self::DefaultNotArchivable(_) => (FailedPrecondition, "DEFAULT_NOT_ARCHIVABLE"),
            Self::OnlySkillVersion(_) => (FailedPrecondition, "ONLY_SKILL_VERSION"),
            Self::SkillRenamed(_) => (FailedPrecondition, "SKILL_RENAMED"),
            Self::SkillBuiltIn(_) => (FailedPrecondition, "SKILL_BUILT_IN"),
            Self::CandidatePromoted(_) | Self::CandidateRejected => {
                (FailedPrecondition, "CANDIDATE_REVIEWED")
            }

            Self::VersionConflict(_) => (Aborted, "VERSION_CONFLICT"),
            Self::MessageWithdrawn => (Aborted, "MESSAGE_DROPPED"),
            Self::SandboxReplaced => (Aborted, "SANDBOX_REPLACED"),
            Self::RetryAmbiguous => (Aborted, "RETRY_AMBIGUOUS"),

            Self::RateLimited { .. } => (ResourceExhausted, "RATE_LIMITED"),
            Self::QuotaExceeded(_) => (ResourceExhausted, "QUOTA_EXCEEDED"),
            Self::InboxFull(_) => (ResourceExhausted, "INBOX_FULL"),
            Self::ReplicaFull(_) => (ResourceExhausted, "POOL_FULL"),
            Self::TooMuchContext => (ResourceExhausted, "TOO_MUCH_CONTEXT"),
            Self::TooManyRelays { .. } => (ResourceExhausted, "TOO_MANY_CONNECTIONS"),

            Self::ShuttingDown | Self::ShuttingDownAfterStoring { .. } => {
                (Unavailable, "SHUTTING_DOWN")
            }
            Self::DatabaseUnavailable(_) => (Unavailable, "DATABASE_UNAVAILABLE"),
            Self::SessionChanging(_) => (Unavailable, "SESSION_CHANGING"),
            Self::VaultChanging => (Unavailable, "VAULT_CHANGING"),
            Self::ServerTooOld(_) => (Unavailable, "SERVER_TOO_OLD"),
            Self::SandboxUnavailable(_) => (Unavailable, "SANDBOX_UNAVAILABLE"),

            Self::RecordUnreadable(_) => (DataLoss, "RECORD_UNREADABLE"),
            Self::OutputLost => (DataLoss, "OUTPUT_LOST"),
            Self::DriverFailed => (Internal, "INTERNAL"),
        })
    }

    /// Whether the same call may succeed later, or on another replica, with nothing changed.
    pub(super) fn is_unavailable(&self) -> bool {
        matches!(self.classify(), Some((ErrorKind::Unavailable, _)))
    }

    /// Whether the call was refused because a limit has been reached.
    pub(super) fn is_overload(&self) -> bool {
        matches!(self.classify(), Some((ErrorKind::ResourceExhausted, _)))
    }
}

fn not_found_reason(resource: Resource) -> &'static str {
    match resource {
        Resource::Agent => "AGENT_NOT_FOUND",
        Resource::Blob => "BLOB_NOT_FOUND",
        Resource::Candidate => "CANDIDATE_NOT_FOUND",
        Resource::Credential => "CREDENTIAL_NOT_FOUND",
        Resource::Delivery => "DELIVERY_NOT_FOUND",
        Resource::Environment => "ENVIRONMENT_NOT_FOUND",
        Resource::File => "FILE_NOT_FOUND",
        Resource::Grant => "GRANT_NOT_FOUND",
        Resource::Key => "KEY_NOT_FOUND",
        Resource::Memory => "MEMORY_NOT_FOUND",
        Resource::Message => "MESSAGE_NOT_FOUND",
        Resource::Pack => "PACK_NOT_FOUND",
        Resource::Profile => "PROFILE_NOT_FOUND",
        Resource::Run => "RUN_NOT_FOUND",
        Resource::Schedule => "SCHEDULE_NOT_FOUND",
        Resource::Mount => "RESOURCE_NOT_FOUND",
        Resource::Secret => "SECRET_NOT_FOUND",
        Resource::Session => "SESSION_NOT_FOUND",
        Resource::Skill => "SKILL_NOT_FOUND",
        Resource::Vault => "VAULT_NOT_FOUND",
        Resource::Webhook => "WEBHOOK_NOT_FOUND",
    }
}
