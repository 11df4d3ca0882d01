//! Takes a snapshot.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::{Duration, SystemTime};

use berth_api::sandbox::v1::Snapshot;
use berth_tree::{Entry, Kind, Reply, Request};
use prost::Message;

use super::baseline::Baseline;
use super::format::{Chunk, Item, Page};
use super::packs::{CHUNK_BYTES, PackWriter};
use super::store::{SNAPSHOTS, path};
use super::{Result, Room, Root, SnapshotError, Store};
use crate::ids::Key;
use crate::link::Link;
use crate::tree::{OUT_OF_TURN, Replies, Tree};

/// The mean number of entries in a page.
const PAGE_ENTRIES: u64 = 256;

#[derive(Default)]
pub struct SaveOptions {
    pub lifetime: Option<Duration>,
    /// The snapshot to return if the files equal its own.
    pub unless_same_as: Option<String>,
    /// Whether to read everything back before answering.
    pub verify: bool,
}

/// What to take a snapshot of, and what to call it.
pub struct Order<'a> {
    pub snapshot: &'a Key,
    pub sandbox_id: &'a str,
    pub options: &'a SaveOptions,
    pub baseline: &'a Path,
    /// Bounds the work that sparse files or a lying guest can cause.
    pub max_bytes: u64,
}

impl Store {
    #[tracing::instrument(name = "save snapshot", skip_all)]
    pub async fn save(&self, link: &Link, order: &Order<'_>) -> Result<Root> {
        self.copying(async {
            let mut room = self.rooms.enter().await;
            let mut tree = Tree::open(link).await?;
            let mut baseline = Baseline::load(order.baseline, &mut room).await;
            let tenant = &order.snapshot.tenant;
            if let Some(id) = &order.options.unless_same_as
                && let Some(root) = self.find(&order.snapshot.sibling(id)).await?
                && root.nonce != baseline.root.nonce
            {
                match self.listing(tenant, root, &mut room).await {
                    Err(SnapshotError::Damaged(_)) => {}
                    listing => baseline = listing?,
                }
            }
            if self
                .damaged_packs(tenant)
                .await?
                .iter()
                .any(|pack| baseline.root.packs.contains_key(pack))
            {
                baseline = Baseline::default();
            }
            loop {
                let next = self.write_packs(&mut tree, &mut room, &baseline, order).await?;
                let is_same = order.options.unless_same_as.as_ref()
                    == Some(&baseline.root.snapshot.snapshot_id)
                    && baseline.has_same_files(&next.items);
                let checked = match order.options.verify {
                    true => self.read_back(tenant, if is_same { &baseline } else { &next }).await,
                    false => Ok(()),
                };
                if matches!(checked, Err(SnapshotError::Damaged(_)))
                    && !baseline.root.nonce.is_empty()
                {
                    self.trash(tenant, &next.root).await?;
                    baseline = Baseline::default();
                    continue;
                }
                checked?;
                // Only a snapshot that still exists vouches for its packs: see `collect`.
                if baseline.root.nonce.is_empty()
                    || self.still_has(order.snapshot, &baseline.root).await?
                {
                    if is_same {
                        self.trash(tenant, &next.root).await?;
                        return Ok(baseline.root);
                    }
                    return self.commit(next, order).await;
                }
                // What was just written is rubbish, and need not wait to count as abandoned.
                self.trash(&order.snapshot.tenant, &next.root).await?;
                baseline = Baseline::default();
            }
        })
        .await
    }

    async fn still_has(&self, within: &Key, root: &Root) -> Result<bool> {
        let found = self.find(&within.sibling(&root.snapshot.snapshot_id)).await?;
        Ok(found.is_some_and(|found| found.nonce == root.nonce))
    }

    async fn commit(&self, next: Baseline, order: &Order<'_>) -> Result<Root> {
        let Key { tenant, id } = order.snapshot;
        if !self.create(&path(tenant, SNAPSHOTS, id), next.root.encode_to_vec().into()).await? {
            self.trash(tenant, &next.root).await?;
            return self.get(order.snapshot).await;
        }
        next.save(order.baseline).await;
        let added = next.root.snapshot.added_bytes.unsigned_abs();
        metrics::counter!("berth_sandbox_snapshot_added_bytes_total").increment(added);
        Ok(next.root)
    }

