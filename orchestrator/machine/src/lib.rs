//! What a session does next, as pure functions of its log: no I/O, clock or randomness.
//!
//! A [`State`] is a fold of events. A driver feeds it [`Input`]s, commits the events that come
//! back, and then makes its running tasks match [`State::pending`]. Since the work in flight is
//! derived from the log, recovering from a crash is the same as loading a session.
//!
//! Only [`State::apply`] is ever replayed. Decisions are logged, so every other function may
//! change between releases.

mod calls;
mod context;
mod conversation;
mod effect;
mod inbox;
mod input;
mod limits;
mod model;
mod sandbox;
mod seams;
mod state;
mod summary;
mod time;
pub mod tools;
mod turn;

pub use calls::{CallEnd, ToolOutput};
pub use conversation::{Conversation, block, text_of};
pub use effect::{Checkpoint, Effect, EffectId, Outcome, ToolRun, Work};
pub use input::{
    Archive, CancelCall, ChangeWorkspace, Command, IdleSince, Input, Interrupt, Move,
    OpenWorkspace, Rejection, SendMessage, StoredCommand, Withdraw,
};
pub use model::Prompt;
pub use sandbox::{Location, SandboxFault};
pub use state::{Events, State};
pub use time::Time;
