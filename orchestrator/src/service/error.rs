//! Why an operation failed. The variants are grouped by what the client can do next, and `Display`
//! gives the message that the client reads. Errors of the layers below are sorted into these here,
//! so that an edge need not know those layers.

use std::fmt::{self, Display};
use std::num::NonZeroU32;
use std::sync::Arc;

use berth_machine::features::named_context::MAX_SOURCES;
use berth_machine::features::resources::MAX_FILES;
use berth_machine::{MAX_LABELS, Rejection};
pub use berth_shared::invalid::{Invalid, invalid};

use super::Role;
use super::checks::VersionedId;
use crate::runtime::SubmitError;
use crate::skills::{PinError, PinRefusal};
use crate::{secrets, store};

const SHUTTING_DOWN: &str =
    "this orchestrator is shutting down; repeat the call, with the same request_id if it has one";
const CHECKPOINT_UNREAD: &str = "turn: its files cannot be read, so nothing was changed";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    // The client needs another API key.
    #[error("this server needs an API key; send it as `authorization: Bearer KEY`")]
    KeyMissing,
    #[error(
        "the API key is unknown or revoked; get one from an admin, or from `berth keys create` with this server's --database"
    )]
    KeyUnknown,
    #[error("the API key has expired; ask an admin for a new one")]
    KeyExpired,
    #[error("your own key expires at {0}, so the new key must expire by then")]
    KeyOutlivesCreator(prost_types::Timestamp),
    #[error("this call needs a key with the role {}, and this key's is {}", needed.name(), held.name())]
    RoleTooLow { needed: Role, held: Role },
    #[error(
        "network: it reaches more than the environment {0} does, which needs a key with the role admin; ask an admin for an environment that has this network"
    )]
    NetworkTooWide(String),
    /// Holds what the change does.
    #[error("agent: {0}, which needs a key with the role admin")]
    AgentTooWide(String),

    // The client has to change the request.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("POLICY_VIOLATION: {0}")]
    InvalidRoundRobin(Invalid),
    /// A guardrail or hook refused the client's text, for this reason.
    #[error("POLICY_VIOLATION: {0}")]
    PolicyViolation(String),

    // The request names something that does not exist.
    #[error("{field}: there is no {resource} {name:?}")]
    NotFound { resource: Resource, field: String, name: String },
    #[error("{field}: there is no version {version} of {resource} {name:?}")]
    VersionNotFound { resource: Resource, field: String, name: String, version: i32 },
    /// The session was deleted during the call.
    #[error("the session does not exist")]
    SessionGone,
    /// The file was deleted during the call.
    #[error(transparent)]
    FileGone(store::Error),
    #[error("resource_id: the session no longer has that resource")]
    ResourceGone,
    #[error(
        "request_id: the memory that this request made has been deleted; use a new id to save it again"
    )]
    MemoryDeleted,
    #[error(
        "call_id: no such call is waiting for this; it is unknown or already settled, or it needs a result rather than an approval or the other way round"
    )]
    CallNotOpen,
    #[error("the terminal {0} is gone: the sandbox is not running")]
    TerminalGone(String),

    // The client has to choose another id.
    #[error("{field}: there is already a session {name:?}")]
    SessionExists { field: &'static str, name: Arc<str> },
    #[error("agent_id: there is already a different agent {0:?}; update it instead")]
    AgentExists(String),
    #[error("environment_id: there is already a different environment {0:?}; update it instead")]
    EnvironmentExists(String),
    #[error(
        "schedule.schedule_id: there is already a schedule {0:?}; choose another id, or change that one"
    )]
    ScheduleExists(String),
    #[error("skill_id: there is already a skill {0:?}; give another name, or set replace")]
    SkillExists(String),
    #[error("webhook_id: there is already a webhook {0:?}; update it instead")]
    WebhookExists(String),
    #[error("the vault already has {0}; update that, or remove it first")]
    CredentialExists(&'static str),
    #[error(
        "request_id: it was first sent with another {part}, so nothing was done; use a new id for a new request"
    )]
    RequestIdReused { part: &'static str },

    // Something else has to change before the request can succeed.
    #[error(
        "session_id: the session is archived or expired; fork it to go on with its files, or start a new one"
    )]
    SessionClosed,
    #[error("session_id: the session has a turn to finish; wait or interrupt it")]
    TurnRunning,
    #[error(
        "session_id: a client's command, transfer, terminal or forwarded connection is using the session's sandbox; wait for it or stop it"
    )]
    WorkspaceInUse,
    #[error("{field}: the session is pinned to {pinned}, not {requested}; start a new session")]
    SessionPinned { field: &'static str, pinned: String, requested: String },
    #[error("session_id: this is a sub-agent; use its parent_session_id")]
    Subagent,
    #[error("session_id: this sub-agent has no files of its own; fork its parent_session_id")]
    SubagentHasNoFiles,
    #[error("message_request_id: the message is no longer pending")]
    MessageNotPending,
    #[error(
        "another of the session's resources is at that path; remove it, or choose another path"
    )]
    PathTaken,
    #[error("session_id: the session has no goal; set one first")]
    NoGoal,
    #[error("budget: the session has none, and one can only be given when a session is created")]
    NoBudget,
    #[error("budget: the session has already spent that much; give more, or remove the budget")]
    BudgetTooLow,
    #[error("session_id: its budget is used up, or its model has no price; raise or remove it")]
    BudgetReached,
    #[error(
        "budget: the price of {0} is unknown; set its prices in its settings or in the server's config file"
    )]
    ModelUnpriced(String),
    #[error(
        "model.name: no model is chosen; set it here or on the agent, or start `berth serve` with --model PROVIDER/MODEL"
    )]
    NoModel,
    /// Holds the error that the session logged.
    #[error("{0}")]
    NotCompacted(String),
    #[error(
        "session_id: the session's files could not be saved, so nothing was changed; fix the cause and try again: {0}"
    )]
    FilesNotSaved(String),
    #[error(
        "turn: the files of that time were not saved; choose another turn, or rewind the conversation alone"
    )]
    CheckpointNeverSaved,
    #[error(transparent)]
    CheckpointExpired(store::Error),
    #[error("{CHECKPOINT_UNREAD}: {0}")]
    CheckpointDamaged(String),
    /// Holds the error that the session logged.
    #[error("{0}")]
    SandboxFailed(String),
    #[error(
        "session_id: no snapshot has its repository as it was cloned; ask for its whole diff, or download the files"
    )]
    CloneNotKept,
    /// Holds git's error output.
    #[error("git diff failed: {0}. The sandbox needs git, and the workspace its .git folder")]
    DiffFailed(String),
    #[error(transparent)]
    NoVaultKey(secrets::Error),
    #[error(transparent)]
    SecretUnreadable(secrets::Error),
    #[error("schedule_id: the schedule is archived; create a new one")]
    ScheduleArchived,
    #[error(
        "no key of this server opens the schedule's template; add the key that it was saved under to --vault-key, or replace the template"
    )]
    TemplateUnreadable,
    #[error("{field}: the vault {name:?} is archived; use another")]
    VaultArchived { field: String, name: String },
    #[error("credential_id: the credential is archived; create another")]
    CredentialArchived,
    #[error(
        "the first key turns keys on, so it must be an admin key that does not expire; create that one first"
    )]
    FirstKeyNotAdmin,
    #[error(
        "key_id: it is the tenant's last admin key, or its last that does not expire; create another first"
    )]
    LastAdminKey,
    #[error("{0}")]
    SkillsNotPinned(PinRefusal),
    #[error(transparent)]
    DefinitionArchived(store::Error),
    #[error("{0}_id: the {0} `default` always exists, so it cannot be archived")]
    DefaultNotArchivable(Resource),
    #[error("version: {0}")]
    OnlySkillVersion(store::Error),
    #[error("skill_id: the upload {0}")]
    SkillRenamed(store::Error),
    #[error("skill_id: {0} comes with Berth; only an agent that lists it has it")]
    SkillBuiltIn(String),
    #[error("candidate_id: it was already promoted to the skill {0:?}")]
    CandidatePromoted(String),
    #[error("candidate_id: it was already rejected")]
    CandidateRejected,

    // Another change came first. The client can start again.
    #[error(transparent)]
    VersionConflict(store::Error),
    #[error("the task was withdrawn before its turn")]
    MessageWithdrawn,
    #[error("the session moved to another sandbox meanwhile, without this change; do it again")]
    SandboxReplaced,
    #[error(
        "this is a retry, and an identical request was answered in the last 15 minutes, so nothing was done; check whether the first try took effect, and send the request anew if not"
    )]
    RetryAmbiguous,

    /// [`store::memory_stores::Refusal`] has the cases.
    #[error(transparent)]
    MemoryStore(#[from] store::memory_stores::Refusal),

    // A limit has been reached.
    #[error("the tenant is over its limit of {per_second} requests a second; slow down")]
    RateLimited { per_second: NonZeroU32 },
    #[error(transparent)]
    QuotaExceeded(store::Error),
    #[error(transparent)]
    InboxFull(store::Error),
    #[error(transparent)]
    ReplicaFull(SubmitError),
    #[error("name: the session has its limit of {MAX_SOURCES} pieces of context; remove one")]
    TooMuchContext,
    #[error("file: the session has its limit of {MAX_FILES} files; remove one")]
    TooManyFiles,
    #[error(
        "the tenant has its limit of {limit} attached terminals and forwarded connections; close one"
    )]
    TooManyRelays { limit: usize },

    // The client can repeat the call, here or on another replica.
    #[error("{SHUTTING_DOWN}")]
    ShuttingDown,
    /// Names both ids, because the client may have left them for the server to generate.
    #[error(
        "{SHUTTING_DOWN}. It is stored, under session_id {session_id:?} and request_id {request_id:?}"
    )]
    ShuttingDownAfterStoring { session_id: Arc<str>, request_id: String },
    #[error(
        "{0}. Nothing acknowledged is lost; repeat the call when the database is back or has free space"
    )]
    DatabaseUnavailable(store::Error),
    #[error(transparent)]
    SessionChanging(store::Error),
    #[error("other changes or a refresh kept coming first, so nothing was done; repeat the call")]
    VaultChanging,
    #[error(transparent)]
    ServerTooOld(store::Error),
    #[error(transparent)]
    SandboxUnavailable(#[from] SandboxOutage),

    // Data was lost, or Berth has a bug.
    #[error(transparent)]
    RecordUnreadable(store::Error),
    #[error("some of the command's output was lost; write it to a file and download that")]
    OutputLost,
    #[error("the orchestrator failed on this request; see its log")]
    DriverFailed,
    /// A task that the operation spawned panicked or was cancelled.
    #[error("{0}")]
    TaskFailed(String),

    // Errors of others, which the client gets unchanged.
    /// The sandbox service's refusal of a command or transfer.
    #[error("{}", .0.message())]
    Sandbox(tonic::Status),
    /// The edge's own error in reading a stream of requests.
    #[error(transparent)]
    RequestStream(Box<dyn std::error::Error + Send + Sync>),
}

