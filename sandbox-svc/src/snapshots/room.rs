//! Bounds the memory that listings take. A copy holds about 1 KB for each file, so while several
//! small copies run at once, large ones take turns.

use tokio::sync::{Mutex, MutexGuard};

const SMALL_ENTRIES: usize = 20_000;
const SMALL_BYTES: usize = 4 << 20;

/// One copy's right to hold listings. It must outlive them.
pub struct Room<'a> {
    large: &'a Mutex<()>,
    turn: Option<MutexGuard<'a, ()>>,
}

impl<'a> Room<'a> {
    pub(super) fn new(large: &'a Mutex<()>) -> Self {
        Self { large, turn: None }
    }

    /// Returns when a listing of this size may be held.
    pub async fn fit(&mut self, entries: usize, bytes: usize) {
        if self.turn.is_none() && (entries > SMALL_ENTRIES || bytes > SMALL_BYTES) {
            self.turn = Some(self.large.lock().await);
        }
    }
}
