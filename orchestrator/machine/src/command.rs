//! The commands that a session's inbox holds, and the reasons for rejecting one.
//!
//! Like events, these are stored data, so one list has the core's and every feature's.

use std::collections::BTreeMap;

use berth_api::v1::{
    Agent, CheckpointRequested, CompactionRequested, ContextSet, Goal, InputAnswered,
    MessageReceived, ModelChanged, ResourceChanged, SessionBudget, SessionRewound, ThreadReport,
    UploadedFile,
};

/// Inboxes store these as protobuf, so a tag is never changed or reused.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Command {
    #[prost(message, tag = "1")]
    Send(SendMessage),
    #[prost(message, tag = "2")]
    Withdraw(Withdraw),
    #[prost(message, tag = "3")]
    Interrupt(Interrupt),
    #[prost(message, tag = "4")]
    CancelCall(CancelCall),
    #[prost(message, tag = "5")]
    Archive(Archive),
    #[prost(message, tag = "6")]
    Expire(IdleSince),
    #[prost(message, tag = "7")]
    Park(IdleSince),
    #[prost(message, tag = "8")]
    Move(Move),
    #[prost(message, tag = "9")]
    OpenWorkspace(OpenWorkspace),
    #[prost(message, tag = "10")]
    ChangeWorkspace(ChangeWorkspace),
    #[prost(message, tag = "11")]
    SubmitResult(SubmitResult),
    #[prost(message, tag = "12")]
    ResolveApproval(ResolveApproval),
    #[prost(message, tag = "13")]
    SetContext(ContextSet),
    #[prost(message, boxed, tag = "14")]
    SetModel(Box<ModelChanged>),
    #[prost(message, tag = "15")]
    Compact(CompactionRequested),
    #[prost(message, tag = "16")]
    ChangeGoal(ChangeGoal),
    #[prost(message, boxed, tag = "17")]
    Rewind(Box<SessionRewound>),
    /// From a sub-agent.
    #[prost(message, boxed, tag = "18")]
    Report(Box<ThreadReport>),
    /// Renews a hold.
    #[prost(message, tag = "19")]
    HoldWorkspace(HoldWorkspace),
    #[prost(message, tag = "20")]
    ReleaseWorkspace(ReleaseWorkspace),
    #[prost(message, tag = "21")]
    Save(CheckpointRequested),
    #[prost(message, tag = "22")]
    AnswerInput(InputAnswered),
    #[prost(message, boxed, tag = "26")]
    ChangeResource(Box<ResourceChanged>),
    #[prost(message, boxed, tag = "23")]
    Update(Box<UpdateSession>),
}

impl Command {
    /// Whether a closed session rejects it.
    pub(crate) fn needs_open_session(&self) -> bool {
        matches!(
            self,
            Self::Send(_)
                | Self::OpenWorkspace(_)
                | Self::HoldWorkspace(_)
                | Self::ChangeWorkspace(_)
                | Self::SetContext(_)
                | Self::ChangeResource(_)
                | Self::SetModel(_)
                | Self::Compact(_)
                | Self::ChangeGoal(_)
                | Self::Rewind(_)
                | Self::Update(_)
        )
    }
}

/// Decodes a [`Command`].
#[derive(Clone, PartialEq, prost::Message)]
pub struct StoredCommand {
    #[prost(
        oneof = "Command",
        tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 26"
    )]
    pub command: Option<Command>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SendMessage {
    /// Its `model` holds only the turn's overrides.
    #[prost(message, required, boxed, tag = "1")]
    pub message: Box<MessageReceived>,
    /// The turn that a steer is meant for, or 0 for whichever is running.
    #[prost(int32, tag = "2")]
    pub turn: i32,
    /// The server's `--model`, for an agent that names none.
    #[prost(string, tag = "3")]
    pub default_model: String,
    /// The server's `--context-window`, which applies only to that model.
    #[prost(int32, optional, tag = "4")]
    pub default_context_window: Option<i32>,
    /// Whether input guardrails have been applied.
    #[prost(bool, tag = "10")]
    pub is_screened: bool,
    /// Why they blocked the message, which then has no content.
    #[prost(string, tag = "11")]
    pub refusal: String,
    #[prost(message, optional, boxed, tag = "12")]
    pub sandbox_status: Option<Box<SandboxStatus>>,
}

