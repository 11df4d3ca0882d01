//! Renders a program's output as a terminal would last show it: with no escape codes, and with each
//! redrawn line once.
//!
//! The guest uses this to condense output that it cannot keep, and the orchestrator to prepare
//! output for the model. Time is linear in the input, and memory is bounded whatever the input.
//!
//! Overwriting can leave part of a secret, which masking would not recognise. So the result lists
//! its *seams*: the places where text was cut by overwriting or erasing.

mod history;
mod parse;
mod row;
mod screen;
#[cfg(test)]
mod tests;

pub use parse::{Printable, is_plain, printable};
pub use screen::{Rendered, Screen};

/// Marks a seam in condensed output. It is an unknown code, and any such code leaves a seam.
const SEAM: &str = "\x1b[=z";
