//! Copies a sandbox through a snapshot.
//!
//! The caller does not know of that snapshot, so it must not outlive the copy. Its id includes
//! hashes of the instance's name and the copy's id, so that it can be found and deleted after a
//! crash.

use std::sync::Arc;
use std::time::Duration;

use berth_shared::id::ClientId;

use super::error::{Error, Result};
use super::registry::Record;
use super::{NewSandbox, Sandbox, Sandboxes, Spec};
use crate::ids::Key;
use crate::snapshots::{SaveOptions, Selector, Store};

/// The snapshot is kept at most this long, as the baseline of both sandboxes.
const SNAPSHOT_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// Deletes the snapshot if the fork fails or the caller disconnects.
struct DeleteOnDrop<'a> {
    store: &'a Store,
    snapshot: Option<Key>,
}

impl Drop for DeleteOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(snapshot) = &self.snapshot {
            self.store.abandon(snapshot);
        }
    }
}

impl Sandboxes {
    pub async fn fork(self: &Arc<Self>, source: &Key, copy: &Key) -> Result<Arc<Record>> {
        let record = self.get(source)?.record();
        let mut cleanup = DeleteOnDrop { store: &self.parts.store, snapshot: None };
        if self.get(copy).is_err() {
            self.check_accepting()?;
            let id = format!("{}{}", self.prefix_for(copy), ClientId::generate());
            cleanup.snapshot = Some(copy.sibling(&id));
            let options = SaveOptions { lifetime: Some(SNAPSHOT_LIFETIME), ..Default::default() };
            self.snapshot(source, id.clone(), options).await?;
            let new = NewSandbox {
                spec: Spec { broker: None, ..record.spec.clone() },
                names_image: true,
                names_workdir: true,
                labels: record.labels.clone(),
                lifetime_end: record.lifetime_end.and_then(|end| end.try_into().ok()),
                snapshot_id: Some(id),
                forked_from: Some(source.id.clone()),
            };
            self.create(copy, new).await?;
        }
        if self.get(copy)?.record().forked_from.as_ref() != Some(&source.id) {
            return Err(Error::Taken { kind: "sandbox", id: copy.id.clone() });
        }
        cleanup.snapshot = None;
        self.wake(copy).await
    }

    pub(super) fn delete_fork_snapshot(&self, copy: &Sandbox) {
        if copy.record().forked_from.is_some() {
            let selector = Selector::starting_with(self.prefix_for(&copy.key));
            self.parts.store.delete_later(&copy.key.tenant, selector);
        }
    }

    /// Deletes the fork snapshots that earlier runs of this service took, if their copy is gone.
    pub fn delete_leftover_fork_snapshots(&self, tenant: &str) {
        let is_copy = |sandbox: &Arc<Sandbox>| {
            sandbox.key.tenant == tenant && sandbox.record().forked_from.is_some()
        };
        let copies = self.all().into_iter().filter(is_copy);
        let except = copies.map(|copy| self.prefix_for(&copy.key)).collect();
        let selector =
            Selector { prefix: self.service_prefix(), except, begun_before: self.started };
        self.parts.store.delete_later(tenant, selector);
    }

    fn service_prefix(&self) -> String {
        format!("fork-{}", self.instance_hash())
    }

    pub(super) fn instance_hash(&self) -> String {
        short_hash(self.parts.backend.instance())
    }

    fn prefix_for(&self, copy: &Key) -> String {
        format!("{}{}-", self.service_prefix(), short_hash(&copy.id))
    }
}

fn short_hash(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..10].into()
}
