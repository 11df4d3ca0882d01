//! Bounds the memory that listings take. A copy holds about 1 KB for each file, so while several
//! small copies run at once, large ones take turns in a queue of their own.

use tokio::sync::{Semaphore, SemaphorePermit};

const SMALL_ENTRIES: usize = 20_000;
const SMALL_BYTES: usize = 4 << 20;
const SMALL_COPIES: usize = 8;
const LARGE_COPIES_WAITING: usize = 24;

pub(super) struct Rooms {
    small: Semaphore,
    queue: Semaphore,
    large: Semaphore,
}

/// One copy's right to hold listings. It must outlive them.
pub struct Room<'a> {
    rooms: &'a Rooms,
    place: Option<SemaphorePermit<'a>>,
    is_large: bool,
}

impl Rooms {
    pub fn new() -> Self {
        let [small, queue, large] = [SMALL_COPIES, LARGE_COPIES_WAITING, 1].map(Semaphore::new);
        Self { small, queue, large }
    }

    pub async fn enter(&self) -> Room<'_> {
        Room { rooms: self, place: self.small.acquire().await.ok(), is_large: false }
    }
}

impl Room<'_> {
    /// Returns when a listing of this size may be held.
    pub async fn fit(&mut self, entries: usize, bytes: usize) {
        if !self.is_large && (entries > SMALL_ENTRIES || bytes > SMALL_BYTES) {
            self.place = self.rooms.queue.acquire().await.ok();
            self.place = self.rooms.large.acquire().await.ok();
            self.is_large = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn large_copies_take_turns_and_keep_no_small_one_waiting() {
        let rooms = Rooms::new();
        let large = async || {
            let mut room = rooms.enter().await;
            room.fit(SMALL_ENTRIES + 1, 0).await;
            room
        };
        let first = large().now_or_never().unwrap();
        let mut waiting = Vec::from_iter((0..SMALL_COPIES).map(|_| Box::pin(large())));
        assert!(waiting.iter_mut().all(|copy| copy.now_or_never().is_none()));
        assert!(rooms.enter().now_or_never().is_some());
        drop(first);
        assert!(waiting[0].as_mut().now_or_never().is_some());
    }
}
