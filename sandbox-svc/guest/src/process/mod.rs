//! Starts, reaps, finds and kills the user's processes.

pub mod background;
mod children;
mod command;
mod cwd;
pub mod family;
pub mod one_shot;
pub mod pty;
mod supervise;

pub use children::{Child, Children};
pub use command::{Launch, user_command, with_functions};
pub use cwd::check_cwd;
