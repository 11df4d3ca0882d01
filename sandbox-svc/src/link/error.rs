//! What can go wrong with a call to a guest.

use berth_wire::message::Fault;
use berth_wire::{Broken, greeting};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LinkError {
    /// The link had ended before the call, so the guest never saw it.
    #[error("the sandbox's container has just gone; repeat the call")]
    Closed,
    #[error("the connection to the sandbox's container ended")]
    Lost,
    #[error("the sandbox's guest sent {0}")]
    Misbehaved(&'static str),
    #[error("the sandbox's guest stopped answering")]
    Silent,
    #[error("the sandbox's guest speaks version {guest}, and this service {}", greeting::VERSION)]
    Version { guest: u32 },
    #[error("the sandbox has {} calls in progress; let some end", super::MAX_CALLS)]
    Busy,
    #[error("the sandbox has its limit of {limit} {what}; close one")]
    Full { limit: usize, what: &'static str },
    /// The guest is healthy, and answered the call with this error.
    #[error("{}", .0.message)]
    Refused(Fault),
}

impl From<Broken> for LinkError {
    fn from(broken: Broken) -> Self {
        match broken {
            Broken::Ended => Self::Lost,
            Broken::Violation(what) => Self::Misbehaved(what),
        }
    }
}
