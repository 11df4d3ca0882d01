//! Bounds the memory that copies take, without letting slow ones hold up the rest.
//!
//! There is no fixed number of workers, since a copy goes only as fast as its own guest. A small
//! listing needs no permission. A larger one may take three quarters of the memory that is free, so
//! some is always left for a smaller one. Buffers only add speed, and nobody waits for them.

use berth_tree::Entry;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

const MIB: usize = 1 << 20;
const LISTINGS_MIB: usize = 1024;
/// What the largest listing counts as.
const LARGEST_MIB: usize = 512;
/// What each copy may hold without asking.
const UNCOUNTED_MIB: usize = 2;
const BUFFERS_BYTES: usize = 128 * MIB;

pub(super) struct Rooms {
    taken_mib: Mutex<usize>,
    freed: Notify,
    buffers: Semaphore,
}

/// One copy's right to hold listings. It must outlive them.
pub struct Room<'a> {
    rooms: &'a Rooms,
    mib: usize,
}

impl Rooms {
    pub fn new() -> Self {
        Self {
            taken_mib: Mutex::new(0),
            freed: Notify::new(),
            buffers: Semaphore::new(BUFFERS_BYTES),
        }
    }

    /// Room for a copy that will load a stored listing of this size.
    pub async fn enter(&self, listing_bytes: u64) -> Room<'_> {
        let mut room = Room { rooms: self, mib: 0 };
        room.wait_for((listing_bytes as usize).saturating_mul(8)).await;
        room
    }

    pub fn try_buffer(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.buffers.try_acquire_many(bytes.try_into().ok()?).ok()
    }
}

impl Room<'_> {
    /// The memory that a copy takes for one entry, its chunks included.
    pub fn for_entry(entry: &Entry) -> usize {
        let chunks = entry.allocated.unwrap_or(0).min(entry.size) as usize / MIB;
        1024 + 4 * (entry.path.len() + entry.target.len()) + 256 * chunks.min(MIB)
    }

    /// Grows to `bytes`, if that is possible now.
    pub fn try_fit(&mut self, bytes: usize) -> bool {
        let wanted = bytes.div_ceil(MIB).saturating_sub(UNCOUNTED_MIB).min(LARGEST_MIB);
        if wanted <= self.mib {
            return true;
        }
        let mut taken = self.rooms.taken_mib.lock();
        let by_others = *taken - self.mib;
        if 4 * wanted > 3 * (LISTINGS_MIB - by_others) {
            return false;
        }
        *taken = by_others + wanted;
        self.mib = wanted;
        true
    }

    /// Gives back what it has while it waits, so two copies never wait for each other.
    pub async fn wait_for(&mut self, bytes: usize) {
        let bytes = bytes.max((self.mib + UNCOUNTED_MIB) * MIB);
        let rooms = self.rooms;
        loop {
            let freed = rooms.freed.notified();
            if self.try_fit(bytes) {
                return;
            }
            self.give_back();
            freed.await;
        }
    }

    fn give_back(&mut self) {
        if self.mib > 0 {
            *self.rooms.taken_mib.lock() -= std::mem::take(&mut self.mib);
            self.rooms.freed.notify_waiters();
        }
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.give_back();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn enter(rooms: &Rooms, mib: usize) -> impl Future<Output = Room<'_>> {
        rooms.enter((mib * MIB / 8) as u64)
    }

    #[test]
    fn any_number_of_slow_copies_leave_room_for_a_smaller_one() {
        for mib in [20, 100, 600] {
            let rooms = Rooms::new();
            let mut slow = Vec::from_iter((0..100).map(|_| Box::pin(enter(&rooms, mib))));
            let admitted = Vec::from_iter(slow.iter_mut().filter_map(|copy| copy.now_or_never()));
            assert!((1..100).contains(&admitted.len()));
            assert!(*rooms.taken_mib.lock() <= LISTINGS_MIB);
            assert!(enter(&rooms, mib / 5).now_or_never().is_some());

            drop(admitted);
            assert!(slow[99].as_mut().now_or_never().is_some());
        }
    }

    #[test]
    fn small_copies_never_wait() {
        let rooms = Rooms::new();
        let _rest = Vec::from_iter((0..2000).filter_map(|_| enter(&rooms, 3).now_or_never()));
        assert!(enter(&rooms, 3).now_or_never().is_none());
        assert!(enter(&rooms, UNCOUNTED_MIB).now_or_never().is_some());
    }

    #[test]
    fn two_copies_that_outgrow_their_room_do_not_wait_for_each_other() {
        let rooms = Rooms::new();
        let [mut a, mut b] = [(); 2].map(|()| enter(&rooms, 400).now_or_never().unwrap());
        assert!(a.wait_for(600 * MIB).now_or_never().is_none());
        assert!(b.wait_for(600 * MIB).now_or_never().is_some());
    }
}
