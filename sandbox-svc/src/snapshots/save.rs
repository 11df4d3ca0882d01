//! Takes a snapshot, storing only what its baseline lacks.
//!
//! The data is written first, under a pin, and the root last. So a save that fails, is cancelled or
//! crashes leaves no snapshot, and its data is collected.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use berth_api::sandbox::v1::Snapshot;
use berth_tree::Entry;

use super::baseline::{Baseline, unchanged};
use super::capture::{Captured, capture, capture_again, capture_paused};
use super::commit::finish;
use super::error::FilesProblem;
use super::extents::Extents;
use super::format::{Chunk, looks_same};
use super::in_flight::CopyHandle;
use super::memory::MemoryPermit;
use super::notes::NoteGuard;
use super::packs::PackWriter;
use super::scan::{Scan, scan};
use super::store::{CONDEMNED, PINS};
use super::{Origin, Result, Root, SnapshotError, Store};
use crate::ids::Key;
use crate::link::Link;
use crate::link::tree::{Tree, UNEXPECTED_REPLY};

#[derive(Default)]
pub struct SaveOptions {
    pub lifetime: Option<Duration>,
    /// If the files equal this snapshot's, return it instead of taking a new one.
    pub unless_same_as: Option<String>,
    /// Whether to pause the sandbox so that no file is missed, and to read everything back before
    /// returning.
    pub verify: bool,
}

/// What to take a snapshot of, and what to call it.
pub struct SaveRequest<'a> {
    pub snapshot: &'a Key,
    pub sandbox_id: &'a str,
    pub labels: &'a BTreeMap<String, String>,
    pub options: &'a SaveOptions,
    /// Whether to replace a damaged or incomplete snapshot that has the same id.
    pub replaces: bool,
    pub copy: &'a CopyHandle,
    pub baseline: &'a Path,
    /// The most data that the files may hold, not counting holes.
    pub max_bytes: u64,
    pub origin: Origin,
    pub extent: Extent,
}

/// Which of a sandbox's files are saved.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// The volumes and the layer.
    All,
    /// Only what goes with the container. The baseline is read but not replaced.
    Layer,
    /// Also the image's own files in the work folder, for comparisons.
    WorkFolder,
}

enum Draft {
    /// The files equal the baseline's.
    Same { baseline: Baseline, has_new_versions: bool },
    /// All but the root is in the store.
    New { next: Baseline, pin: Arc<NoteGuard>, written: BTreeMap<u64, u64> },
}

impl Store {
    #[tracing::instrument(name = "save snapshot", skip_all)]
    pub async fn save(&self, link: &Link, request: &SaveRequest<'_>) -> Result<Root> {
        let (draft, _memory) = request
            .copy
            .unless_cancelled(self.with_copy_timeout(self.draft(link, request)))
            .await??;
        // The rest is never cancelled halfway, so that it can always undo what it did.
        let (saved, is_new) = match draft {
            Draft::Same { baseline, .. } if request.extent != Extent::All => {
                return Ok(baseline.root);
            }
            Draft::Same { baseline, has_new_versions: false } => return Ok(baseline.root),
            Draft::Same { baseline, .. } => (baseline, false),
            Draft::New { next, pin, written } => {
                if let Some(earlier) = self
                    .commit(request.snapshot, request.replaces, &next.root, pin, &written)
                    .await?
                {
                    return Ok(earlier);
                }
                (next, true)
            }
        };
        if request.extent == Extent::All {
            saved.save(request.baseline).await;
        }
        if request.copy.is_cancelled() {
            let _ = tokio::fs::remove_file(request.baseline).await;
            if is_new {
                self.delete_root(request.snapshot, &saved.root).await?;
            }
            return Err(SnapshotError::Cancelled);
        }
        Ok(saved.root)
    }

    async fn draft(
        &self,
        link: &Link,
        request: &SaveRequest<'_>,
    ) -> Result<(Draft, MemoryPermit<'_>)> {
        let same_as = match &request.options.unless_same_as {
            Some(id) => self.find_intact(&request.snapshot.sibling(id)).await?,
            None => None,
        };
        let stored = Baseline::stored_bytes(request.baseline).await;
        let mut memory =
            self.memory.acquire(stored.max(same_as.as_ref().map_or(0, Root::listing_bytes))).await;
        let mut tree = Tree::open(link).await?;
        tree.scope.skip_volumes = request.extent == Extent::Layer;
        if request.extent == Extent::WorkFolder {
            tree.scope.whole = Some(link.layout().workdir.clone().into());
        }

        let started = SystemTime::now();
        let scanned = scan(&mut tree, &mut memory).await?;
        let (baseline, pin) = self.choose_baseline(request, same_as).await?;
        let builds_on_another = !baseline.is_empty();
        let draft = match self
            .write(&mut tree, &mut memory, scanned, (baseline, pin), request, started)
            .await
        {
            Err(SnapshotError::Damaged(cause)) if builds_on_another => {
                tracing::warn!(%cause, "storing a whole snapshot, since its baseline is damaged");
                let scanned = scan(&mut tree, &mut memory).await?;
                self.write(
                    &mut tree,
                    &mut memory,
                    scanned,
                    self.no_baseline(request).await?,
                    request,
                    started,
                )
                .await
            }
            draft => draft,
        };
        Ok((draft?, memory))
    }

