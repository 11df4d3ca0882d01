//! Takes a snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use berth_api::sandbox::v1::Snapshot;
use berth_tree::Entry;
use prost::Message;

use super::baseline::{Baseline, unchanged};
use super::capture::{Captured, capture, capture_again, capture_paused};
use super::extents::Extents;
use super::format::{Chunk, Item, MARKER_PAGE, Page, looks_same};
use super::in_flight::Ticket;
use super::notes::Hold;
use super::packs::PackWriter;
use super::store::{CONDEMNED, PINS, SNAPSHOTS, path};
use super::{Result, Room, Root, SnapshotError, Store};
use crate::ids::Key;
use crate::link::Link;
use crate::tree::{OUT_OF_TURN, Scan, Tree};

/// The mean number of entries in a page.
const PAGE_ENTRIES: u64 = 256;

/// How long after a failure a bucket might still carry out the write.
const LATE_WRITE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct SaveOptions {
    pub lifetime: Option<Duration>,
    /// The snapshot to return if the files equal its own.
    pub unless_same_as: Option<String>,
    /// Whether to miss no file, and to read everything back before answering.
    pub verify: bool,
}

/// What to take a snapshot of, and what to call it.
pub struct Order<'a> {
    pub snapshot: &'a Key,
    pub sandbox_id: &'a str,
    pub labels: &'a BTreeMap<String, String>,
    pub options: &'a SaveOptions,
    /// Whether a damaged or incomplete snapshot has the id now.
    pub replaces: bool,
    pub ticket: &'a Ticket,
    pub baseline: &'a Path,
    /// The most real data that the files may hold.
    pub max_bytes: u64,
}

enum Draft {
    /// The files equal the baseline's.
    Same { baseline: Baseline, has_new_versions: bool },
    /// All but the root is in the store.
    New { next: Baseline, pin: Arc<Hold>, written: BTreeMap<u64, u64> },
}

impl Store {
    #[tracing::instrument(name = "save snapshot", skip_all)]
    pub async fn save(&self, link: &Link, order: &Order<'_>) -> Result<Root> {
        let (draft, _room) =
            order.ticket.unless_cancelled(self.copying(self.draft(link, order))).await??;
        // What follows is never dropped half way, so that it can undo itself.
        let (saved, is_new) = match draft {
            Draft::Same { baseline, has_new_versions: false } => return Ok(baseline.root),
            Draft::Same { baseline, .. } => (baseline, false),
            Draft::New { next, pin, written } => {
                if let Some(earlier) = self.commit(&next.root, pin, &written, order).await? {
                    return Ok(earlier);
                }
                (next, true)
            }
        };
        saved.save(order.baseline).await;
        if order.ticket.is_cancelled() {
            let _ = tokio::fs::remove_file(order.baseline).await;
            if is_new {
                self.delete_root(order.snapshot, &saved.root).await?;
            }
            return Err(SnapshotError::Cancelled);
        }
        Ok(saved.root)
    }

    async fn draft(&self, link: &Link, order: &Order<'_>) -> Result<(Draft, Room<'_>)> {
        let same_as = match &order.options.unless_same_as {
            Some(id) => self.find_intact(&order.snapshot.sibling(id)).await?,
            None => None,
        };
        let stored = Baseline::stored_bytes(order.baseline).await;
        let mut room =
            self.rooms.enter(stored.max(same_as.as_ref().map_or(0, Root::listing_bytes))).await;
        let mut tree = Tree::open(link).await?;

        let started = SystemTime::now();
        let scan = tree.scan(&mut room).await?;
        let (baseline, pin) = self.choose_baseline(order, same_as).await?;
        let builds_on_another = !baseline.is_empty();
        let draft = match self
            .write(&mut tree, &mut room, scan, (baseline, pin), order, started)
            .await
        {
            Err(SnapshotError::Damaged(cause)) if builds_on_another => {
                tracing::warn!(cause, "storing a whole snapshot, since its baseline is damaged");
                let scan = tree.scan(&mut room).await?;
                self.write(
                    &mut tree,
                    &mut room,
                    scan,
                    self.no_baseline(order).await?,
                    order,
                    started,
                )
                .await
            }
            draft => draft,
        };
        Ok((draft?, room))
    }

