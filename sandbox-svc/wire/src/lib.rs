//! The protocol between the sandbox service and a guest, over the container's stdin and stdout.
//!
//! - [`greeting`] starts a connection, wherever in the byte stream the last one stopped.
//! - [`Connection`] carries many [`Stream`]s at once, each with its own flow control.
//! - [`message`] is what the streams say. Only the service opens one, and its first message is a
//!   [`message::Request`].
//!
//! Neither end trusts the other: a peer that breaks a rule or a bound ends the connection.

mod connection;
mod frame;
pub mod greeting;
pub mod message;
mod stream;

pub use connection::{Broken, Connection};
pub use frame::MAX_PAYLOAD;
pub use stream::{Receiver, Sender, Stream, StreamError};

/// Where commands start, and what relative paths are relative to.
pub const WORKSPACE: &str = "/workspace";
/// The home of the sandbox's user.
pub const HOME: &str = "/home/user";
