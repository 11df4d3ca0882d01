//! Per-sandbox locks, which serialise changes to a sandbox. They are keyed by name, so they also
//! cover a sandbox that does not exist yet.
//!
//! Each sandbox has two. The main lock ([`SandboxGuard`]) covers any change to its lifecycle. The
//! files lock ([`FilesGuard`]) is also taken by snapshots, restores and parking. A snapshot of a
//! running sandbox may take long and changes nothing, so it releases the main lock and keeps only
//! the files lock. To avoid deadlock, take the files lock first.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::ids::Key;

#[derive(Clone, Default)]
pub struct Locks(Arc<Mutex<Table>>);

type Table = HashMap<(Key, Purpose), Weak<Entry>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    Change,
    Files,
}

/// One lock. It stays in the table only while someone holds it or waits for it.
struct Entry {
    key: (Key, Purpose),
    locks: Locks,
    mutex: Arc<tokio::sync::Mutex<()>>,
}

pub struct SandboxGuard {
    _guard: OwnedMutexGuard<()>,
    entry: Arc<Entry>,
}

pub struct FilesGuard {
    _guard: SandboxGuard,
}

impl Locks {
    pub async fn lock(&self, key: &Key) -> SandboxGuard {
        self.acquire(key, Purpose::Change).await
    }

    pub async fn lock_files(&self, key: &Key) -> FilesGuard {
        FilesGuard { _guard: self.acquire(key, Purpose::Files).await }
    }

    async fn acquire(&self, key: &Key, purpose: Purpose) -> SandboxGuard {
        let entry = self.entry(&(key.clone(), purpose));
        SandboxGuard { _guard: entry.mutex.clone().lock_owned().await, entry }
    }

    pub fn try_lock(&self, key: &Key) -> Option<SandboxGuard> {
        let entry = self.entry(&(key.clone(), Purpose::Change));
        Some(SandboxGuard { _guard: entry.mutex.clone().try_lock_owned().ok()?, entry })
    }

    fn entry(&self, key: &(Key, Purpose)) -> Arc<Entry> {
        let mut table = self.0.lock();
        table.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let entry =
                Arc::new(Entry { key: key.clone(), locks: self.clone(), mutex: Arc::default() });
            table.insert(key.clone(), Arc::downgrade(&entry));
            entry
        })
    }
}

impl SandboxGuard {
    pub fn key(&self) -> &Key {
        &self.entry.key.0
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut table = self.locks.0.lock();
        if table.get(&self.key).is_some_and(|entry| entry.strong_count() == 0) {
            table.remove(&self.key);
        }
    }
}
