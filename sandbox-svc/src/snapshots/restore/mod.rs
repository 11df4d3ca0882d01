//! Makes a sandbox's files equal to a snapshot's, writing only those that differ.

mod plan;

use std::path::Path;
use std::pin::pin;

use berth_tree::{Entry, MAX_DATA_BYTES, Prune, Request, is_in_volumes, is_within};
use bytes::Bytes;
use futures::{Stream, TryStreamExt};

use self::plan::Plan;
use super::baseline::Baseline;
use super::error::FilesProblem;
use super::format::Item;
use super::scan::scan;
use super::{Contents, Origin, Result, SnapshotError, Store, packs};
use crate::link::Link;
use crate::link::tree::{Requests, Tree};

pub struct RestoreOptions<'a> {
    /// The sandbox that is restored into.
    pub sandbox: &'a Origin,
    pub baseline: &'a Path,
    /// The sandbox is being created, so its volumes are as the image has them.
    pub is_new_sandbox: bool,
    /// Nothing of the user's has run in the container, so its layer is as the image has it.
    pub is_new_container: bool,
    /// Leave the volumes as they are.
    pub only_layer: bool,
}

#[derive(PartialEq)]
#[must_use]
pub enum Restored {
    Done,
    /// Nothing was changed. Files of the image must be put back, and only a new container has them.
    NeedsNewContainer,
}

impl Store {
    /// Restores a snapshot. Nothing else may be writing in the sandbox. If this is interrupted, it
    /// is safe to run again.
    #[tracing::instrument(name = "restore snapshot", skip_all)]
    pub async fn restore(
        &self,
        link: &Link,
        contents: &Contents,
        options: &RestoreOptions<'_>,
    ) -> Result<Restored> {
        self.with_copy_timeout(async {
            let root = &contents.root;
            let stored = root.listing_bytes().max(Baseline::stored_bytes(options.baseline).await);
            let mut memory = self.memory.acquire(stored).await;
            let mut tree = Tree::open(link).await?;
            tree.scope.skip_volumes = options.only_layer;
            let present = scan(&mut tree, &mut memory).await?.entries;
            let mut items = self.wanted(link, contents, options).await?;
            if !link.has_layer() && items.iter().any(|it| it.needs_layer() || !it.is_plain()) {
                return Ok(Restored::NeedsNewContainer);
            }
            let mut baseline = Baseline::load(options.baseline).await;
            let plan = Plan::new(&present, &baseline.items, &items);
            if !options.is_new_sandbox && plan.needs_image.iter().any(|path| is_kept(link, path)) {
                return Err(SnapshotError::Files(FilesProblem::NeedsNewVolumes));
            }
            // In a new container, such changes are the work of its start-up files.
            if !options.is_new_container && !plan.needs_image.is_empty() {
                return Ok(Restored::NeedsNewContainer);
            }
            let is_rebuilt =
                contents.origin().is_some_and(|it| it.image_id != options.sandbox.image_id);
            self.apply(&mut tree.requests, &contents.tenant, plan, is_rebuilt).await?;

            // The scan also waits for the writes, and fails if any of them did.
            let record_version = |now: Entry| {
                if let Ok(found) = items.binary_search_by(|item| item.entry.path.cmp(&now.path)) {
                    items[found].entry.version = now.version;
                }
            };
            tree.for_each(record_version).await?;
            if options.only_layer {
                if baseline.update_versions(&items) {
                    baseline.save(options.baseline).await;
                }
            } else {
                Baseline { root: root.clone(), items }.save(options.baseline).await;
            }
            Ok(Restored::Done)
        })
        .await
    }

    /// The part of the snapshot's listing that is to be restored, with this sandbox's paths.
    async fn wanted(
        &self,
        link: &Link,
        contents: &Contents,
        options: &RestoreOptions<'_>,
    ) -> Result<Vec<Item>> {
        // An exact copy into the volumes would miss a work folder that is elsewhere.
        let has_moved = !options.sandbox.has_defaults();
        let sandbox = (options.is_new_sandbox || has_moved).then_some(options.sandbox);
        let mut items = self.listing_for(contents, sandbox).await?;
        if options.only_layer {
            items.retain(|item| !is_kept(link, &item.entry.path));
        }
        Ok(items)
    }

    async fn apply(
        &self,
        requests: &mut Requests,
        tenant: &str,
        plan: Plan<'_>,
        is_rebuilt: bool,
    ) -> Result<()> {
        let chunks = plan.write.iter().flat_map(|item| &item.chunks).cloned().collect();
        let mut content = pin!(packs::read(self, tenant, chunks));
        for path in plan.remove {
            requests.queue(Request::Remove(path.into())).await?;
        }
        let mut prune = plan.prune;
        for item in plan.write {
            put(requests, item, &mut content).await?;
            if let Some(names) = prune.remove(&item.entry.path[..]) {
                for name in names {
                    requests.queue(Request::Keep(name)).await?;
                }
                requests
                    .queue(Request::Prune(Prune { path: item.entry.path.clone(), is_rebuilt }))
                    .await?;
            }
        }
        // Directories come last, since writing in one changes its modification time.
        for entry in plan.directories {
            requests.queue(Request::Put(entry)).await?;
        }
        Ok(())
    }
}

/// Whether a path outlives the container.
fn is_kept(link: &Link, path: &[u8]) -> bool {
    let mut image_volumes = link.layout().image_volumes.split(|&byte| byte == 0);
    is_in_volumes(path)
        && !image_volumes.any(|it| !it.is_empty() && is_within(path, it) && is_in_volumes(it))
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