    async fn write_packs(
        &self,
        tree: &mut Tree,
        room: &mut Room<'_>,
        baseline: &Baseline,
        order: &Order<'_>,
    ) -> Result<Baseline> {
        let started = SystemTime::now();
        let entries = tree.scan(room).await?;
        let size = entries.iter().fold(0, |sum: u64, entry| sum.saturating_add(entry.size));
        let mut allowance = order.max_bytes.checked_sub(size).ok_or_else(|| too_large(order))?;

        let sparse = baseline.sparse_packs();
        let reusable = |chunk: &Chunk| !sparse.contains(&chunk.pack);
        let known = baseline.chunks().filter(|chunk| reusable(chunk)).cloned();
        let mut packs = PackWriter::new(self, &order.snapshot.tenant, known);
        let stored = |entry: &Entry| match entry.kind() {
            Kind::File => baseline.content_of(entry).filter(|chunks| chunks.iter().all(reusable)),
            Kind::Directory | Kind::Link => Some(&[][..]),
        };
        let contents: Vec<_> = entries.iter().map(stored).collect();

        // Requests run ahead of the replies, so that small files do not each cost a round trip.
        let ask = async {
            for (entry, _) in entries.iter().zip(&contents).filter(|(_, chunks)| chunks.is_none()) {
                tree.requests.queue(Request::Read(entry.path.clone())).await?;
            }
            Result::Ok(tree.requests.flush().await?)
        };
        let receive = async {
            let mut items = Vec::with_capacity(entries.len());
            for (entry, chunks) in entries.iter().zip(&contents) {
                if let Some(chunks) = chunks {
                    items.push(Item { entry: entry.clone(), chunks: chunks.to_vec() });
                } else if let Some(now) = receive_entry(&mut tree.replies, entry).await? {
                    let growth = now.size.saturating_sub(entry.size);
                    allowance = allowance.checked_sub(growth).ok_or_else(|| too_large(order))?;
                    items.push(receive_content(&mut tree.replies, now, &mut packs).await?);
                }
            }
            Ok(items)
        };
        let ((), items) = tokio::try_join!(ask, receive)?;

        let mut pages = Vec::new();
        for page in paginate(&items) {
            pages.push(packs.add(&page.encode_to_vec()).await?);
        }
        let written = packs.finish().await?;
        let snapshot = Snapshot {
            snapshot_id: order.snapshot.id.clone(),
            create_time: Some(started.into()),
            size_bytes: items.iter().map(|item| item.entry.size as i64).sum(),
            added_bytes: written.values().sum::<u64>() as i64,
            sandbox_id: order.sandbox_id.into(),
            left_out: Vec::new(),
            expire_time: order.options.lifetime.map(|lifetime| (started + lifetime).into()),
        };
        let nonce = uuid::Uuid::new_v4().simple().to_string();
        let mut next =
            Baseline { root: Root { snapshot, nonce, pages, packs: BTreeMap::new() }, items };
        let length = |pack| written.get(&pack).or(baseline.root.packs.get(&pack)).copied();
        next.root.packs =
            next.chunks().map(|chunk| (chunk.pack, length(chunk.pack).unwrap_or(0))).collect();
        if next.root.packs.is_empty() {
            return Err(OUT_OF_TURN.into());
        }
        Ok(next)
    }
}

/// The file as it is now, or `None` if it has gone since the scan.
async fn receive_entry(replies: &mut Replies, scanned: &Entry) -> Result<Option<Entry>> {
    match replies.next().await? {
        Reply::End(()) => Ok(None),
        Reply::Entry(now) if now.path == scanned.path && now.target.is_empty() => Ok(Some(now)),
        _ => Err(OUT_OF_TURN.into()),
    }
}

async fn receive_content(
    replies: &mut Replies,
    mut entry: Entry,
    packs: &mut PackWriter<'_>,
) -> Result<Item> {
    let (mut chunks, mut pending, mut received) = (Vec::new(), Vec::new(), 0);
    loop {
        match replies.next().await? {
            Reply::Data(data) if received + data.len() as u64 <= entry.size => {
                received += data.len() as u64;
                pending.extend_from_slice(&data);
            }
            Reply::End(()) => break,
            _ => return Err(OUT_OF_TURN.into()),
        }
        if pending.len() >= CHUNK_BYTES {
            chunks.push(packs.add(&pending[..CHUNK_BYTES]).await?);
            pending.drain(..CHUNK_BYTES);
        }
    }
    if !pending.is_empty() {
        chunks.push(packs.add(&pending).await?);
    }
    entry.size = received;
    Ok(Item { entry, chunks })
}

/// Pages end at paths chosen by their hash, so adding or removing a file changes only its own.
fn paginate(items: &[Item]) -> impl Iterator<Item = Page> {
    let ends_page = |item: &Item| {
        let mut hasher = DefaultHasher::new();
        item.entry.path.hash(&mut hasher);
        hasher.finish().is_multiple_of(PAGE_ENTRIES)
    };
    items.split_inclusive(ends_page).map(|items| {
        let mut items = items.to_vec();
        // A version means something only in one sandbox.
        items.iter_mut().for_each(|item| item.entry.version = 0);
        Page { items }
    })
}

fn too_large(order: &Order<'_>) -> SnapshotError {
    let limit = bytesize::ByteSize(order.max_bytes);
    SnapshotError::Files(format!(
        "their lengths, holes included, add up to more than {limit}; remove some"
    ))
}
