//! Decides what a session does next, as pure functions of its event log.
//!
//! The crate has no I/O, clock or randomness. A [`State`] is built by replaying events. The
//! [`driver`] gives it inputs, has the resulting events committed, and then makes the running tasks
//! match [`State::pending`]. The work in flight is derived from the log, so recovering from a crash
//! is the same as loading a session.
//!
//! Each module uses only those below it:
//!
//! | Module | Holds |
//! |---|---|
//! | `session` | The list of features, and the reasons for their order |
//! | `format1` | The frozen reader of events that do not record their decisions |
//! | [`features`] | One folder for each feature |
//! | `core` | State, turns, tool calls, the conversation, the workspace and the driver |
//! | `command`, [`projection`], `usage` | Stored commands, and plain functions of events |

mod command;
mod core;
pub mod features;
mod format1;
pub mod projection;
mod session;
#[cfg(test)]
mod testing;
mod usage;

pub use berth_api::v1::Checkpoint;

pub use crate::command::{
    Archive, CancelCall, ChangeGoal, ChangeWorkspace, Command, HoldWorkspace, IdleSince, Interrupt,
    Move, OpenWorkspace, Rejection, ReleaseWorkspace, ResolveApproval, SandboxStatus, SendMessage,
    StoredCommand, SubmitResult, UpdateSession, Withdraw,
};
pub use crate::core::calls::input::{Exchange, check_answer};
pub use crate::core::calls::job::JobPlan;
pub use crate::core::calls::sealed::Cipher;
pub use crate::core::calls::{
    CallEnd, CellAnswer, CellPlan, MAX_NESTED_RESULT_CHARACTERS, ToolOutput,
};
pub use crate::core::effect::{Effect, EffectId, EffectResult, ToolRun, Work};
pub use crate::core::meter::{Meter, Spend};
pub use crate::core::model::Prompt;
pub use crate::core::retry::OUTAGE_TIMEOUT;
pub use crate::core::updates::MAX_LABELS;
pub use crate::core::workspace::checkpoints::Saved;
pub use crate::core::workspace::{Boot, Location, SandboxFault};
pub use crate::core::{Events, Input, State, Time, block, text_of};
pub use crate::core::{driver, history, patterns, tools};
pub use crate::session::{FeatureResult, FeatureWork, built_in_tool, built_in_tools};