/// What its node said of an idle session's sandbox.
#[derive(Clone, PartialEq, prost::Message)]
pub struct SandboxStatus {
    /// Empty if it was not running.
    #[prost(string, tag = "1")]
    pub boot_id: String,
    /// The session's last event before the node was asked. The status says nothing of a later boot.
    #[prost(int64, tag = "2")]
    pub last_sequence: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Withdraw {
    #[prost(string, tag = "1")]
    pub request_id: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Interrupt {
    /// 0 for whichever is running.
    #[prost(int32, tag = "1")]
    pub turn: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct CancelCall {
    #[prost(string, tag = "1")]
    pub call_id: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Archive {}

/// Applies only if the session has not been used since this time.
#[derive(Clone, PartialEq, prost::Message)]
pub struct IdleSince {
    #[prost(int64, tag = "1")]
    pub micros: i64,
}

/// Leave a node that is draining.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Move {
    #[prost(string, tag = "1")]
    pub node: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct OpenWorkspace {
    #[prost(message, optional, tag = "1")]
    pub hold: Option<HoldWorkspace>,
}

/// A client's command or transfer is running.
#[derive(Clone, PartialEq, prost::Message)]
pub struct HoldWorkspace {
    #[prost(string, tag = "1")]
    pub hold_id: String,
    #[prost(bool, tag = "2")]
    pub writes: bool,
    /// It has lasted a while, so it is given longer and renewed less often.
    #[prost(bool, tag = "3")]
    pub is_long: bool,
}

/// A client's command or transfer has ended, and has changed no file that the session still has.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ReleaseWorkspace {
    #[prost(string, tag = "1")]
    pub hold_id: String,
}

/// A client has written to this sandbox, and ends its hold.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ChangeWorkspace {
    #[prost(string, tag = "1")]
    pub sandbox_id: String,
    #[prost(string, tag = "2")]
    pub hold_id: String,
    #[prost(message, repeated, tag = "3")]
    pub uploaded_files: Vec<UploadedFile>,
    /// The client is still at work in a terminal, and names no hold to end.
    #[prost(bool, tag = "4")]
    pub interim: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SubmitResult {
    #[prost(string, tag = "1")]
    pub call_id: String,
    #[prost(string, tag = "2")]
    pub text: String,
    #[prost(bool, tag = "3")]
    pub is_error: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ResolveApproval {
    #[prost(string, tag = "1")]
    pub call_id: String,
    #[prost(bool, tag = "2")]
    pub approve: bool,
    #[prost(string, tag = "3")]
    pub reason: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ChangeGoal {
    /// Unset to clear the goal. With no objective, it changes only the state and the note.
    #[prost(message, optional, tag = "1")]
    pub goal: Option<Goal>,
}

/// Whatever is unset stays as it is.
#[derive(Clone, PartialEq, prost::Message)]
pub struct UpdateSession {
    #[prost(string, optional, tag = "1")]
    pub title: Option<String>,
    #[prost(btree_map = "string, string", tag = "2")]
    pub labels: BTreeMap<String, String>,
    #[prost(string, repeated, tag = "3")]
    pub remove_labels: Vec<String>,
    /// Differs from the session's only in its tools, and has been screened.
    #[prost(message, optional, tag = "4")]
    pub agent: Option<Agent>,
    #[prost(message, optional, tag = "5")]
    pub budget: Option<SessionBudget>,
    #[prost(bool, tag = "6")]
    pub remove_budget: bool,
}

/// Inboxes store these by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Rejection {
    /// The command made the driver panic, or nothing handles it.
    Internal = 1,
    Closed = 2,
    Busy = 3,
    NoSuchPendingMessage = 4,
    NoSuchOpenCall = 5,
    /// The session has left the sandbox that the command names.
    SandboxReplaced = 6,
    /// The result is for an effect that is no longer pending.
    Late = 7,
    NoGoal = 8,
    TooMuchContext = 9,
    /// The session is a sub-agent, and takes work only from its parent.
    Thread = 10,
    /// A client's command or transfer is running.
    WorkspaceInUse = 11,
    /// The sandbox holds the only copy of some files.
    Unsaved = 12,
    TooManyLabels = 20,
    /// Only a session that has a budget can be given another.
    NoBudget = 21,
    /// The session has already spent the new budget.
    BudgetTooLow = 22,
    /// The command would call a model, and the budget does not allow that.
    BudgetReached = 23,
    NoSuchResource = 26,
    /// Another of the session's resources is at that path, or in its way.
    PathTaken = 27,
    TooManyFiles = 28,
}
