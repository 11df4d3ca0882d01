//! Starts, reaps, finds and kills the user's processes.

pub mod background;
mod children;
pub mod family;

pub use children::{Child, Children, user_command};
