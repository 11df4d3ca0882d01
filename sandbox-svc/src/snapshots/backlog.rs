//! The queue of work for the collector: data that may now be unused, and snapshots to delete. It is
//! only in memory. After a crash, a full collection finds the data again.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::extents::Extents;

/// The wait before retrying work that failed, or data that another service's copy was still using.
const RETRY_DELAY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Backlog {
    tenants: Mutex<HashMap<String, Work>>,
    added: Notify,
}

#[derive(Default)]
pub struct Work {
    /// Data that a snapshot or copy has stopped using. Another may still use it.
    pub released: Extents,
    pub to_delete: Vec<Selector>,
}

/// Selects snapshots by the prefix of their id and by when they were begun.
pub struct Selector {
    pub prefix: String,
    /// Longer prefixes to exclude.
    pub except: Vec<String>,
    pub begun_before: SystemTime,
}

impl Selector {
    pub fn starting_with(prefix: String) -> Self {
        Self { prefix, except: Vec::new(), begun_before: SystemTime::now() }
    }

    pub(super) fn matches(&self, id: &str, begun: SystemTime) -> bool {
        id.starts_with(&self.prefix)
            && begun <= self.begun_before
            && !self.except.iter().any(|prefix| id.starts_with(prefix))
    }
}

impl Backlog {
    pub fn add(&self, tenant: &str, work: Work) {
        self.put_back(tenant, work);
        self.added.notify_one();
    }

    /// Adds work without waking the collector, so it is retried after a delay.
    pub fn put_back(&self, tenant: &str, work: Work) {
        let mut tenants = self.tenants.lock();
        let waiting = tenants.entry(tenant.into()).or_default();
        waiting.released.add(&work.released);
        waiting.to_delete.extend(work.to_delete);
    }

    /// Wakes the collector if the tenant has work waiting.
    pub fn retry(&self, tenant: &str) {
        if self.tenants.lock().contains_key(tenant) {
            self.added.notify_one();
        }
    }

    pub fn take(&self, tenant: &str) -> Work {
        self.tenants.lock().remove(tenant).unwrap_or_default()
    }

    /// Waits until work may be due, and returns the tenants that have some.
    pub async fn tenants(&self) -> Vec<String> {
        let _ = tokio::time::timeout(RETRY_DELAY, self.added.notified()).await;
        self.tenants.lock().keys().cloned().collect()
    }
}
