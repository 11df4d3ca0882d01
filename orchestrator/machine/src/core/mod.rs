//! The part of a session that every feature builds on: state, turns, model and tool calls, the
//! conversation, the workspace and the driver.
//!
//! It names no feature. Features plug in through the trait in [`feature`], and keep their own state
//! in [`slots`].

pub mod answer;
pub mod calls;
mod commands;
pub mod context;
pub mod conversation;
pub mod derived;
pub mod driver;
pub mod effect;
mod fallback;
pub mod feature;
pub mod held;
pub mod history;
pub mod inbox;
pub mod known_models;
pub mod limits;
pub mod meter;
pub mod model;
pub mod notice;
pub mod patterns;
pub mod retry;
pub mod settings;
pub mod side_calls;
pub mod slots;
mod state;
mod summary;
#[cfg(test)]
mod tests;
pub mod text;
pub mod time;
pub mod tools;
pub mod transcript;
pub mod turn;
pub mod updates;
pub mod workspace;

pub use self::conversation::{block, text_of};
pub use self::effect::{Effect, EffectId, EffectResult, Work};
pub use self::feature::{Activity, Boundary, Feature, Ruling};
pub use self::state::{Entry, Events, Input, Machine, State};
pub use self::time::Time;
pub use self::turn::Turn;
