//! Lists a sandbox's files into memory, within the budget that all copies share.

use berth_tree::{Entry, Kind};

use super::memory::MemoryPermit;
use crate::link::tree::{LeftOut, Tree, TreeError};

/// Everything in the volumes, and the changes in the layer.
pub struct Scan {
    /// Sorted by path, so parents come before children.
    pub entries: Vec<Entry>,
    pub left_out: LeftOut,
    /// Whether names changed during the scan, so that a file which was only moved may be missing.
    pub missed_some: bool,
}

pub enum ScanAttempt {
    Complete(Scan),
    /// The listing did not fit in the memory that is free now.
    NeedsMemory {
        bytes: usize,
    },
}

/// Lists everything, waiting for memory if it must. The caller must hold no other listing, since
/// the permit is released during a wait.
pub async fn scan(tree: &mut Tree, memory: &mut MemoryPermit<'_>) -> Result<Scan, TreeError> {
    loop {
        match try_scan(tree, memory).await? {
            ScanAttempt::Complete(scan) => return Ok(scan),
            ScanAttempt::NeedsMemory { bytes } => memory.wait_for(bytes).await,
        }
    }
}

/// Lists everything if the listing fits in memory without waiting.
pub async fn try_scan(
    tree: &mut Tree,
    memory: &mut MemoryPermit<'_>,
) -> Result<ScanAttempt, TreeError> {
    let mut entries = Some(Vec::new());
    let mut bytes = 0;
    let keep = |entry: Entry| {
        bytes += MemoryPermit::bytes_for(&entry);
        match &mut entries {
            Some(entries) if memory.try_grow(bytes) => entries.push(entry),
            _ => entries = None,
        }
    };
    let (left_out, missed_some) = tree.for_each(keep).await?;
    let Some(mut entries) = entries else { return Ok(ScanAttempt::NeedsMemory { bytes }) };
    // A name that was replaced during the scan can appear twice. If one of the two is a directory,
    // keep that one, since its children may be listed.
    let is_leaf = |entry: &Entry| entry.kind() != Kind::Directory;
    entries.sort_unstable_by(|a, b| (&a.path, is_leaf(a)).cmp(&(&b.path, is_leaf(b))));
    entries.dedup_by(|a, b| a.path == b.path);
    Ok(ScanAttempt::Complete(Scan { entries, left_out, missed_some }))
}
