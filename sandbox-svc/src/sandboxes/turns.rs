//! Lets one change at a time happen to each sandbox, including one that does not exist yet.
//!
//! A snapshot of a live sandbox changes nothing, and may take long. It gives up the turn and keeps
//! only the [`FilesTurn`], which restores and parking wait for too. That one is taken first.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::ids::Key;

#[derive(Clone, Default)]
pub struct Turns(Arc<Mutex<Queues>>);

type Queues = HashMap<(Key, Purpose), Weak<Queue>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    Change,
    Files,
}

/// Exists while anybody has the turn or waits for it.
struct Queue {
    key: (Key, Purpose),
    turns: Turns,
    lock: Arc<tokio::sync::Mutex<()>>,
}

pub struct Turn {
    _guard: OwnedMutexGuard<()>,
    queue: Arc<Queue>,
}

pub struct FilesTurn {
    _turn: Turn,
}

impl Turns {
    pub async fn wait(&self, key: &Key) -> Turn {
        self.wait_for(key, Purpose::Change).await
    }

    pub async fn wait_for_files(&self, key: &Key) -> FilesTurn {
        FilesTurn { _turn: self.wait_for(key, Purpose::Files).await }
    }

    async fn wait_for(&self, key: &Key, purpose: Purpose) -> Turn {
        let queue = self.queue(&(key.clone(), purpose));
        Turn { _guard: queue.lock.clone().lock_owned().await, queue }
    }

    pub fn if_free(&self, key: &Key) -> Option<Turn> {
        let queue = self.queue(&(key.clone(), Purpose::Change));
        Some(Turn { _guard: queue.lock.clone().try_lock_owned().ok()?, queue })
    }

    fn queue(&self, key: &(Key, Purpose)) -> Arc<Queue> {
        let mut queues = self.0.lock();
        queues.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue =
                Arc::new(Queue { key: key.clone(), turns: self.clone(), lock: Arc::default() });
            queues.insert(key.clone(), Arc::downgrade(&queue));
            queue
        })
    }
}

impl Turn {
    pub fn key(&self) -> &Key {
        &self.queue.key.0
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let mut queues = self.turns.0.lock();
        if queues.get(&self.key).is_some_and(|queue| queue.strong_count() == 0) {
            queues.remove(&self.key);
        }
    }
}
