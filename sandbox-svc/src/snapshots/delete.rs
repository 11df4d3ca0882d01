//! Deletes snapshots by removing their roots. [`super::collect`] is then woken to free their data.

use std::time::SystemTime;

use object_store::ObjectStoreExt;

use super::backlog::{Selector, Work};
use super::store::{PINS, SNAPSHOTS, TRASH, numbered, path};
use super::{Result, Root, SnapshotError, Store};
use crate::ids::Key;

impl Store {
    /// Deletes a snapshot, or cancels it if it is still being taken, here or by another service.
    pub async fn delete(&self, key: &Key) -> Result<()> {
        let cancelled = self.in_flight.cancel_snapshot(key);
        if self.delete_stored(key).await? {
            return Ok(());
        }
        // A save checks its pin after writing its root, so either it or this call removes that
        // root.
        let mut pins = self.find_notes(&key.tenant, PINS, SystemTime::now()).await?.live;
        pins.retain(|pin| pin.snapshot_id == key.id);
        for pin in &pins {
            self.remove(&numbered(&key.tenant, PINS, pin.id)).await?;
        }
        if self.delete_stored(key).await? || cancelled || !pins.is_empty() {
            return Ok(());
        }
        Err(SnapshotError::NotFound(key.id.clone()))
    }

    /// Queues snapshots for deletion, without waiting for the store.
    pub fn delete_later(&self, tenant: &str, selector: Selector) {
        self.notes.backlog.add(tenant, Work { to_delete: vec![selector], ..Default::default() });
    }

    /// Cancels a snapshot that this service may still be taking, and queues it for deletion.
    pub fn abandon(&self, key: &Key) {
        self.in_flight.cancel_snapshot(key);
        self.delete_later(&key.tenant, Selector::starting_with(key.id.clone()));
    }

    /// Returns whether the snapshot existed.
    pub(super) async fn delete_stored(&self, key: &Key) -> Result<bool> {
        match self.find(key).await {
            Ok(None) => return Ok(false),
            Ok(Some(root)) => self.delete_root(key, &root).await?,
            // Its packs are unknown, so they are freed later, as abandoned.
            Err(SnapshotError::Damaged(_)) => {
                self.remove(&path(&key.tenant, SNAPSHOTS, &key.id)).await?;
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    pub(super) async fn delete_root(&self, key: &Key, root: &Root) -> Result<()> {
        // The trash entry only helps after a crash, so on a full disk the delete goes ahead without
        // it.
        let Root { nonce, packs, extents, .. } = root.clone();
        let remains = Root { nonce, packs, extents, ..Default::default() }.to_bytes();
        let trashed =
            self.objects.put(&path(&key.tenant, TRASH, &root.nonce), remains.into()).await;
        if let Err(error) = trashed.map_err(SnapshotError::from)
            && !matches!(error, SnapshotError::Full(_))
        {
            return Err(error);
        }
        let removed = self.remove(&path(&key.tenant, SNAPSHOTS, &key.id)).await;
        self.notes.backlog.add(&key.tenant, Work { released: root.needs(), ..Default::default() });
        removed
    }
}
