//! Everything that the commands print. Results go to standard output and everything else to
//! standard error. Control characters are made harmless, so text from a model, a sandbox or another
//! user cannot control the terminal.

mod format;
mod milestones;
mod terminal;
mod transcript;
mod waits;

pub use self::{format::*, milestones::*, terminal::*, transcript::Transcript, waits::model_wait};
