//! Reads a sandbox's files into chunks, while its processes may still be changing them. The amount
//! that a guest can make the service read is bounded.

use std::collections::HashSet;
use std::collections::hash_map::{self, HashMap};

use berth_tree::{Entry, Kind, Reply, Request};

use super::baseline::unchanged;
use super::error::{FilesProblem, Interruption};
use super::format::{Hole, Item};
use super::memory::MemoryPermit;
use super::packs::{CHUNK_BYTES, PackWriter};
use super::scan::{Scan, ScanAttempt, try_scan};
use super::{Result, SnapshotError};
use crate::link::tree::{
    LeftOut, MAX_ENTRIES, MAX_LISTING_BYTES, Replies, Tree, TreeError, UNEXPECTED_REPLY,
};

/// Data between holes that is smaller than this joins the next chunk, so that scattered blocks do
/// not each become a chunk.
const MIN_CHUNK_BYTES: usize = 64 << 10;

/// There is at least a block of data between two holes.
const BLOCK_BYTES: u64 = 4096;

/// How many times to try another hard link to a file whose first name has gone, before reading each
/// name as a separate file.
const LINK_ROUNDS: usize = 3;

/// Pausing does not block calls that arrive later, so one paused pass may not be enough.
const PAUSED_PASSES: usize = 3;

pub struct Captured {
    /// Sorted by path.
    pub items: Vec<Item>,
    pub left_out: LeftOut,
    /// Whether a file disappeared during the scan or before it was read. It may only have moved.
    pub missed_some: bool,
}

/// Reads the scanned files. `stored` returns the existing item for a file that need not be read.
/// Fails if the files hold more than `max_bytes` of data, not counting holes.
pub async fn capture<'a>(
    tree: &mut Tree,
    Scan { entries, left_out, missed_some }: Scan,
    stored: impl Fn(&Entry) -> Option<&'a Item>,
    packs: &mut PackWriter<'_>,
    max_bytes: u64,
) -> Result<Captured> {
    let mut budget = ReadBudget::new(max_bytes);
    budget.check_scan(&entries)?;
    let mut captured = Captured { items: Vec::new(), left_out, missed_some };
    let (mut files, others): (Vec<_>, _) =
        entries.into_iter().partition(|entry| entry.kind() == Kind::File);
    captured.items.extend(others.into_iter().map(Item::without_content));

    let mut round = 0;
    while !files.is_empty() {
        round += 1;
        let (first_names, links) =
            if round <= LINK_ROUNDS { split_links(files) } else { (files, Vec::new()) };
        let mut unread = Vec::new();
        for entry in first_names {
            match stored(&entry) {
                Some(item) => {
                    budget.take(item.data_bytes(), item.holes.len() as u64)?;
                    let attributes = item.entry.attributes.clone();
                    captured.items.push(Item {
                        entry: Entry { target: Vec::new(), attributes, ..entry },
                        ..item.clone()
                    });
                }
                None => unread.push(entry),
            }
        }

        // Requests are pipelined, so that small files do not each cost a round trip.
        let ask = async {
            for entry in &unread {
                tree.requests.queue(Request::Read(entry.path.clone())).await?;
            }
            Result::Ok(tree.requests.flush().await?)
        };
        let receive = async {
            for entry in &unread {
                match receive(&mut tree.replies, entry, packs, &mut budget).await? {
                    Received::File(item) => {
                        // A file that shrank may have been replaced, as when a log is rotated.
                        captured.missed_some |= item.entry.size < entry.size;
                        captured.items.push(item);
                    }
                    Received::Gone => captured.missed_some = true,
                    Received::LeftOut(path) => captured.left_out.add(path),
                }
            }
            Ok(())
        };
        tokio::try_join!(ask, receive)?;
        captured.items.sort_unstable_by(|a, b| a.entry.path.cmp(&b.entry.path));
        files = add_links(&mut captured.items, links);
    }
    captured.items.sort_unstable_by(|a, b| a.entry.path.cmp(&b.entry.path));
    Ok(captured)
}

/// Scans again, and reads what has changed since `earlier`.
pub async fn capture_again(
    tree: &mut Tree,
    memory: &mut MemoryPermit<'_>,
    earlier: &Captured,
    packs: &mut PackWriter<'_>,
    max_bytes: u64,
) -> Result<Captured> {
    // Do not wait for memory here: this copy still holds its earlier listing, so waiting would
    // exceed the shared budget.
    let ScanAttempt::Complete(scan) = try_scan(tree, memory).await? else {
        return Err(SnapshotError::Interrupted(Interruption::NoMemory));
    };
    capture(tree, scan, |entry| unchanged(&earlier.items, entry), packs, max_bytes).await
}

/// Brings `earlier` up to date while the user's processes are stopped, so that no file is missed.
pub async fn capture_paused(
    tree: &mut Tree,
    memory: &mut MemoryPermit<'_>,
    mut earlier: Captured,
    packs: &mut PackWriter<'_>,
    max_bytes: u64,
) -> Result<Captured> {
    // An older guest can neither pause nor report missed files, so two passes must agree instead.
    let can_pause = {
        let mut entries = earlier.items.iter().map(|item| &item.entry);
        entries.all(|entry| entry.allocated.is_some() || entry.kind() == Kind::Inherited)
    };
    for _ in 0..PAUSED_PASSES {
        if can_pause {
            tree.pause().await?;
        }
        let latest = capture_again(tree, memory, &earlier, packs, max_bytes).await?;
        if can_pause {
            tree.resume().await?;
        }
        if !latest.missed_some && (can_pause || latest.paths().eq(earlier.paths())) {
            return Ok(latest);
        }
        earlier = latest;
    }
    Err(SnapshotError::Interrupted(Interruption::FilesKeptMoving))
}

