//! Tests the orchestrator, with a real sandbox service and a scripted model.

pub mod access;
mod any_rpc;
mod bad_input;
mod chaos;
mod chat;
mod definitions;
mod doctor;
mod every_rpc;
mod fleet;
mod gate;
mod inbox;
mod interrupts;
mod jobs;
mod keys;
mod lifecycle;
mod outages;
mod overrides;
mod recovery;
mod repeats;
mod replicas;
mod shutdown;
mod stack;
mod surroundings;
mod sweeper;
mod terminal;
mod tools;
mod watching;
mod workspace;

pub use self::access::{create_key, operate, revoke};
pub use self::any_rpc::methods;
pub use self::chat::Chat;
pub use self::gate::{GATE, Gate};
pub use self::lifecycle::{snapshots, wait_until_empty};
pub use self::recovery::wait_for_sweep;
pub use self::stack::{Stack, obey};
