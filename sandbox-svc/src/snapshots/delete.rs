//! Deletes snapshots. Their data is left to [`super::collect`], which is woken for it.

use std::time::SystemTime;

use object_store::ObjectStoreExt;

use super::backlog::{Unwanted, Work};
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
        // A save looks for its pin after it has written its root, so one of us removes that root.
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

    /// Has snapshots deleted, without waiting for the store.
    pub fn delete_later(&self, tenant: &str, unwanted: Unwanted) {
        self.notes.backlog.add(tenant, Work { unwanted: vec![unwanted], ..Default::default() });
    }

    /// The same for one snapshot, which this service may still be taking.
    pub fn abandon(&self, key: &Key) {
        self.in_flight.cancel_snapshot(key);
        self.delete_later(&key.tenant, Unwanted::starting_with(key.id.clone()));
    }

    /// Says whether there was one.
    pub(super) async fn delete_stored(&self, key: &Key) -> Result<bool> {
        match self.find(key).await {
            Ok(None) => return Ok(false),
            Ok(Some(root)) => self.delete_root(key, &root).await?,
            // Nobody knows its packs, so they go when they count as abandoned.
            Err(SnapshotError::Damaged(_)) => {
                self.remove(&path(&key.tenant, SNAPSHOTS, &key.id)).await?;
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    pub(super) async fn delete_root(&self, key: &Key, root: &Root) -> Result<()> {
        // The trash only lets the work survive a crash, so a full disk does without it.
        let Root { nonce, packs, extents, .. } = root.clone();
        let remains = Root { nonce, packs, extents, ..Default::default() }.to_bytes();
        let noted = self.objects.put(&path(&key.tenant, TRASH, &root.nonce), remains.into()).await;
        if let Err(error) = noted.map_err(SnapshotError::from)
            && !matches!(error, SnapshotError::Full(_))
        {
            return Err(error);
        }
        let removed = self.remove(&path(&key.tenant, SNAPSHOTS, &key.id)).await;
        self.notes.backlog.add(&key.tenant, Work { released: root.needs(), ..Default::default() });
        removed
    }
}
