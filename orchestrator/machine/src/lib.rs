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
mod context;
mod conversation;
mod effect;
mod guards;
mod hooks;
mod inbox;
mod input;
mod limits;
mod mcp;
mod model;
pub mod patterns;
mod policy;
mod sandbox;
mod seams;
mod state;
mod summary;
mod time;
pub mod tools;
mod turn;

pub use answer::for_clients;
pub use calls::{CallEnd, CellAnswer, CellPlan, ToolOutput};
pub use conversation::{Conversation, block, text_of};
pub use effect::{Checkpoint, Effect, EffectId, McpCall, Outcome, ToolRun, Work};
pub use input::{
    Archive, CancelCall, ChangeWorkspace, Command, IdleSince, Input, Interrupt, Move,
    OpenWorkspace, Rejection, ResolveApproval, SendMessage, StoredCommand, SubmitResult, Withdraw,
};
pub use model::Prompt;
pub use sandbox::{Boot, Location, SandboxFault};
pub use state::{Events, State};
pub use time::Time;