/// What a sandbox service was needed for when it did not answer.
#[derive(Debug, thiserror::Error)]
pub enum SandboxOutage {
    #[error("the sandbox service {node:?} is not answering")]
    Connecting { node: String },
    #[error(
        "the sandbox service stopped answering during the transfer; \
        each file is either as it was or whole, so copy again once it is back"
    )]
    Transferring,
    #[error("{CHECKPOINT_UNREAD}: {cause}")]
    CheckingCheckpoint { cause: String },
    #[error("the sandbox service stopped answering during the comparison; repeat the call")]
    Comparing,
    #[error("the connection to the sandbox service was lost; repeat the call")]
    Relaying,
    #[error(transparent)]
    NoReader(#[from] crate::fleet::NoReader),
}

/// The kinds of thing that a request can name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Agent,
    Blob,
    Candidate,
    Credential,
    Delivery,
    Environment,
    File,
    Grant,
    Key,
    Memory,
    Message,
    Pack,
    Profile,
    Run,
    Schedule,
    /// One of a session's files or repositories.
    Mount,
    Secret,
    Session,
    Skill,
    Vault,
    Webhook,
}

impl Display for Resource {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if *self == Self::Mount {
            return formatter.write_str("resource");
        }
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Error {
    pub(super) fn not_found(resource: Resource, field: &str, name: impl Display) -> Self {
        Self::NotFound { resource, field: field.into(), name: name.to_string() }
    }

    pub(super) fn version_not_found(resource: Resource, field: &str, wanted: &VersionedId) -> Self {
        let name = wanted.id.into();
        match wanted.version {
            0 => Self::not_found(resource, field, wanted.id),
            version => Self::VersionNotFound { resource, field: field.into(), name, version },
        }
    }

    pub(super) fn task_failed(cause: impl Display) -> Self {
        Self::TaskFailed(cause.to_string())
    }
}

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        match error {
            store::Error::Database(_) => {
                tracing::warn!(%error, "refusing a call");
                Self::DatabaseUnavailable(error)
            }
            store::Error::Closed => Self::SessionClosed,
            store::Error::Corrupt(_) => Self::RecordUnreadable(error),
            store::Error::NoSession => Self::SessionGone,
            store::Error::FileGone => Self::FileGone(error),
            store::Error::Fenced | store::Error::Closing => Self::SessionChanging(error),
            store::Error::TooNew => Self::ServerTooOld(error),
            store::Error::InboxFull(_) => Self::InboxFull(error),
            store::Error::Quota { .. } => Self::QuotaExceeded(error),
            store::Error::DefinitionArchived => Self::DefinitionArchived(error),
            store::Error::OnlySkillVersion => Self::OnlySkillVersion(error),
            store::Error::SkillRenamed { .. } => Self::SkillRenamed(error),
            store::Error::VaultArchived(name) => {
                Self::VaultArchived { field: "vault_id".into(), name }
            }
            store::Error::VersionConflict(_) => Self::VersionConflict(error),
            store::Error::CheckpointGone => Self::CheckpointExpired(error),
        }
    }
}

