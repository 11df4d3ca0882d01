//! Effects: work that a session has started in the outside world, and its results.
//!
//! An effect is pending from the event that starts it until the event that records its result. A
//! driver that claims a session runs every pending effect, so each kind of work documents how it
//! recovers: by a retry, by re-attaching, or as a result that is unknown.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::{
    Checkpoint, CheckpointPurpose, ModelCallFailed, ModelCallFinished, ModelFailure, OutputMark,
    SandboxPlaced, SandboxReady, SideCallPurpose,
};

use super::Time;
use super::calls::job::JobPlan;
use super::calls::{CallEnd, CellPlan};
use super::tools::Invocation;
use super::workspace::checkpoints::Saved;
use super::workspace::{Boot, Location, SandboxFault};

/// The sequence of the event that started the effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EffectId(pub i64);

#[derive(Clone, Debug, PartialEq)]
pub struct Effect {
    pub work: Work,
    /// The work should stop now. It still ends with a result.
    pub cancelled: bool,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "boxing would add an allocation to every step")]
pub enum Work {
    /// Send [`super::State::prompt`]. After a crash it is logged as abandoned and started again.
    CallModel,
    /// Send [`super::State::side_prompt`]. Retried.
    SideCall(SideCallPurpose),
    /// Re-attaches by `execution_id`. Only the boot `boot_id` may run it.
    RunTool(ToolRun),
    /// Kill a cell or a job. Retried: doing so twice is harmless.
    StopExecution { boot: Boot, execution_id: String },
    /// Choose a node that can read the checkpoint, if there is one. Retried.
    PlaceSandbox { checkpoint: Option<Checkpoint> },
    /// Retried: creating a sandbox twice gives the same one.
    CreateSandbox(SandboxPlaced),
    /// Retried.
    WakeSandbox(Location),
    /// Retried.
    ParkSandbox(Location),
    /// End this session's shell and interpreter in a sandbox that it borrows. Retried.
    LeaveSandbox(Location),
    /// Retried: a snapshot's id names one snapshot. None is stored if the files equal `previous`.
    Checkpoint {
        sandbox: Location,
        snapshot_id: String,
        previous: Option<Checkpoint>,
        purpose: CheckpointPurpose,
    },
    /// Work that a feature defines.
    Feature(AnyWork),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolRun {
    pub call_id: String,
    pub invocation: Invocation,
    /// The time limit of the command or cell, if it has one.
    pub timeout: Option<Duration>,
    /// When to stop waiting for it, and return its output so far.
    pub yield_at: Option<Time>,
    /// How much of its output earlier calls have returned.
    pub shown: OutputMark,
    pub sandbox: Location,
    /// A longer result is truncated for the model, so `read` ends its page before that.
    pub max_result_characters: usize,
    pub boot_id: String,
    pub execution_id: String,
    /// The event under which live output is published. For a cell, the one that first started it.
    pub start_sequence: i64,
    /// Whether watchers may see its output as it comes.
    pub is_live: bool,
    /// Whether a cell made the call. It is in the same sandbox, so it gets the result unmasked.
    pub is_nested: bool,
    pub cell: CellPlan,
    pub job: Option<JobPlan>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EffectResult {
    Replied(ModelCallFinished),
    ModelFailed(ModelCallFailed),
    /// How any tool call's work ends, including that of a feature's tool.
    ToolEnded {
        end: CallEnd,
        fault: Option<SandboxFault>,
    },
    CellStopped {
        confirmed: bool,
    },
    Placed(SandboxPlaced),
    Started(SandboxReady),
    /// The sandbox could not be placed or started.
    NotStarted(SandboxFault),
    Parked {
        confirmed: bool,
        /// The files that no checkpoint holds, which were lost with the container.
        lost_paths: Vec<String>,
    },
    Checkpointed(Result<Saved, SandboxFault>),
    /// A result, and what a feature's work found right after it. One commit records both.
    WithFinding(Box<EffectResult>, AnyResult),
    /// A result that a feature defines.
    Feature(AnyResult),
}

/// What the driver needs to know about a feature's `Work`.
pub trait Recoverable: Payload {
    /// Whether a replica that is shutting down should wait for it, because the next driver could
    /// not re-attach, and would lose the result or pay for it again.
    fn is_worth_finishing(&self) -> bool {
        false
    }

    /// The result to record when the work cannot be done at all, as after a panic. `None` for work
    /// that ends with its turn, such as a tool call's.
    fn failure(&self, error: String) -> Option<EffectResult>;
}

/// Marks a feature's `WorkResult`, which then converts into an [`EffectResult`].
pub trait Completion: Payload {}

/// A value that can be compared after its type is erased.
pub trait Payload: Any + Debug + Send + Sync {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Any + Debug + PartialEq + Send + Sync> Payload for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

/// Some feature's `Work`.
#[derive(Clone, Debug)]
pub struct AnyWork(Arc<dyn Recoverable>);

/// Some feature's `WorkResult`.
#[derive(Clone, Debug)]
pub struct AnyResult(Arc<dyn Completion>);

impl AnyWork {
    pub fn get<T: Recoverable>(&self) -> Option<&T> {
        (self.0.as_ref() as &dyn Any).downcast_ref()
    }
}

impl AnyResult {
    pub fn get<T: Any>(&self) -> Option<&T> {
        (self.0.as_ref() as &dyn Any).downcast_ref()
    }
}

impl PartialEq for AnyWork {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().equals(other.0.as_ref())
    }
}

impl PartialEq for AnyResult {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().equals(other.0.as_ref())
    }
}

impl<T: Recoverable> From<T> for Work {
    fn from(work: T) -> Self {
        Self::Feature(AnyWork(Arc::new(work)))
    }
}

impl<T: Completion> From<T> for AnyResult {
    fn from(result: T) -> Self {
        Self(Arc::new(result))
    }
}

impl<T: Completion> From<T> for EffectResult {
    fn from(result: T) -> Self {
        Self::Feature(result.into())
    }
}

impl Effect {
    /// An effect that has not been cancelled.
    pub fn new(work: impl Into<Work>) -> Self {
        Self { work: work.into(), cancelled: false }
    }
}

impl Work {
    /// This work as a feature's `Work`, if it is of that type.
    pub fn get<T: Recoverable>(&self) -> Option<&T> {
        match self {
            Self::Feature(work) => work.get(),
            _ => None,
        }
    }

