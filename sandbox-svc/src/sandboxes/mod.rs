//! The sandboxes of this service, and their lifecycle.
//!
//! A call to a live sandbox costs one look-up. Anything that changes a sandbox first waits for its
//! [`Turn`], and then runs in a task of its own, so that a caller who hangs up cannot leave it half
//! done. Only a crash can, and a sweep mends that.

mod capacity;
mod create;
mod fork;
mod leases;
mod retire;
mod sandbox;
mod snapshots;
mod turns;
mod variables;
mod wake;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use berth_api::sandbox::v1::{self as pb, SandboxState};
use parking_lot::RwLock;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

pub use capacity::{Capacity, Load};
pub use create::NewSandbox;
pub use sandbox::Sandbox;
pub use turns::Turn;
pub use variables::Variables;

use crate::disk::FreeSpace;
use crate::error::{Error, Result};
use crate::ids::Key;
use crate::images::Images;
use crate::launcher::Launcher;
use crate::pool::Pool;
use crate::snapshots::Store;

/// What the lifecycle works with.
pub struct Parts {
    pub launcher: Arc<Launcher>,
    pub images: Arc<Images>,
    pub pool: Pool,
    pub store: Store,
    pub capacity: Capacity,
    pub free_space: FreeSpace,
    pub quarantine: Duration,
}

pub struct Sandboxes {
    pub parts: Parts,
    table: RwLock<BTreeMap<Key, Arc<Sandbox>>>,
    turns: turns::Turns,
    changes: TaskTracker,
    draining: AtomicBool,
    started: SystemTime,
}

impl Sandboxes {
    /// Reads the records. Each sandbox is reconnected by the first sweep or the first call.
    pub fn load(parts: Parts) -> anyhow::Result<Arc<Self>> {
        let registry = &parts.launcher.registry;
        let mut table = BTreeMap::new();
        for (files, record) in registry.records()? {
            let reservation =
                (!record.is_parked()).then(|| parts.capacity.adopt(record.spec.memory()));
            let sandbox = Sandbox::new(registry.clone(), files, record, reservation);
            table.insert(sandbox.key.clone(), sandbox);
        }
        let draining = registry.is_draining();
        parts.pool.set_paused(draining);
        Ok(Arc::new(Self {
            parts,
            table: RwLock::new(table),
            turns: turns::Turns::default(),
            changes: TaskTracker::new(),
            draining: draining.into(),
            started: SystemTime::now(),
        }))
    }

    pub fn get(&self, key: &Key) -> Result<Arc<Sandbox>> {
        self.table.read().get(key).cloned().ok_or_else(|| Error::NoSandbox(key.id.clone()))
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.table.read().values().cloned().collect()
    }

    /// Up to `limit` of the tenant's sandboxes that follow `after` and have all of `labels`.
    pub fn list(
        &self,
        after: &Key,
        labels: &BTreeMap<String, String>,
        limit: usize,
    ) -> Vec<pb::Sandbox> {
        let table = self.table.read();
        let following = table.range((Bound::Excluded(after), Bound::Unbounded));
        let records = following.take_while(|(key, _)| key.tenant == after.tenant);
        let records = records.map(|(_, sandbox)| sandbox.record());
        records
            .filter(|record| {
                labels.iter().all(|(name, value)| record.labels.get(name) == Some(value))
            })
            .take(limit)
            .map(|record| record.describe())
            .collect()
    }

    /// What is known without asking the engine or the snapshot store.
    pub fn node(&self) -> pb::Node {
        let Parts { launcher, pool, store, capacity, free_space, .. } = &self.parts;
        let (used, table) = (capacity.used(), self.table.read());
        let parked =
            table.values().filter(|sandbox| sandbox.record().state() == SandboxState::Parked);
        let tenants: BTreeSet<_> = table.keys().map(|key| &key.tenant).collect();
        pb::Node {
            instance: launcher.engine.instance().into(),
            draining: self.draining.load(Ordering::Relaxed),
            running_sandboxes: used.sandboxes as i32,
            max_sandboxes: capacity.limit.sandboxes as i32,
            reserved_memory_bytes: used.memory_bytes as i64,
            max_memory_bytes: capacity.limit.memory_bytes.try_into().unwrap_or(i64::MAX),
            snapshot_store_id: store.known_id().unwrap_or_default().into(),
            tenants: tenants.into_iter().cloned().collect(),
            engine_error: String::new(),
            parked_sandboxes: parked.count() as i32,
            warm_containers: pool.links().len() as i32,
            disk_low: free_space.check().is_err(),
        }
    }

    pub async fn set_draining(&self, draining: bool) -> Result<()> {
        self.parts.launcher.registry.with(move |registry| registry.set_draining(draining)).await?;
        self.draining.store(draining, Ordering::Relaxed);
        self.parts.pool.set_paused(draining);
        tracing::info!(draining, "draining was set");
        Ok(())
    }

    /// The sandbox's turn, unless something is happening to it.
    pub fn free_turn(&self, key: &Key) -> Option<Turn> {
        self.turns.if_free(key)
    }

    /// Waits for the changes that are under way.
    pub async fn settle(&self) {
        self.changes.close();
        self.changes.wait().await;
    }

    async fn in_turn<T, F>(
        self: &Arc<Self>,
        key: &Key,
        change: impl FnOnce(Arc<Self>, Turn) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let turn = self.turns.wait(key).await;
        self.changes.spawn(change(self.clone(), turn).in_current_span()).await?
    }
}