    /// The snapshot to build on, and the pin that keeps its data and the new packs.
    async fn choose_baseline(
        &self,
        order: &Order<'_>,
        same_as: Option<Root>,
    ) -> Result<(Baseline, Arc<Hold>)> {
        let Key { tenant, id } = order.snapshot;
        let cached = Baseline::load(order.baseline).await;
        let root = same_as.unwrap_or_else(|| cached.root.clone());
        let pin = self.notes.hold(tenant, PINS, id, root.needs()).await?;
        if root.nonce.is_empty() {
            return Ok((Baseline::default(), pin));
        }
        if !self.may_reuse(tenant, &root).await? {
            return self.no_baseline(order).await;
        }
        if root.nonce == cached.root.nonce {
            return Ok((cached, pin));
        }
        let mut baseline = match self.listing(tenant, &root).await {
            Err(SnapshotError::Damaged(_)) => return self.no_baseline(order).await,
            items => Baseline { items: items?, root },
        };
        baseline.learn_versions(&cached.items);
        Ok((baseline, pin))
    }

    async fn no_baseline(&self, order: &Order<'_>) -> Result<(Baseline, Arc<Hold>)> {
        let Key { tenant, id } = order.snapshot;
        Ok((Baseline::default(), self.notes.hold(tenant, PINS, id, Extents::default()).await?))
    }