    /// See [`Recoverable::is_worth_finishing`].
    pub fn is_worth_finishing(&self) -> bool {
        match self {
            Self::CallModel | Self::SideCall(_) | Self::Checkpoint { .. } => true,
            Self::Feature(work) => work.0.is_worth_finishing(),
            _ => false,
        }
    }

    /// See [`Recoverable::failure`].
    pub fn failure(&self, error: String) -> Option<EffectResult> {
        match self {
            Self::SideCall(_) => Some(EffectResult::ModelFailed(ModelCallFailed {
                failure: ModelFailure::Permanent.into(),
                error,
                ..Default::default()
            })),
            Self::StopExecution { .. } => Some(EffectResult::CellStopped { confirmed: false }),
            Self::Checkpoint { .. } => {
                Some(EffectResult::Checkpointed(Err(SandboxFault::Broken(error))))
            }
            Self::Feature(work) => work.0.failure(error),
            _ => None,
        }
    }
}

impl EffectResult {
    /// Adds a finding, for [`Feature::observe`](super::Feature::observe).
    pub fn with_finding(self, finding: impl Into<AnyResult>) -> Self {
        Self::WithFinding(Box::new(self), finding.into())
    }

    /// This result as a feature's `WorkResult`, if it is of that type.
    pub fn get<T: Completion>(&self) -> Option<&T> {
        match self {
            Self::Feature(result) => result.get(),
            _ => None,
        }
    }
}