impl From<SubmitError> for Error {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::Stopping => Self::ShuttingDown,
            SubmitError::Full(_) => Self::ReplicaFull(error),
            SubmitError::Blocked(blocked) => Self::PolicyViolation(blocked.to_string()),
            SubmitError::Store(error) => error.into(),
            SubmitError::Secrets(error) => error.into(),
        }
    }
}

impl From<secrets::Error> for Error {
    fn from(error: secrets::Error) -> Self {
        match error {
            secrets::Error::Store(error) => error.into(),
            secrets::Error::NoKey => Self::NoVaultKey(error),
            secrets::Error::Unreadable { .. } => Self::SecretUnreadable(error),
        }
    }
}

impl From<PinError> for Error {
    fn from(error: PinError) -> Self {
        match error {
            PinError::Store(error) => error.into(),
            PinError::Refused(refusal) => Self::SkillsNotPinned(refusal),
        }
    }
}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Closed => Self::SessionClosed,
            Rejection::Busy => Self::TurnRunning,
            Rejection::WorkspaceInUse => Self::WorkspaceInUse,
            Rejection::Unsaved => {
                Self::FilesNotSaved("the latest checkpoint failed, or left files out".into())
            }
            Rejection::NoSuchPendingMessage => Self::MessageNotPending,
            Rejection::NoSuchOpenCall => Self::CallNotOpen,
            Rejection::SandboxReplaced => Self::SandboxReplaced,
            Rejection::NoSuchResource => Self::ResourceGone,
            Rejection::PathTaken => Self::PathTaken,
            Rejection::TooManyFiles => Self::TooManyFiles,
            Rejection::NoGoal => Self::NoGoal,
            Rejection::NoBudget => Self::NoBudget,
            Rejection::BudgetTooLow => Self::BudgetTooLow,
            Rejection::BudgetReached => Self::BudgetReached,
            Rejection::TooManyLabels => {
                let problem = format!("the session would have more than its limit of {MAX_LABELS}");
                invalid("labels", problem).into()
            }
            Rejection::TooMuchContext => Self::TooMuchContext,
            Rejection::Thread => Self::Subagent,
            Rejection::Internal | Rejection::Late => Self::DriverFailed,
        }
    }
}
