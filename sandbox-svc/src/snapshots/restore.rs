//! Makes a sandbox's files equal to a snapshot's, writing only those that differ.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::pin::pin;

use berth_tree::{Entry, Kind, MAX_DATA_BYTES, Request};
use bytes::Bytes;
use futures::{Stream, TryStreamExt};

use super::baseline::{Baseline, find, unchanged};
use super::error::FilesProblem;
use super::format::Item;
use super::scan::scan;
use super::{Contents, Result, SnapshotError, Store, packs};
use crate::link::Link;
use crate::link::tree::{Requests, Tree};

impl Store {
    /// Restores a snapshot. Nothing else may be writing in the sandbox. If this is interrupted, it
    /// is safe to run again.
    #[tracing::instrument(name = "restore snapshot", skip_all)]
    pub async fn restore(&self, link: &Link, contents: Contents, baseline: &Path) -> Result<()> {
        let Contents { tenant, root, .. } = &contents;
        self.with_copy_timeout(async {
            let stored = root.listing_bytes().max(Baseline::stored_bytes(baseline).await);
            let mut memory = self.memory.acquire(stored).await;
            let mut tree = Tree::open(link).await?;
            let present = scan(&mut tree, &mut memory).await?.entries;
            let mut items = self.listing(tenant, root).await?;
            let is_old_guest = present.iter().any(|entry| entry.allocated.is_none());
            if is_old_guest && !items.iter().all(Item::is_plain) {
                return Err(SnapshotError::Files(FilesProblem::GuestTooOld));
            }
            let changes = changes(&present, &Baseline::load(baseline).await.items, &items);

            let chunks = changes.write.iter().flat_map(|item| &item.chunks).cloned().collect();
            let mut content = pin!(packs::read(self, tenant, chunks));
            for entry in changes.remove {
                tree.requests.queue(Request::Remove(entry.path.clone())).await?;
            }
            for item in changes.write {
                put(&mut tree.requests, item, &mut content).await?;
            }
            // Directories come last, since writing in one changes its modification time.
            for item in items.iter().filter(|item| item.entry.kind() == Kind::Directory) {
                tree.requests.queue(Request::Put(item.entry.clone())).await?;
            }

            // The scan also waits for the writes, and fails if any of them did.
            let record_version = |now: Entry| {
                if let Ok(found) = items.binary_search_by(|item| item.entry.path.cmp(&now.path)) {
                    items[found].entry.version = now.version;
                }
            };
            tree.for_each(record_version).await?;
            Baseline { root: root.clone(), items }.save(baseline).await;
            Ok(())
        })
        .await
    }
}

/// Sends an entry, and takes its chunks from `content`.
async fn put(
    requests: &mut Requests,
    item: &Item,
    content: &mut (impl Stream<Item = Result<Bytes>> + Unpin),
) -> Result<()> {
    requests.queue(Request::Put(item.entry.clone())).await?;
    let mut holes = item.holes.iter().peekable();
    let mut chunks_left = item.chunks.len();
    let mut position = 0;
    let mut data = Bytes::new();
    loop {
        if let Some(hole) = holes.next_if(|hole| hole.offset <= position) {
            position += hole.length;
            requests.queue(Request::Hole(hole.length)).await?;
        } else if !data.is_empty() {
            let before_hole = holes.peek().map_or(u64::MAX, |hole| hole.offset - position);
            let length = before_hole.min(data.len().min(MAX_DATA_BYTES) as u64);
            position += length;
            requests.queue(Request::Data(data.split_to(length as usize))).await?;
        } else if chunks_left > 0 {
            chunks_left -= 1;
            data = content.try_next().await?.unwrap_or_default();
        } else {
            return Ok(());
        }
    }
}

struct Changes<'a> {
    /// Children before their parents.
    remove: Vec<&'a Entry>,
    /// Parents before their children, and a file's first name before its others.
    write: Vec<&'a Item>,
}

fn changes<'a>(present: &'a [Entry], baseline: &[Item], wanted: &'a [Item]) -> Changes<'a> {
    let mut first_names = HashMap::new();
    for entry in present.iter().filter(|entry| entry.inode != 0) {
        first_names.entry(entry.inode).or_insert(&entry.path);
    }
    let mut write = Vec::new();
    let mut written = HashSet::new();
    for item in wanted {
        let found = present.binary_search_by(|entry| entry.path.cmp(&item.entry.path));
        let is_present = found.map(|found| &present[found]).is_ok_and(|now| {
            let first_name = first_names.get(&now.inode).filter(|first| ***first != now.path);
            match (now.kind(), first_name) {
                _ if now.kind != item.entry.kind => false,
                (Kind::Directory, _) => true,
                (Kind::Link, _) => item.is_same_as(&Item::without_content(now.clone())),
                (Kind::File, Some(first)) => {
                    item.entry.target == **first && !written.contains(first)
                }
                (Kind::File, None) => {
                    unchanged(baseline, now).is_some_and(|last| last.is_same_as(item))
                }
            }
        });
        if !is_present {
            written.insert(&item.entry.path);
            write.push(item);
        }
    }
    let is_wanted =
        |now: &Entry| find(wanted, &now.path).is_some_and(|item| item.entry.kind == now.kind);
    Changes { remove: present.iter().rev().filter(|entry| !is_wanted(entry)).collect(), write }
}
