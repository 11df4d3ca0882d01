//! This node's sandboxes and their lifecycle.
//!
//! A call to a running sandbox costs one table look-up. Anything that changes a sandbox first takes
//! its lock, and then runs in a task of its own, so a caller that disconnects cannot leave the
//! change half done. A crash can, and the sweep in [`reconcile`] then finishes or undoes it.

mod capacity;
mod create;
mod disk;
mod error;
mod fork;
mod holds;
mod image_snapshots;
mod images;
mod launcher;
mod layers;
mod leases;
mod locks;
pub mod maintenance;
mod origins;
mod pools;
mod reconcile;
mod registry;
mod restore;
mod sandbox;
mod snapshots;
mod teardown;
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

pub use self::capacity::{Capacity, Load};
pub use self::create::NewSandbox;
pub use self::disk::FreeSpace;
pub use self::error::Error;
use self::error::Result;
pub use self::holds::Holds;
pub use self::images::{BuildSettings, Images};
pub use self::launcher::Launcher;
use self::locks::{Locks, SandboxGuard};
pub use self::pools::{PoolSettings, WarmPools};
pub use self::reconcile::GracePeriods;
pub use self::registry::{Registry, Spec};
use self::sandbox::Sandbox;
pub use self::variables::{Changes, Variables};
use crate::backend::Backend;
use crate::ids::Key;
use crate::snapshots::Store;

/// The components that the lifecycle uses.
pub struct Parts {
    pub backend: Arc<Backend>,
    pub registry: Arc<Registry>,
    pub launcher: Arc<Launcher>,
    pub images: Arc<Images>,
    pub pools: WarmPools,
    pub store: Store,
    pub capacity: Capacity,
    pub free_space: FreeSpace,
    pub quarantine: Duration,
    pub default_image: String,
}

pub struct Sandboxes {
    pub parts: Parts,
    table: RwLock<BTreeMap<Key, Arc<Sandbox>>>,
    locks: Locks,
    changes: TaskTracker,
    draining: AtomicBool,
    started: SystemTime,
}

impl Sandboxes {
    /// Loads the records. Each sandbox is reconnected later, by the first sweep or the first call.
    pub fn load(parts: Parts) -> anyhow::Result<Arc<Self>> {
        let registry = &parts.registry;
        let mut table = BTreeMap::new();
        for (files, record) in registry.records()? {
            let reservation =
                (!record.is_parked()).then(|| parts.capacity.adopt(record.spec.memory()));
            let sandbox = Sandbox::new(registry.clone(), files, record, reservation);
            table.insert(sandbox.key.clone(), sandbox);
        }
        let draining = registry.is_draining();
        parts.pools.set_paused(draining);
        Ok(Arc::new(Self {
            parts,
            table: RwLock::new(table),
            locks: Locks::default(),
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

    /// The node's status, as far as it is known without asking the backend or the snapshot store.
    pub fn node(&self) -> pb::Node {
        let Parts { backend, pools, store, capacity, free_space, .. } = &self.parts;
        let used = capacity.used();
        let table = self.table.read();
        let parked =
            table.values().filter(|sandbox| sandbox.record().state() == SandboxState::Parked);
        let tenants: BTreeSet<_> = table.keys().map(|key| &key.tenant).collect();
        pb::Node {
            instance: backend.instance().into(),
            draining: self.draining.load(Ordering::Relaxed),
            running_sandboxes: used.sandboxes as i32,
            max_sandboxes: capacity.limit.sandboxes as i32,
            reserved_memory_bytes: used.memory_bytes as i64,
            max_memory_bytes: capacity.limit.memory_bytes.try_into().unwrap_or(i64::MAX),
            snapshot_store_id: store.known_id().unwrap_or_default().into(),
            tenants: tenants.into_iter().cloned().collect(),
            engine_error: String::new(),
            parked_sandboxes: parked.count() as i32,
            warm_containers: pools.links().len() as i32,
            disk_low: free_space.check().is_err(),
        }
    }

    pub async fn set_draining(&self, draining: bool) -> Result<()> {
        self.parts.registry.with(move |registry| registry.set_draining(draining)).await?;
        self.draining.store(draining, Ordering::Relaxed);
        self.parts.pools.set_paused(draining);
        tracing::info!(draining, "draining was set");
        Ok(())
    }

    /// Waits for the changes that are in progress.
    pub async fn wait_for_changes(&self) {
        self.changes.close();
        self.changes.wait().await;
    }

    /// Runs `change` under the sandbox's lock, in a task that finishes even if the caller is
    /// dropped.
    async fn with_lock<T, F>(
        self: &Arc<Self>,
        key: &Key,
        change: impl FnOnce(Arc<Self>, SandboxGuard) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let guard = self.locks.lock(key).await;
        self.changes.spawn(change(self.clone(), guard).in_current_span()).await?
    }
}
