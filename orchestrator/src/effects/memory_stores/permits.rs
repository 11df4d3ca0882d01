//! Limits how many syncs run at once, since each may hold all of a store's content in memory.
//!
//! A permit is held while the sandbox answers, which may be slow. So a session holds or waits for
//! only one at a time, however many stores it has.

use tokio::sync::{Mutex, MutexGuard, Semaphore, SemaphorePermit};

const MAX_SYNCS: usize = 16;
static SYNCS: Semaphore = Semaphore::const_new(MAX_SYNCS);

#[derive(Default)]
pub struct SessionPermits(Mutex<()>);

impl SessionPermits {
    pub async fn acquire(&self) -> (MutexGuard<'_, ()>, Option<SemaphorePermit<'static>>) {
        let own = self.0.lock().await;
        (own, SYNCS.acquire().await.ok())
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_session_with_many_stalled_syncs_does_not_stall_another() {
        let (stalled, other) = (SessionPermits::default(), SessionPermits::default());
        let held = Vec::from_iter((0..MAX_SYNCS).filter_map(|_| stalled.acquire().now_or_never()));
        assert_eq!(held.len(), 1);
        assert!(other.acquire().now_or_never().is_some());
    }
}
