//! Makes a sandbox's files equal to a snapshot's, writing only those that differ.

use std::path::Path;
use std::pin::pin;

use berth_tree::{Entry, Kind, MAX_DATA_BYTES, Request};
use futures::{TryStreamExt, future};
use prost::Message;

use super::baseline::Baseline;
use super::format::{Chunk, Item, Page};
use super::{Result, Room, Root, SnapshotError, Store, packs};
use crate::ids::Key;
use crate::link::Link;
use crate::tree::Tree;

/// A snapshot whose listing was found intact before anything was touched, so a bad id does no harm.
/// The listing itself is not kept, since any number of these may wait for a container.
pub struct Contents {
    tenant: String,
    root: Root,
}

impl Contents {
    pub fn size(&self) -> u64 {
        self.root.snapshot.size_bytes.unsigned_abs()
    }

    pub fn id(&self) -> &str {
        &self.root.snapshot.snapshot_id
    }
}

impl Store {
    pub async fn contents(&self, key: &Key) -> Result<Contents> {
        let root = self.get(key).await?;
        let pages = packs::read(self, &key.tenant, root.pages.clone());
        let _room = self.rooms.enter().await;
        self.copying(pages.try_for_each(|_| future::ok(()))).await?;
        Ok(Contents { tenant: key.tenant.clone(), root })
    }

    pub(super) async fn listing(
        &self,
        tenant: &str,
        root: Root,
        room: &mut Room<'_>,
    ) -> Result<Baseline> {
        room.fit(0, root.pages.iter().map(|page| page.length as usize).sum()).await;
        let mut items = Vec::new();
        let mut pages = pin!(packs::read(self, tenant, root.pages.clone()));
        while let Some(page) = pages.try_next().await? {
            let page =
                Page::decode(page).map_err(|error| SnapshotError::Damaged(error.to_string()))?;
            items.extend(page.items);
        }
        Ok(Baseline { root, items })
    }

    /// Nothing else may be writing in the sandbox. If this is cut short, running it again is safe.
    #[tracing::instrument(name = "restore snapshot", skip_all)]
    pub async fn restore(&self, link: &Link, contents: Contents, baseline: &Path) -> Result<()> {
        let Contents { tenant, root } = contents;
        self.copying(async {
            let mut room = self.rooms.enter().await;
            let mut snapshot = self.listing(&tenant, root, &mut room).await?;
            let mut tree = Tree::open(link).await?;
            let present = tree.scan(&mut room).await?;
            let last = Baseline::load(baseline, &mut room).await;
            let changes = changes(&present, &last, &snapshot.items);

            let chunks = changes.write.iter().flat_map(|item| &item.chunks).cloned().collect();
            let mut content = pin!(packs::read(self, &tenant, chunks));
            for entry in changes.remove {
                tree.requests.queue(Request::Remove(entry.path.clone())).await?;
            }
            for item in changes.write {
                tree.requests.queue(Request::Put(item.entry.clone())).await?;
                for _ in &item.chunks {
                    let chunk = content.try_next().await?.unwrap_or_default();
                    for piece in chunk.chunks(MAX_DATA_BYTES) {
                        tree.requests.queue(Request::Data(chunk.slice_ref(piece))).await?;
                    }
                }
            }
            // Last, since writing in a directory changes its time.
            for item in snapshot.items.iter().filter(|item| item.entry.kind() == Kind::Directory) {
                tree.requests.queue(Request::Put(item.entry.clone())).await?;
            }

            // The scan also waits for the writes, and fails if any of them did.
            let restored = tree.scan(&mut room).await?;
            for Item { entry, .. } in &mut snapshot.items {
                entry.version = find(&restored, &entry.path).map_or(0, |now| now.version);
            }
            snapshot.save(baseline).await;
            Ok(())
        })
        .await
    }
}

struct Changes<'a> {
    /// Children before their parents.
    remove: Vec<&'a Entry>,
    /// Parents before their children.
    write: Vec<&'a Item>,
}

fn changes<'a>(present: &'a [Entry], baseline: &Baseline, wanted: &'a [Item]) -> Changes<'a> {
    let is_wanted = |entry: &Entry| {
        let found = wanted.binary_search_by(|item| item.entry.path.cmp(&entry.path));
        found.is_ok_and(|found| wanted[found].entry.kind == entry.kind)
    };
    let is_present = |item: &Item| {
        let Some(now) = find(present, &item.entry.path) else { return false };
        match now.kind() {
            Kind::Directory => item.entry.kind == now.kind,
            Kind::Link => item.entry == *now,
            Kind::File => {
                item.entry == Entry { version: 0, ..now.clone() }
                    && baseline
                        .content_of(now)
                        .is_some_and(|chunks| same_content(chunks, &item.chunks))
            }
        }
    };
    Changes {
        remove: present.iter().rev().filter(|entry| !is_wanted(entry)).collect(),
        write: wanted.iter().filter(|item| !is_present(item)).collect(),
    }
}

fn find<'a>(sorted: &'a [Entry], path: &[u8]) -> Option<&'a Entry> {
    sorted.binary_search_by(|entry| entry.path[..].cmp(path)).ok().map(|found| &sorted[found])
}

fn same_content(a: &[Chunk], b: &[Chunk]) -> bool {
    a.iter().map(|chunk| &chunk.hash).eq(b.iter().map(|chunk| &chunk.hash))
}
