//! Bounds the memory that saves and restores use, without letting slow ones block the rest.
//!
//! There is no fixed number of workers, since a copy runs only as fast as its own guest. A small
//! listing needs no permit. A larger one may take up to three quarters of the memory that is free,
//! so some is always left for a smaller one. Buffers only add speed, so nothing ever waits for one.

use berth_tree::Entry;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

const MIB: usize = 1 << 20;
const LISTINGS_MIB: usize = 1024;
/// No listing is counted as more than this.
const LARGEST_MIB: usize = 512;
/// Each copy may use this much without it being counted.
const UNCOUNTED_MIB: usize = 2;
const BUFFERS_BYTES: usize = 128 * MIB;

pub(super) struct MemoryBudget {
    taken_mib: Mutex<usize>,
    freed: Notify,
    buffers: Semaphore,
}

/// One copy's share of the memory for listings. It must outlive those listings.
pub struct MemoryPermit<'a> {
    budget: &'a MemoryBudget,
    mib: usize,
}

impl MemoryBudget {
    pub fn new() -> Self {
        Self {
            taken_mib: Mutex::new(0),
            freed: Notify::new(),
            buffers: Semaphore::new(BUFFERS_BYTES),
        }
    }

    /// Waits for enough memory to load a stored listing of this size.
    pub async fn acquire(&self, listing_bytes: u64) -> MemoryPermit<'_> {
        let mut permit = MemoryPermit { budget: self, mib: 0 };
        permit.wait_for((listing_bytes as usize).saturating_mul(8)).await;
        permit
    }

    pub fn try_buffer(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.buffers.try_acquire_many(bytes.try_into().ok()?).ok()
    }
}

impl MemoryPermit<'_> {
    /// The memory that a copy takes for one entry, its chunks included.
    pub fn bytes_for(entry: &Entry) -> usize {
        let chunks = entry.allocated.unwrap_or(0).min(entry.size) as usize / MIB;
        1024 + 4 * (entry.path.len() + entry.target.len() + entry.attributes.len())
            + 256 * chunks.min(MIB)
    }

    /// Grows the permit to `bytes`, if that is possible without waiting.
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let wanted = bytes.div_ceil(MIB).saturating_sub(UNCOUNTED_MIB).min(LARGEST_MIB);
        if wanted <= self.mib {
            return true;
        }
        let mut taken = self.budget.taken_mib.lock();
        let by_others = *taken - self.mib;
        if 4 * wanted > 3 * (LISTINGS_MIB - by_others) {
            return false;
        }
        *taken = by_others + wanted;
        self.mib = wanted;
        true
    }

    /// Grows the permit to `bytes`. It is released during any wait, so that two copies cannot
    /// deadlock.
    pub async fn wait_for(&mut self, bytes: usize) {
        let bytes = bytes.max((self.mib + UNCOUNTED_MIB) * MIB);
        let budget = self.budget;
        loop {
            let freed = budget.freed.notified();
            if self.try_grow(bytes) {
                return;
            }
            self.release();
            freed.await;
        }
    }

    fn release(&mut self) {
        if self.mib > 0 {
            *self.budget.taken_mib.lock() -= std::mem::take(&mut self.mib);
            self.budget.freed.notify_waiters();
        }
    }
}

impl Drop for MemoryPermit<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn acquire(budget: &MemoryBudget, mib: usize) -> impl Future<Output = MemoryPermit<'_>> {
        budget.acquire((mib * MIB / 8) as u64)
    }

    #[test]
    fn any_number_of_slow_copies_leave_memory_for_a_smaller_one() {
        for mib in [20, 100, 600] {
            let budget = MemoryBudget::new();
            let mut slow = Vec::from_iter((0..100).map(|_| Box::pin(acquire(&budget, mib))));
            let admitted = Vec::from_iter(slow.iter_mut().filter_map(|copy| copy.now_or_never()));
            assert!((1..100).contains(&admitted.len()));
            assert!(*budget.taken_mib.lock() <= LISTINGS_MIB);
            assert!(acquire(&budget, mib / 5).now_or_never().is_some());

            drop(admitted);
            assert!(slow[99].as_mut().now_or_never().is_some());
        }
    }

    #[test]
    fn small_copies_never_wait() {
        let budget = MemoryBudget::new();
        let _rest = Vec::from_iter((0..2000).filter_map(|_| acquire(&budget, 3).now_or_never()));
        assert!(acquire(&budget, 3).now_or_never().is_none());
        assert!(acquire(&budget, UNCOUNTED_MIB).now_or_never().is_some());
    }

    #[test]
    fn two_copies_that_outgrow_their_permits_do_not_deadlock() {
        let budget = MemoryBudget::new();
        let [mut a, mut b] = [(); 2].map(|()| acquire(&budget, 400).now_or_never().unwrap());
        assert!(a.wait_for(600 * MIB).now_or_never().is_none());
        assert!(b.wait_for(600 * MIB).now_or_never().is_some());
    }
}
