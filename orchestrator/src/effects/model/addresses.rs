//! Remembers which providers' addresses have answered this replica. One that then refuses
//! connections has an outage, whereas one that never answered is more likely a mistake.

use std::collections::HashSet;

use berth_api::v1::ModelFailure;
use berth_provider::{Failure, Reply};
use parking_lot::Mutex;

/// The operator configures the addresses, so there are few.
#[derive(Default)]
pub struct Addresses(Mutex<HashSet<u64>>);

/// What the log holds in place of an address, which may be private. Stored logs depend on it.
pub fn id(origin: &str) -> u64 {
    let hash = blake3::hash(origin.as_bytes());
    hash.as_bytes()[..8].iter().fold(0, |id, byte| id << 8 | u64::from(*byte))
}

impl Addresses {
    /// Notes an answer, or makes a failure to connect transient if there has been one.
    pub fn review(&self, id: u64, result: &mut Result<Reply, Failure>) {
        match result {
            Err(failure) if failure.is_unsent => {}
            Err(failure) if failure.kind == ModelFailure::Unreachable => {
                if self.0.lock().contains(&id) {
                    failure.kind = ModelFailure::Transient;
                }
            }
            // A wrong address may answer too, with a 404.
            Err(failure) if failure.kind == ModelFailure::Permanent => {}
            _ => drop(self.0.lock().insert(id)),
        }
    }
}