    /// To be asked once the root's data is pinned. The order matters: see [`super::collect`].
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
        room: &mut Room<'_>,
        scan: Scan,
        (mut baseline, pin): (Baseline, Arc<Hold>),
        order: &Order<'_>,
        started: SystemTime,
    ) -> Result<Draft> {
        let (tenant, options) = (&order.snapshot.tenant, order.options);
        let may_be_same = !order.replaces
            && options.unless_same_as.as_ref() == Some(&baseline.root.snapshot.snapshot_id)
            && scan.entries.len() == baseline.items.len()
            && scan
                .entries
                .iter()
                .zip(&baseline.items)
                .all(|(now, item)| looks_same(now, &item.entry));

        // Moving out of sparse packs is a waste if the result is then thrown away.
        let sparse = if may_be_same { BTreeSet::new() } else { baseline.sparse_packs() };
        let reusable = |chunk: &Chunk| !sparse.contains(&chunk.pack);
        let known = baseline.chunks().filter(|chunk| reusable(chunk)).cloned();
        let mut packs = PackWriter::new(self, &pin, known);
        let stored = |entry: &Entry| {
            unchanged(&baseline.items, entry).filter(|item| item.chunks.iter().all(reusable))
        };
        let mut captured = capture(tree, scan, stored, &mut packs, order.max_bytes).await?;
        // A file or folder that was renamed meanwhile is found under its new name.
        if options.verify {
            captured = capture_paused(tree, room, captured, &mut packs, order.max_bytes).await?;
        } else if captured.missed_some {
            captured = capture_again(tree, room, &captured, &mut packs, order.max_bytes).await?;
        }
        let Captured { items, left_out, missed_some } = captured;
        if options.verify {
            refuse_left_out(&left_out.0)?;
        }

        if may_be_same
            && baseline.has_same_files(&items)
            && left_out.0 == baseline.root.snapshot.left_out
        {
            if options.verify {
                self.read_back(tenant, baseline.chunks().cloned().collect()).await?;
            }
            // It may have been deleted while the files were read. Then its data makes a new one.
            if self.still_has(tenant, &baseline.root).await? {
                let has_new_versions = baseline.learn_versions(&items);
                return Ok(Draft::Same { baseline, has_new_versions });
            }
        }

        let pages = write_pages(&items, &mut packs).await?;
        let written = packs.finish().await?;
        let lengths = items.iter().fold(0, |sum: u64, item| sum.saturating_add(item.entry.size));
        let snapshot = Snapshot {
            snapshot_id: order.snapshot.id.clone(),
            create_time: Some(started.into()),
            size_bytes: lengths.try_into().unwrap_or(i64::MAX),
            added_bytes: written.values().sum::<u64>() as i64,
            sandbox_id: order.sandbox_id.into(),
            left_out: left_out.0,
            expire_time: options.lifetime.map(|lifetime| (started + lifetime).into()),
        };
        let nonce = uuid::Uuid::new_v4().simple().to_string();
        let data_bytes = Some(items.iter().map(Item::data_bytes).sum());
        let root = Root {
            snapshot,
            nonce,
            pages,
            data_bytes,
            missed_some,
            labels: order.labels.clone(),
            ..Default::default()
        };
        let mut next = Baseline { root, items };
        let extents = Extents::of_chunks(next.chunks());
        let length = |pack| written.get(&pack).or(baseline.root.packs.get(&pack)).copied();
        next.root.packs = extents.packs().map(|pack| (pack, length(pack).unwrap_or(0))).collect();
        next.root.extents = Some(extents);
        if next.items.is_empty() {
            return Err(OUT_OF_TURN.into());
        }
        if options.verify {
            self.read_back(tenant, next.chunks().cloned().collect()).await?;
        }
        Ok(Draft::New { next, pin, written })
    }

    /// Writes the root. Returns the snapshot that has the id instead, if another service was first.
    async fn commit(
        &self,
        root: &Root,
        pin: Arc<Hold>,
        written: &BTreeMap<u64, u64>,
        order: &Order<'_>,
    ) -> Result<Option<Root>> {
        let key = order.snapshot;
        pin.check_stored()?;
        if !pin.stands().await? {
            return Err(SnapshotError::Cancelled);
        }
        if order.replaces {
            self.delete_stored(key).await?;
        }
        let created = self.create(&path(&key.tenant, SNAPSHOTS, &key.id), root.to_bytes()).await;
        if created.is_err() && self.directory.is_none() {
            // A root that arrives late must not find its packs gone.
            let pin = pin.clone();
            tokio::spawn(async move {
                tokio::time::sleep(LATE_WRITE).await;
                drop(pin);
            });
        }
        if !created? {
            let earlier = self.get(key).await?;
            // The client may have repeated our own write.
            if earlier.nonce != root.nonce {
                return Ok(Some(earlier));
            }
        }
        if !pin.stands().await? {
            self.delete_root(key, root).await?;
            return Err(SnapshotError::Cancelled);
        }
        // The content of a file that was read twice, or only in part, is in the packs too.
        let span = |(&pack, &length): (&u64, &u64)| Chunk {
            pack,
            length: length as u32,
            ..Default::default()
        };
        let spans: Vec<_> = written.iter().map(span).collect();
        pin.leave_only(Extents::of_chunks(&spans).without(&root.needs()));
        let added = root.snapshot.added_bytes.unsigned_abs();
        metrics::counter!("berth_sandbox_snapshot_added_bytes_total").increment(added);
        Ok(None)
    }
}

/// Whoever asks for verification is about to give up the files.
pub fn refuse_left_out(left_out: &[String]) -> Result<()> {
    match left_out.first() {
        Some(path) => Err(SnapshotError::Files(format!("{path}; remove or rename it"))),
        None => Ok(()),
    }
}

/// Pages end at paths chosen by their hash, so adding or removing a file changes only its own.
async fn write_pages(items: &[Item], packs: &mut PackWriter<'_>) -> Result<Vec<Chunk>> {
    let mut pages = Vec::new();
    if !items.iter().all(Item::is_plain) {
        pages.push(packs.add(MARKER_PAGE).await?);
    }
    for items in items.split_inclusive(ends_page) {
        let mut items = items.to_vec();
        // These mean something only in one sandbox.
        for Item { entry, .. } in &mut items {
            entry.version = 0;
            entry.inode = 0;
            entry.allocated = None;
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
