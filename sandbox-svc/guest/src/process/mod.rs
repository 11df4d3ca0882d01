//! Starts, reaps, finds and kills the user's processes.

pub mod background;
mod children;
mod cwd;
pub mod family;

pub use children::{Child, Children, user_command};
pub use cwd::check_cwd;
