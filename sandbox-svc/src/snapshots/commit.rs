//! Completes a new snapshot: stores its listing, and then its root.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use prost::Message;

use super::baseline::Baseline;
use super::extents::Extents;
use super::format::{Chunk, Item, LAYER_MARKER_PAGE, MARKER_PAGE, Page};
use super::notes::NoteGuard;
use super::packs::PackWriter;
use super::store::{SNAPSHOTS, path};
use super::{Result, Root, SnapshotError, Store};
use crate::ids::Key;

/// The mean number of entries in a page.
const PAGE_ENTRIES: u64 = 256;

/// How long after a failure a bucket might still carry out the write.
const LATE_WRITE_WINDOW: Duration = Duration::from_secs(120);

/// Stores the listing, and fills in the parts of `root` that follow from it. `reused` has the length
/// of each earlier pack that the items may lie in. Also returns the packs that were written.
pub async fn finish(
    mut root: Root,
    items: Vec<Item>,
    mut packs: PackWriter<'_>,
    reused: &BTreeMap<u64, u64>,
) -> Result<(Baseline, BTreeMap<u64, u64>)> {
    root.pages = write_pages(&items, &mut packs).await?;
    let written = packs.finish().await?;
    let lengths = items.iter().fold(0, |sum: u64, item| sum.saturating_add(item.entry.size));
    root.snapshot.size_bytes = lengths.try_into().unwrap_or(i64::MAX);
    root.snapshot.added_bytes = written.values().sum::<u64>() as i64;
    root.origin = root.origin.map(|origin| origin.for_listing(&items));
    root.snapshot.image_digest = root.origin.iter().map(|it| it.digests.name()).collect();
    root.nonce = uuid::Uuid::new_v4().simple().to_string();
    root.data_bytes = Some(items.iter().map(Item::data_bytes).sum());

    let mut next = Baseline { root, items };
    let extents = Extents::of_chunks(next.chunks());
    let length = |pack| written.get(&pack).or(reused.get(&pack)).copied();
    next.root.packs = extents.packs().map(|pack| (pack, length(pack).unwrap_or(0))).collect();
    next.root.extents = Some(extents);
    Ok((next, written))
}

impl Store {
    /// Writes the root. Returns the snapshot that has the id instead, if another service was first.
    pub(super) async fn commit(
        &self,
        key: &Key,
        replaces: bool,
        root: &Root,
        pin: Arc<NoteGuard>,
        written: &BTreeMap<u64, u64>,
    ) -> Result<Option<Root>> {
        pin.check_stored()?;
        if !pin.exists().await? {
            return Err(SnapshotError::Cancelled);
        }
        if replaces {
            self.delete_stored(key).await?;
        }
        let created = self.create(&path(&key.tenant, SNAPSHOTS, &key.id), root.to_bytes()).await;
        if created.is_err() && self.directory.is_none() {
            // The bucket may still apply the write, and the root must not then find its packs
            // erased.
            let pin = pin.clone();
            tokio::spawn(async move {
                tokio::time::sleep(LATE_WRITE_WINDOW).await;
                drop(pin);
            });
        }
        if !created? {
            let earlier = self.get(key).await?;
            // The S3 client may have retried our own write, in which case this root is ours.
            if earlier.nonce != root.nonce {
                return Ok(Some(earlier));
            }
        }
        if !pin.exists().await? {
            self.delete_root(key, root).await?;
            return Err(SnapshotError::Cancelled);
        }
        // The packs also hold the content of files that were read twice or only in part. Release
        // that.
        let span = |(&pack, &length): (&u64, &u64)| Chunk {
            pack,
            length: length as u32,
            ..Default::default()
        };
        let spans: Vec<_> = written.iter().map(span).collect();
        pin.set_unclaimed(Extents::of_chunks(&spans).without(&root.needs()));
        let added = root.snapshot.added_bytes.unsigned_abs();
        metrics::counter!("berth_sandbox_snapshot_added_bytes_total").increment(added);
        Ok(None)
    }
}

/// Pages end at paths chosen by their hash, so adding or removing a file changes only its own.
async fn write_pages(items: &[Item], packs: &mut PackWriter<'_>) -> Result<Vec<Chunk>> {
    let mut pages = Vec::new();
    // A root needs at least one page, and a layer may be empty.
    if items.is_empty() || items.iter().any(Item::needs_layer) {
        pages.push(packs.add(LAYER_MARKER_PAGE).await?);
    } else if !items.iter().all(Item::is_plain) {
        pages.push(packs.add(MARKER_PAGE).await?);
    }
    for items in items.split_inclusive(ends_page) {
        let mut items = items.to_vec();
        // These fields are meaningful only inside one sandbox.
        for Item { entry, .. } in &mut items {
            entry.version = 0;
            entry.inode = 0;
            entry.allocated = None;
            entry.was_empty = false;
        }
        pages.push(packs.add(&Page { items }.encode_to_vec()).await?);
    }
    Ok(pages)
}

fn ends_page(item: &Item) -> bool {
    let mut hasher = DefaultHasher::new();
    item.entry.path.hash(&mut hasher);
    hasher.finish().is_multiple_of(PAGE_ENTRIES)
}
