//! Everything that the commands print. Results go to standard output and the rest to standard
//! error, and no text from a model, a sandbox or another user can drive the terminal.

mod milestones;
mod terminal;
mod transcript;
mod wording;

pub use self::{milestones::*, terminal::*, transcript::Transcript, wording::*};
