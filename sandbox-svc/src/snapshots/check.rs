//! Reads snapshots back to verify them, and records which packs were found damaged so that they are
//! not reused.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;

use berth_api::sandbox::v1::Snapshot;
use futures::{TryStreamExt, future};
use object_store::ObjectStoreExt;
use prost::Message;

use super::error::Damage;
use super::format::{Chunk, Item, LAYER_MARKER_PAGE, MARKER_PAGE, Page};
use super::listing::lay_over;
use super::notes::NoteGuard;
use super::origin::is_laid_over;
use super::store::{DAMAGED, PINS, number_of, numbered};
use super::{Origin, Result, Root, SnapshotError, Store, packs};
use crate::ids::Key;

/// A pinned snapshot: its data is kept while this value exists, even if the snapshot is deleted.
/// The listing is not held in memory, since any number of these may be waiting for a container.
pub struct Contents {
    pub(super) tenant: String,
    pub(super) root: Root,
    _pin: Arc<NoteGuard>,
}

impl Contents {
    /// The disk space that its files take.
    pub fn size(&self) -> u64 {
        self.root.data_bytes.unwrap_or(self.root.snapshot.size_bytes.unsigned_abs())
    }

    pub fn origin(&self) -> Option<&Origin> {
        self.root.origin.as_ref()
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.root.snapshot
    }

    pub fn id(&self) -> &str {
        &self.root.snapshot.snapshot_id
    }
}

impl Store {
    /// Pins a snapshot and verifies its listing, so that a wrong id or a damaged listing fails
    /// before anything is changed.
    pub async fn contents(&self, key: &Key) -> Result<Contents> {
        let contents = self.pin(key).await?;
        let pages = packs::read(self, &key.tenant, contents.root.pages.clone());
        self.with_copy_timeout(pages.try_for_each(|_| future::ok(()))).await?;
        Ok(contents)
    }

    pub async fn check(&self, key: &Key) -> Result<Root> {
        let contents = self.pin(key).await?;
        self.check_contents(&contents).await?;
        Ok(contents.root)
    }

    pub async fn check_contents(&self, Contents { tenant, root, .. }: &Contents) -> Result<()> {
        self.with_copy_timeout(async {
            let _memory = self.memory.acquire(root.listing_bytes()).await;
            let items = self.listing(tenant, root).await?;
            self.read_back(tenant, items.into_iter().flat_map(|item| item.chunks).collect()).await
        })
        .await
    }

    pub(super) async fn pin(&self, key: &Key) -> Result<Contents> {
        let root = self.get(key).await?;
        let _pin = self.notes.write(&key.tenant, PINS, "", root.needs()).await?;
        if !self.still_has(&key.tenant, &root).await? {
            return Err(SnapshotError::NotFound(key.id.clone()));
        }
        Ok(Contents { tenant: key.tenant.clone(), root, _pin })
    }

    pub(super) async fn listing(&self, tenant: &str, root: &Root) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        let mut pages = pin!(packs::read(self, tenant, root.pages.clone()));
        while let Some(page) = pages.try_next().await? {
            if page != MARKER_PAGE && page != LAYER_MARKER_PAGE {
                let page = Page::decode(page).map_err(Damage::PageUnreadable);
                items.extend(page.map_err(SnapshotError::Damaged)?.items);
            }
        }
        Ok(items)
    }

    /// The listing, as a new sandbox of this origin would get it.
    pub(super) async fn listing_for(
        &self,
        contents: &Contents,
        sandbox: Option<&Origin>,
    ) -> Result<Vec<Item>> {
        let items = self.listing(&contents.tenant, &contents.root).await?;
        Ok(match sandbox {
            Some(sandbox) if is_laid_over(contents.origin(), sandbox) => {
                lay_over(items, &sandbox.layout)
            }
            _ => items,
        })
    }

    pub(super) async fn read_back(&self, tenant: &str, mut chunks: Vec<Chunk>) -> Result<()> {
        chunks.sort_unstable_by_key(|chunk| (chunk.pack, chunk.offset));
        chunks.dedup();
        packs::read(self, tenant, chunks).try_for_each(|_| future::ok(())).await
    }

    pub(super) async fn mark_damaged(&self, tenant: &str, pack: u64) {
        if let Err(error) = self.objects.put(&numbered(tenant, DAMAGED, pack), "".into()).await {
            tracing::warn!(%error, "cannot record that a pack is damaged");
        }
    }

    pub(super) async fn damaged_packs(&self, tenant: &str) -> Result<BTreeSet<u64>> {
        Ok(self.list_objects(tenant, DAMAGED).await?.iter().filter_map(number_of).collect())
    }
}
