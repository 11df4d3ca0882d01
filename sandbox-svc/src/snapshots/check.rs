//! Reads snapshots back, and remembers which packs were found damaged.

use std::collections::BTreeSet;

use futures::{TryStreamExt, future};
use object_store::ObjectStoreExt;

use super::baseline::Baseline;
use super::store::{DAMAGED, path};
use super::{Result, Root, Store, packs};
use crate::ids::Key;

impl Store {
    pub async fn check(&self, key: &Key) -> Result<Root> {
        self.copying(async {
            let mut room = self.rooms.enter().await;
            let snapshot = self.listing(&key.tenant, self.get(key).await?, &mut room).await?;
            self.read_back(&key.tenant, &snapshot).await?;
            Ok(snapshot.root)
        })
        .await
    }

    pub(super) async fn read_back(&self, tenant: &str, snapshot: &Baseline) -> Result<()> {
        let mut chunks: Vec<_> = snapshot.chunks().cloned().collect();
        chunks.sort_unstable_by_key(|chunk| (chunk.pack, chunk.offset));
        chunks.dedup();
        packs::read(self, tenant, chunks).try_for_each(|_| future::ok(())).await
    }

    pub(super) async fn note_damage(&self, tenant: &str, pack: u64) {
        let note = path(tenant, DAMAGED, &format!("{pack:016x}"));
        if let Err(error) = self.objects.put(&note, "".into()).await {
            tracing::warn!(%error, "cannot record that a pack is damaged");
        }
    }

    pub(super) async fn damaged_packs(&self, tenant: &str) -> Result<BTreeSet<u64>> {
        let notes = self.list_objects(tenant, DAMAGED).await?;
        let names = notes.iter().filter_map(|note| note.location.filename());
        Ok(names.filter_map(|name| u64::from_str_radix(name, 16).ok()).collect())
    }
}
