//! Starts, reaps, finds and kills the user's processes.

pub mod background;
mod children;
mod command;
mod cwd;
pub mod family;
pub mod one_shot;
mod supervise;

pub use children::{Child, Children};
pub use command::{Launch, user_command};
pub use cwd::check_cwd;
