//! Work that a session has started in the world, and how it can end.

use std::time::Duration;

use berth_api::v1::{
    DecideRequest, Hook, HookAnswered, McpServer, McpTool, ModelCallFailed, ModelCallFinished,
    ObserveRequest, SandboxPlaced,
};

use crate::tools::{Invocation, WebCall};
use crate::{Boot, CallEnd, CellPlan, Location, SandboxFault};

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
    /// Retried: a snapshot's id names one snapshot.
    Checkpoint { sandbox: Location, snapshot_id: String },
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
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub snapshot_id: String,
    pub store_id: String,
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
    },
    Checkpointed {
        error: Option<String>,
    },
}
