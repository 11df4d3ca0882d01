//! The copies that this service has queued or begun, so that a delete can cancel them.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Result, SnapshotError};
use crate::ids::Key;

#[derive(Default)]
pub struct InFlight(Mutex<Vec<Weak<Ticket>>>);

/// Stands for one copy until it is dropped.
pub struct Ticket {
    sandbox: Key,
    /// The snapshot that is being taken, if one is.
    snapshot: Option<Key>,
    cancelled: CancellationToken,
}

impl InFlight {
    pub fn register(&self, sandbox: &Key, snapshot_id: Option<&str>) -> Arc<Ticket> {
        let ticket = Arc::new(Ticket {
            sandbox: sandbox.clone(),
            snapshot: snapshot_id.map(|id| sandbox.sibling(id)),
            cancelled: CancellationToken::new(),
        });
        let mut tickets = self.0.lock();
        tickets.retain(|ticket| ticket.strong_count() > 0);
        tickets.push(Arc::downgrade(&ticket));
        ticket
    }

    /// Says whether there was anything to cancel.
    pub fn cancel_sandbox(&self, key: &Key) -> bool {
        self.cancel(|ticket| ticket.sandbox == *key)
    }

    pub(super) fn cancel_snapshot(&self, key: &Key) -> bool {
        self.cancel(|ticket| ticket.snapshot.as_ref() == Some(key))
    }

    fn cancel(&self, is_meant: impl Fn(&Ticket) -> bool) -> bool {
        let mut found = false;
        for ticket in self.0.lock().iter().filter_map(Weak::upgrade) {
            if is_meant(&ticket) {
                ticket.cancelled.cancel();
                found = true;
            }
        }
        found
    }
}

impl Ticket {
    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        match self.cancelled.run_until_cancelled(work).await {
            Some(done) if !self.is_cancelled() => Ok(done),
            _ => Err(SnapshotError::Cancelled),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.is_cancelled()
    }
}
