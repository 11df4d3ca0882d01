//! What a session does next, as pure functions of its log: no I/O, clock or randomness.
//!
//! A [`State`] is a fold of events. A driver feeds it [`Input`]s, commits the events that come
//! back, and then makes its running tasks match [`State::pending`]. Since the work in flight is
//! derived from the log, recovering from a crash is the same as loading a session.
//!
//! Only [`State::apply`] is ever replayed. Decisions are logged, so every other function may
//! change between releases.

mod answer;
mod calls;
mod compaction;
mod context;
mod conversation;
mod deliveries;
pub mod driver;
mod effect;
mod frame;
mod goal;
mod guards;
mod held;
pub mod history;
mod hooks;
mod inbox;
mod input;
mod learning;
mod limits;
mod mcp;
pub mod memory;
mod model;
mod outcome;
pub mod patterns;
mod policy;
pub mod projection;
mod round;
mod sandbox;
#[cfg(test)]
mod scenarios;
mod seams;
mod settings;
mod side;
mod skills;
pub mod stand_in;
mod state;
mod summary;
#[cfg(test)]
mod testing;
mod threads;
mod time;
pub mod tools;
mod transcript;
mod turn;
mod usage;

pub use berth_api::v1::Checkpoint;
pub use calls::sealed::Cipher;
pub use calls::{CallEnd, CellAnswer, CellPlan, MAX_NESTED_RESULT_CHARACTERS, ToolOutput};
pub use context::sources::MAX_SOURCES;
pub use conversation::{Conversation, block, text_of};
pub use deliveries::Delivery;
pub use effect::{Effect, EffectId, McpCall, Outcome, ToolRun, Work};
pub use guards::inbound;
pub use input::{
    Archive, CancelCall, ChangeGoal, ChangeWorkspace, Command, HoldWorkspace, IdleSince, Input,
    Interrupt, Move, OpenWorkspace, Rejection, ReleaseWorkspace, ResolveApproval, SendMessage,
    StoredCommand, SubmitResult, Withdraw,
};
pub use model::Prompt;
pub use outcome::copy::{Checks, CopyTask, Inspect, Origin};
pub use outcome::workspace_path;
pub use policy::check_profile;
pub use projection::for_clients;
pub use sandbox::checkpoints::Saved;
pub use sandbox::holds::HOLD_LIFETIME;
pub use sandbox::{Boot, Location, SandboxFault};
pub use state::{Events, State};
pub use threads::Spawn;
pub use threads::mail::Mail;
pub use time::Time;
