//! Work that a session has started in the world, and how it can end.

use std::time::Duration;

use berth_api::v1::{
    Checkpoint, CheckpointPurpose, DecideRequest, Hook, HookAnswered, Inspection, McpServer,
    McpTool, Memory, MemoryDiagnostics, ModelCallFailed, ModelCallFinished, ObserveRequest,
    SandboxPlaced, SideCallPurpose, Skill,
};

use crate::memory::{MemoryCall, Recall, Scope};
use crate::tools::{Invocation, WebCall};
use crate::{Boot, CallEnd, CellPlan, Location, SandboxFault, Saved};
use crate::{Delivery, Inspect, Mail};

/// The sequence of the event that started the effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EffectId(pub i64);

#[derive(Clone, Debug, PartialEq)]
pub struct Effect {
    pub work: Work,
    /// Wind the work up now. It still ends with an outcome.
    pub cancelled: bool,
}

/// Each kind says how it recovers when a new driver finds it pending.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// Send [`crate::State::prompt`]. Logged as abandoned and tried again.
    CallModel,
    /// Re-attaches by `execution_id`. No boot but `boot_id` may run it.
    RunTool(ToolRun),
    /// Retried: killing a cell twice is harmless.
    StopCell { boot: Boot, execution_id: String },
    /// Retried.
    UseWeb { call_id: String, call: WebCall, timeout: Duration },
    /// Retried. `boot` is where a stdio server runs.
    ListMcpTools { server: McpServer, boot: Option<Boot> },
    /// Retried if read-only. Otherwise its outcome is unknown.
    CallMcp(McpCall),
    /// Retried, under the same call id.
    Decide { hook: Hook, request: Box<DecideRequest> },
    /// Retried, under the same call id.
    Observe { hook: Hook, request: Box<ObserveRequest> },
    /// Choose a node that can read the checkpoint, if there is one. Retried.
    PlaceSandbox { checkpoint: Option<Checkpoint> },
    /// Retried: creating a sandbox twice gives the same one.
    CreateSandbox(SandboxPlaced),
    /// Retried.
    WakeSandbox(Location),
    /// Retried.
    ParkSandbox(Location),
    /// Retried: a snapshot's id names one snapshot. None is stored if the files equal `previous`.
    Checkpoint {
        sandbox: Location,
        snapshot_id: String,
        previous: Option<Checkpoint>,
        purpose: CheckpointPurpose,
    },
    /// Send [`crate::State::side_prompt`]. Retried.
    AskAside(SideCallPurpose),
    /// Retried.
    Deliver { sandbox: Location, files: Vec<Delivery> },
    /// Put a letter in the inbox of the session with this name. Retried, under the same id.
    Post { to: String, mail: Mail },
    /// End a sub-agent's shell and interpreter in the sandbox that it shares. Retried.
    LeaveSandbox(Location),
    /// Re-attaches to its checks, or else starts again on a fresh copy.
    Inspect(Inspect),
    /// Retried.
    Recall(Recall),
    /// Retried, under the same id.
    Remember { scope: Scope, memory_id: String, text: String },
    /// Retried, under the same id.
    UseMemory { scope: Scope, execution_id: String, call: MemoryCall },
    /// Retried. `folder` is where its files will be, for an agent with a sandbox.
    LoadSkill { skill: Skill, folder: Option<String> },
    /// Retried, under the same id.
    ProposeSkill { candidate_id: String, reply: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolRun {
    pub call_id: String,
    pub invocation: Invocation,
    pub timeout: Duration,
    pub sandbox: Location,
    pub boot_id: String,
    pub execution_id: String,
    /// The event that live output is filed under, which for a cell is that of its first leg.
    pub start_sequence: i64,
    /// Whether watchers may see its output as it comes.
    pub is_live: bool,
    /// Whether a cell made the call. It is in the same sandbox, so it gets the result unmasked.
    pub is_nested: bool,
    pub cell: CellPlan,
}

#[derive(Clone, Debug, PartialEq)]
pub struct McpCall {
    pub call_id: String,
    pub server: McpServer,
    /// Where a stdio server runs.
    pub boot: Option<Boot>,
    /// The server's own name for the tool.
    pub tool: String,
    pub arguments_json: String,
    pub read_only: bool,
    /// Whether a cell made the call.
    pub is_nested: bool,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Replied(ModelCallFinished),
    ModelFailed(ModelCallFailed),
    ToolEnded {
        end: CallEnd,
        fault: Option<SandboxFault>,
    },
    CellStopped {
        confirmed: bool,
    },
    McpListed(Result<Vec<McpTool>, String>),
    HookAnswered(HookAnswered),
    Placed(SandboxPlaced),
    Started {
        boot_id: String,
    },
    /// The sandbox could not be placed or started.
    NotStarted(SandboxFault),
    Parked {
        confirmed: bool,
        /// The files that no checkpoint holds, and that went with the container.
        lost_paths: Vec<String>,
    },
    Checkpointed(Result<Saved, SandboxFault>),
    Delivered {
        error: Option<String>,
    },
    Posted(Result<(), String>),
    Inspected(Inspection),
    Recalled {
        diagnostics: MemoryDiagnostics,
        profile: String,
        memories: Vec<Memory>,
    },
    /// With the memory's id.
    Remembered(Result<String, String>),
    /// With the candidate's id.
    SkillProposed(Result<String, String>),
}

impl From<Work> for Effect {
    fn from(work: Work) -> Self {
        Self { work, cancelled: false }
    }
}

impl Work {
    /// Whether a successor would pay for it again or lose its result, rather than re-attach.
    pub fn is_worth_finishing(&self) -> bool {
        match self {
            Self::CallModel | Self::AskAside(_) | Self::Checkpoint { .. } => true,
            Self::CallMcp(call) => !call.read_only,
            _ => false,
        }
    }

    /// How work that only supports a turn ends when it cannot be done at all.
    pub fn failure(&self, error: String) -> Option<Outcome> {
        Some(match self {
            Self::AskAside(_) => {
                let failure = berth_api::v1::ModelFailure::Permanent.into();
                Outcome::ModelFailed(ModelCallFailed { failure, error, ..Default::default() })
            }
            Self::Checkpoint { .. } => Outcome::Checkpointed(Err(SandboxFault::Broken(error))),
            Self::Deliver { .. } => Outcome::Delivered { error: Some(error) },
            Self::Inspect(_) => Outcome::Inspected(Inspection { error, ..Default::default() }),
            Self::Recall(_) => Outcome::Recalled {
                diagnostics: MemoryDiagnostics { error, ..Default::default() },
                profile: String::new(),
                memories: Vec::new(),
            },
            Self::Remember { .. } => Outcome::Remembered(Err(error)),
            Self::ProposeSkill { .. } => Outcome::SkillProposed(Err(error)),
            _ => return None,
        })
    }
}