    /// The snapshot to build on, and the pin that keeps its data and the new packs.
    async fn choose_baseline(
        &self,
        request: &SaveRequest<'_>,
        same_as: Option<Root>,
    ) -> Result<(Baseline, Arc<NoteGuard>)> {
        let Key { tenant, id } = request.snapshot;
        let cached = Baseline::load(request.baseline).await;
        let root = same_as.unwrap_or_else(|| cached.root.clone());
        let pin = self.notes.write(tenant, PINS, id, root.needs()).await?;
        if root.nonce.is_empty() {
            return Ok((Baseline::default(), pin));
        }
        if !self.may_reuse(tenant, &root).await? {
            return self.no_baseline(request).await;
        }
        if root.nonce == cached.root.nonce {
            return Ok((cached, pin));
        }
        let mut baseline = match self.listing(tenant, &root).await {
            Err(SnapshotError::Damaged(_)) => return self.no_baseline(request).await,
            items => Baseline { items: items?, root },
        };
        baseline.update_versions(&cached.items);
        Ok((baseline, pin))
    }

    async fn no_baseline(&self, request: &SaveRequest<'_>) -> Result<(Baseline, Arc<NoteGuard>)> {
        let Key { tenant, id } = request.snapshot;
        Ok((Baseline::default(), self.notes.write(tenant, PINS, id, Extents::default()).await?))
    }

    /// Whether a new snapshot may reuse the root's data. Call this only after pinning that data:
    /// [`super::collect`] explains why.
    pub(super) async fn may_reuse(&self, tenant: &str, root: &Root) -> Result<bool> {
        let (damaged, condemned) = tokio::try_join!(
            self.damaged_packs(tenant),
            self.find_notes(tenant, CONDEMNED, SystemTime::now())
        )?;
        let needs = root.needs();
        let is_safe = !damaged.iter().any(|pack| needs.touches(*pack))
            && condemned
                .live
                .iter()
                .chain(&condemned.dead)
                .all(|note| needs.within(&note.extents).is_empty());
        Ok(is_safe && self.still_has(tenant, root).await?)
    }

    async fn write(
        &self,
        tree: &mut Tree,
        memory: &mut MemoryPermit<'_>,
        mut scan: Scan,
        (mut baseline, pin): (Baseline, Arc<NoteGuard>),
        request: &SaveRequest<'_>,
        started: SystemTime,
    ) -> Result<Draft> {
        let tenant = &request.snapshot.tenant;
        let options = request.options;
        if request.extent == Extent::WorkFolder {
            // No comparison reads these, and they are most of a repository.
            scan.entries.retain(|entry| !is_git_object(&entry.path));
        }
        let may_be_same = !request.replaces
            && baseline
                .root
                .origin
                .as_ref()
                .is_none_or(|it| it.image_id == request.origin.image_id)
            && options.unless_same_as.as_ref() == Some(&baseline.root.snapshot.snapshot_id)
            && scan.entries.len() == baseline.items.len()
            && scan
                .entries
                .iter()
                .zip(&baseline.items)
                .all(|(now, item)| looks_same(now, &item.entry));

        // Rewriting the chunks of sparse packs would be wasted if no new snapshot results.
        let sparse = if may_be_same { BTreeSet::new() } else { baseline.sparse_packs() };
        let reusable = |chunk: &Chunk| !sparse.contains(&chunk.pack);
        let known = baseline.chunks().filter(|chunk| reusable(chunk)).cloned();
        let mut packs = PackWriter::new(self, &pin, known);
        let stored = |entry: &Entry| {
            unchanged(&baseline.items, entry).filter(|item| item.chunks.iter().all(reusable))
        };
        let mut captured = capture(tree, scan, stored, &mut packs, request.max_bytes).await?;
        // Another pass finds the files that were renamed during the first.
        if options.verify {
            captured =
                capture_paused(tree, memory, captured, &mut packs, request.max_bytes).await?;
        } else if captured.missed_some {
            captured =
                capture_again(tree, memory, &captured, &mut packs, request.max_bytes).await?;
        }
        let Captured { items, left_out, missed_some } = captured;
        if options.verify {
            fail_if_left_out(&left_out.0)?;
        }

        if may_be_same
            && baseline.has_same_files(&items)
            && left_out.0 == baseline.root.snapshot.left_out
        {
            if options.verify {
                self.read_back(tenant, baseline.chunks().cloned().collect()).await?;
            }
            // The baseline may have been deleted while the files were read. Then a new snapshot is
            // made from its data.
            if self.still_has(tenant, &baseline.root).await? {
                let has_new_versions = baseline.update_versions(&items);
                return Ok(Draft::Same { baseline, has_new_versions });
            }
        }

        if items.is_empty() && request.extent != Extent::Layer {
            return Err(UNEXPECTED_REPLY.into());
        }
        let snapshot = Snapshot {
            snapshot_id: request.snapshot.id.clone(),
            create_time: Some(started.into()),
            sandbox_id: request.sandbox_id.into(),
            left_out: left_out.0,
            expire_time: options.lifetime.map(|lifetime| (started + lifetime).into()),
            ..Default::default()
        };
        let origin = Some(request.origin.clone());
        let root = Root {
            snapshot,
            missed_some,
            labels: request.labels.clone(),
            origin,
            ..Default::default()
        };
        let (next, written) = finish(root, items, packs, &baseline.root.packs).await?;
        if options.verify {
            self.read_back(tenant, next.chunks().cloned().collect()).await?;
        }
        Ok(Draft::New { next, pin, written })
    }
}

/// Fails if any file was left out. A caller that asks for verification is about to discard the
/// originals.
pub fn fail_if_left_out(left_out: &[String]) -> Result<()> {
    match left_out.first() {
        Some(path) => {
            Err(SnapshotError::Files(FilesProblem::LeftOut { path_and_reason: path.clone() }))
        }
        None => Ok(()),
    }
}

fn is_git_object(path: &[u8]) -> bool {
    const FOLDER: &[u8] = b"/.git/objects/";
    path.windows(FOLDER.len()).any(|part| part == FOLDER)
}
