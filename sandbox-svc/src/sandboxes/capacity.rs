//! How many sandboxes may run at once, and how much memory they may be promised.

use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;

use crate::error::{Error, Result};

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub sandboxes: u32,
    pub memory_bytes: u64,
}

pub struct Capacity {
    pub limit: Load,
    used: Arc<Mutex<Load>>,
}

/// One running sandbox's share, until it is dropped.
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
        // Unlike the refusals below, parking other sandboxes would not help.
        if memory_bytes > self.limit.memory_bytes {
            return Err(Error::TooLarge(ByteSize(self.limit.memory_bytes)));
        }
        let mut used = self.used.lock();
        if used.sandboxes >= self.limit.sandboxes {
            return Err(Error::AtCapacity(format!(
                "{} sandboxes are running; park or delete one, or raise --max-sandboxes",
                used.sandboxes
            )));
        }
        if used.memory_bytes + memory_bytes > self.limit.memory_bytes {
            let [wanted, used, limit] =
                [memory_bytes, used.memory_bytes, self.limit.memory_bytes].map(ByteSize);
            return Err(Error::AtCapacity(format!(
                "the sandbox needs {wanted} of memory and {used} of {limit} is taken; \
                 ask for less, park or delete a sandbox, or raise --max-memory"
            )));
        }
        Ok(self.grant(&mut used, memory_bytes))
    }

    /// For a sandbox that is running already, whatever the limits have become.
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
