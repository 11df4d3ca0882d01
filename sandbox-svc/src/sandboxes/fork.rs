//! Copies a sandbox by way of a snapshot. Nobody asked for that snapshot, so it must not outlive the
//! copy. Its id names the service and the copy, so that it can be found again after a crash.

use std::sync::Arc;
use std::time::Duration;

use berth_shared::id::ClientId;

use super::{NewSandbox, Sandbox, Sandboxes};
use crate::error::{Error, Result};
use crate::ids::Key;
use crate::registry::Record;
use crate::snapshots::{SaveOptions, Store, Unwanted};

/// The snapshot is kept at most this long, as the baseline of both sandboxes.
const SNAPSHOT_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// Deletes a snapshot when its fork fails or the caller hangs up.
struct Undo<'a> {
    store: &'a Store,
    snapshot: Option<Key>,
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if let Some(snapshot) = &self.snapshot {
            self.store.abandon(snapshot);
        }
    }
}

impl Sandboxes {
    pub async fn fork(self: &Arc<Self>, source: &Key, copy: &Key) -> Result<Arc<Record>> {
        let record = self.get(source)?.record();
        let mut undo = Undo { store: &self.parts.store, snapshot: None };
        if self.get(copy).is_err() {
            self.check_room()?;
            let id = format!("{}{}", self.prefix_for(copy), ClientId::mint());
            undo.snapshot = Some(copy.sibling(&id));
            let options = SaveOptions { lifetime: Some(SNAPSHOT_LIFETIME), ..Default::default() };
            self.snapshot(source, id.clone(), options).await?;
            let new = NewSandbox {
                spec: record.spec.clone(),
                image_id: Some(record.image_id.clone()),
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
        undo.snapshot = None;
        self.wake(copy).await
    }

    pub(super) fn delete_fork_snapshot(&self, copy: &Sandbox) {
        if copy.record().forked_from.is_some() {
            let unwanted = Unwanted::starting_with(self.prefix_for(&copy.key));
            self.parts.store.delete_later(&copy.key.tenant, unwanted);
        }
    }

    /// Deletes those that this service took before it last started, and whose copy is gone.
    pub fn delete_left_fork_snapshots(&self, tenant: &str) {
        let is_copy = |sandbox: &Arc<Sandbox>| {
            sandbox.key.tenant == tenant && sandbox.record().forked_from.is_some()
        };
        let copies = self.all().into_iter().filter(is_copy);
        let except = copies.map(|copy| self.prefix_for(&copy.key)).collect();
        let unwanted =
            Unwanted { prefix: self.service_prefix(), except, begun_before: self.started };
        self.parts.store.delete_later(tenant, unwanted);
    }

    fn service_prefix(&self) -> String {
        format!("fork-{}", short_hash(self.parts.launcher.engine.instance()))
    }

    fn prefix_for(&self, copy: &Key) -> String {
        format!("{}{}-", self.service_prefix(), short_hash(&copy.id))
    }
}

fn short_hash(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..10].into()
}
