//! Operations on a session's workspace: uploads, downloads, commands, terminals, ports and changes.
//!
//! The session starts the sandbox, and the bytes then flow directly between this replica and the
//! sandbox service. A hold in the session's log keeps the sandbox in place meanwhile. Ending the hold
//! tells the session about any changes, so that it checkpoints them.

mod add;
mod changes;
mod command;
mod exec;
mod hold;
mod ports;
mod relay;
mod terminal;
mod transfer;

pub(super) use self::add::{NewFile, add_files};
pub(super) use self::changes::Present;
pub use self::changes::{changes, diff};
pub use self::exec::exec;
pub(super) use self::ports::PortHolds;
pub use self::ports::{forward_port, list_ports};
pub(super) use self::relay::Relays;
pub use self::terminal::{attach_terminal, close_terminal, list_terminals};
pub use self::transfer::{download, upload};
