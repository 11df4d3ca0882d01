//! Limits how many sandboxes run at once, and the sum of their memory limits.

use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;

use super::error::{Error, Result};

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub sandboxes: u32,
    pub memory_bytes: u64,
}

/// A shortage that parking or deleting another sandbox would relieve.
#[derive(Debug, thiserror::Error)]
pub enum CapacityError {
    #[error("{running} sandboxes are running; park or delete one, or raise --max-sandboxes")]
    Sandboxes { running: u32 },
    #[error(
        "the sandbox needs {wanted} of memory and {used} of {limit} is taken; \
         ask for less, park or delete a sandbox, or raise --max-memory"
    )]
    Memory { wanted: ByteSize, used: ByteSize, limit: ByteSize },
}

pub struct Capacity {
    pub limit: Load,
    used: Arc<Mutex<Load>>,
}

/// One running sandbox's share of the capacity. Dropping it frees that share.
pub struct Reservation {
    memory_bytes: u64,
    used: Arc<Mutex<Load>>,
}

impl Capacity {
    pub fn new(limit: Load) -> Self {
        Self { limit, used: Arc::default() }
    }

    pub fn used(&self) -> Load {
        *self.used.lock()
    }

    pub fn reserve(&self, memory_bytes: u64) -> Result<Reservation> {
        // This is a separate error because parking other sandboxes would not help.
        if memory_bytes > self.limit.memory_bytes {
            return Err(Error::TooLarge(ByteSize(self.limit.memory_bytes)));
        }
        let mut used = self.used.lock();
        if used.sandboxes >= self.limit.sandboxes {
            return Err(Error::AtCapacity(CapacityError::Sandboxes { running: used.sandboxes }));
        }
        if used.memory_bytes + memory_bytes > self.limit.memory_bytes {
            let [wanted, used, limit] =
                [memory_bytes, used.memory_bytes, self.limit.memory_bytes].map(ByteSize);
            return Err(Error::AtCapacity(CapacityError::Memory { wanted, used, limit }));
        }
        Ok(self.grant(&mut used, memory_bytes))
    }

    /// Counts a sandbox that is already running, even if that exceeds the current limits.
    pub fn adopt(&self, memory_bytes: u64) -> Reservation {
        self.grant(&mut self.used.lock(), memory_bytes)
    }

    fn grant(&self, used: &mut Load, memory_bytes: u64) -> Reservation {
        used.sandboxes += 1;
        used.memory_bytes += memory_bytes;
        Reservation { memory_bytes, used: self.used.clone() }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut used = self.used.lock();
        used.sandboxes -= 1;
        used.memory_bytes -= self.memory_bytes;
    }
}
