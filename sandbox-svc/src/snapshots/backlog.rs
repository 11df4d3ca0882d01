//! What this service knows to be ready for collection.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::extents::Extents;

/// The wait before trying again what failed, or what another service's copy still used.
const RETRY_PAUSE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Backlog {
    tenants: Mutex<HashMap<String, Work>>,
    added: Notify,
}

#[derive(Default)]
pub struct Work {
    /// Data that has lost a user, and may have no other.
    pub released: Extents,
    pub unwanted: Vec<Unwanted>,
}

/// Snapshots to delete, by how their ids start.
pub struct Unwanted {
    pub prefix: String,
    /// Longer prefixes, of those that stay.
    pub except: Vec<String>,
    pub begun_before: SystemTime,
}

impl Unwanted {
    pub fn starting_with(prefix: String) -> Self {
        Self { prefix, except: Vec::new(), begun_before: SystemTime::now() }
    }

    pub(super) fn covers(&self, id: &str, begun: SystemTime) -> bool {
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

    /// Adds work that is not worth trying again at once.
    pub fn put_back(&self, tenant: &str, work: Work) {
        let mut tenants = self.tenants.lock();
        let waiting = tenants.entry(tenant.into()).or_default();
        waiting.released.add(&work.released);
        waiting.unwanted.extend(work.unwanted);
    }

    /// Has the tenant's work tried now, if there is any.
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
        let _ = tokio::time::timeout(RETRY_PAUSE, self.added.notified()).await;
        self.tenants.lock().keys().cloned().collect()
    }
}
