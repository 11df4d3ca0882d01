//! Tracks the copies (saves and restores) that this service has queued or started, so that a delete
//! can cancel them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Result, SnapshotError};
use crate::ids::Key;

#[derive(Default)]
pub struct InFlight(Mutex<State>);

#[derive(Default)]
struct State {
    copies: Vec<Weak<CopyHandle>>,
    deletions: Vec<Weak<Deletion>>,
}

/// Until this is dropped, any copy that begins for the sandbox is cancelled too.
pub struct Deletion {
    sandbox: Key,
    has_cancelled: AtomicBool,
}

/// Keeps one copy registered until it is dropped.
pub struct CopyHandle {
    sandbox: Key,
    /// The snapshot that is being taken, if one is.
    snapshot: Option<Key>,
    cancelled: CancellationToken,
}

impl InFlight {
    pub fn register(&self, sandbox: &Key, snapshot_id: Option<&str>) -> Arc<CopyHandle> {
        let copy = Arc::new(CopyHandle {
            sandbox: sandbox.clone(),
            snapshot: snapshot_id.map(|id| sandbox.sibling(id)),
            cancelled: CancellationToken::new(),
        });
        let mut state = self.0.lock();
        for deletion in state.deletions.iter().filter_map(Weak::upgrade) {
            deletion.apply_to(&copy);
        }
        state.copies.retain(|copy| copy.strong_count() > 0);
        state.copies.push(Arc::downgrade(&copy));
        copy
    }

    pub fn cancel_sandbox(&self, key: &Key) -> Arc<Deletion> {
        let deletion = Arc::new(Deletion { sandbox: key.clone(), has_cancelled: false.into() });
        let mut state = self.0.lock();
        for copy in state.copies.iter().filter_map(Weak::upgrade) {
            deletion.apply_to(&copy);
        }
        state.deletions.retain(|deletion| deletion.strong_count() > 0);
        state.deletions.push(Arc::downgrade(&deletion));
        deletion
    }

    /// Returns whether there was anything to cancel.
    pub(super) fn cancel_snapshot(&self, key: &Key) -> bool {
        let mut found = false;
        for copy in self.0.lock().copies.iter().filter_map(Weak::upgrade) {
            if copy.snapshot.as_ref() == Some(key) {
                copy.cancelled.cancel();
                found = true;
            }
        }
        found
    }
}

impl Deletion {
    pub fn has_cancelled(&self) -> bool {
        self.has_cancelled.load(Ordering::SeqCst)
    }

    fn apply_to(&self, copy: &CopyHandle) {
        if copy.sandbox == self.sandbox {
            self.has_cancelled.store(true, Ordering::SeqCst);
            copy.cancelled.cancel();
        }
    }
}

impl CopyHandle {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pending_delete_cancels_new_copies_until_it_is_dropped() {
        let [key, other] = ["a", "b"].map(|id| Key { tenant: "t".into(), id: id.into() });
        let in_flight = InFlight::default();
        let deletion = in_flight.cancel_sandbox(&key);
        assert!(!in_flight.register(&other, None).is_cancelled() && !deletion.has_cancelled());
        assert!(in_flight.register(&key, None).is_cancelled() && deletion.has_cancelled());
        drop(deletion);
        assert!(!in_flight.register(&key, None).is_cancelled());
    }
}