impl Captured {
    fn paths(&self) -> impl Iterator<Item = &[u8]> {
        self.items.iter().map(|item| &item.entry.path[..])
    }
}

/// Separates each file's first name from its other hard links, whose target becomes that first
/// name.
fn split_links(files: Vec<Entry>) -> (Vec<Entry>, Vec<Entry>) {
    let (mut seen, mut first_names, mut links) =
        (HashMap::<_, usize>::new(), Vec::<Entry>::new(), Vec::new());
    for entry in files {
        if entry.inode != 0 {
            // The version is part of the key, since a removed file's inode may have been reused
            // during the scan.
            match seen.entry((entry.inode, entry.version)) {
                hash_map::Entry::Occupied(first) => {
                    links.push(Entry { target: first_names[*first.get()].path.clone(), ..entry });
                    continue;
                }
                hash_map::Entry::Vacant(first) => first.insert(first_names.len()),
            };
        }
        first_names.push(entry);
    }
    (first_names, links)
}

/// Adds the links whose first name turned out to be the same file, and returns the others.
fn add_links(sorted: &mut Vec<Item>, links: Vec<Entry>) -> Vec<Entry> {
    let mut added = Vec::new();
    let mut unmatched = Vec::new();
    for link in links {
        match super::baseline::find(sorted, &link.target) {
            Some(first) if first.entry.inode == link.inode => {
                let Entry { path, target, .. } = link;
                added.push(Item::without_content(Entry { path, target, ..first.entry.clone() }));
            }
            _ => unmatched.push(link),
        }
    }
    sorted.extend(added);
    unmatched
}

enum Received {
    File(Item),
    Gone,
    LeftOut(String),
}

async fn receive(
    replies: &mut Replies,
    scanned: &Entry,
    packs: &mut PackWriter<'_>,
    budget: &mut ReadBudget,
) -> Result<Received> {
    let mut item = match replies.next().await? {
        Reply::End(()) => return Ok(Received::Gone),
        Reply::LeftOut(path) => return Ok(Received::LeftOut(path)),
        Reply::Entry(now)
            if now.path == scanned.path && now.kind() == Kind::File && now.target.is_empty() =>
        {
            Item::without_content(now)
        }
        _ => return Err(UNEXPECTED_REPLY.into()),
    };
    budget.take_attributes(item.entry.attributes.len())?;
    // Only the scan knows whether the file is mapped into memory, and so may change unseen.
    if item.entry.version != scanned.version {
        item.entry.version = 0;
    }

    // Chunks end at fixed offsets, so writing in one place of a file changes only the chunk there.
    let window = CHUNK_BYTES as u64;
    let mut position = 0;
    let mut pending = Vec::new();
    loop {
        let left = item.entry.size - position;
        match replies.next().await? {
            Reply::Data(mut data) if data.len() as u64 <= left => {
                budget.take(data.len() as u64, 0)?;
                while !data.is_empty() {
                    let piece =
                        data.split_to(data.len().min((window - position % window) as usize));
                    pending.extend_from_slice(&piece);
                    position += piece.len() as u64;
                    if position.is_multiple_of(window) {
                        end_chunk(&mut item, &mut pending, packs, MIN_CHUNK_BYTES).await?;
                    }
                }
            }
            Reply::Hole(length) if (1..=left).contains(&length) => {
                budget.take(0, 1)?;
                item.holes.push(Hole { offset: position, length });
                if length >= window - position % window {
                    end_chunk(&mut item, &mut pending, packs, MIN_CHUNK_BYTES).await?;
                }
                position += length;
            }
            Reply::End(()) => break,
            Reply::LeftOut(path) => return Ok(Received::LeftOut(path)),
            _ => return Err(UNEXPECTED_REPLY.into()),
        }
    }
    end_chunk(&mut item, &mut pending, packs, 1).await?;
    item.entry.size = position;
    Ok(Received::File(item))
}

async fn end_chunk(
    item: &mut Item,
    pending: &mut Vec<u8>,
    packs: &mut PackWriter<'_>,
    min_bytes: usize,
) -> Result<()> {
    if pending.len() >= min_bytes {
        item.chunks.push(packs.add(pending).await?);
        pending.clear();
    }
    Ok(())
}

/// Bounds the work that a sandbox or a malicious guest can cause.
struct ReadBudget {
    max_bytes: u64,
    bytes: u64,
    holes: u64,
    attribute_bytes: usize,
}

impl ReadBudget {
    fn new(max_bytes: u64) -> Self {
        Self { max_bytes, bytes: 0, holes: 0, attribute_bytes: 0 }
    }

    /// Fails early if the scan alone shows that the files are too large.
    fn check_scan(&self, entries: &[Entry]) -> Result<()> {
        let mut estimate = Self::new(self.max_bytes);
        let mut inodes = HashSet::new();
        for entry in entries.iter().filter(|entry| entry.inode == 0 || inodes.insert(entry.inode)) {
            estimate.take(entry.allocated.unwrap_or(entry.size).min(entry.size), 0)?;
        }
        Ok(())
    }

    /// Attributes are part of the listing, and so are held in memory.
    fn take_attributes(&mut self, bytes: usize) -> Result<()> {
        self.attribute_bytes += bytes;
        if self.attribute_bytes > MAX_LISTING_BYTES {
            return Err(TreeError::TooManyFiles.into());
        }
        Ok(())
    }

    fn take(&mut self, bytes: u64, holes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        self.holes += holes;
        if self.bytes > self.max_bytes
            || self.holes > self.max_bytes / BLOCK_BYTES + MAX_ENTRIES as u64
        {
            let limit = bytesize::ByteSize(self.max_bytes);
            return Err(SnapshotError::Files(FilesProblem::FilesTooLarge { limit }));
        }
        Ok(())
    }
}
