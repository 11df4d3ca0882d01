//! Keeps a reserve of free space on a directory store's disk, which the records and a database may
//! share.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use bytesize::ByteSize;

use super::error::NoSpace;
use super::store::blocking;
use super::{Result, SnapshotError};

const MAX_RESERVE_BYTES: u64 = 1 << 30;

/// A snapshot this small may use half of the reserve, so that a large one cannot block it.
const SMALL_SNAPSHOT_BYTES: u64 = 1 << 20;

/// The bytes of the writes in progress, which the disk's free space may not show yet.
static CLAIMED: AtomicU64 = AtomicU64::new(0);

/// Counts a write's bytes as used until it is dropped.
pub struct Claim(u64);

/// Claims space for a write of `bytes`, which brings its snapshot to `snapshot_bytes`.
pub async fn claim(directory: PathBuf, bytes: u64, snapshot_bytes: u64) -> Result<Claim> {
    let others = CLAIMED.fetch_add(bytes, Ordering::Relaxed);
    let claim = Claim(bytes);
    // A small snapshot can ignore the large writes in progress, since those leave the whole reserve
    // free.
    let others = if snapshot_bytes <= SMALL_SNAPSHOT_BYTES { 0 } else { others };
    blocking(move || check(&directory, others + bytes, snapshot_bytes)).await?;
    Ok(claim)
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.0, Ordering::Relaxed);
    }
}

pub fn check(directory: &Path, bytes: u64, snapshot_bytes: u64) -> Result<()> {
    let disk = nix::sys::statvfs::statvfs(directory).map_err(io::Error::from)?;
    let in_bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
    let free = in_bytes(disk.blocks_available());
    let reserve = reserve(in_bytes(disk.blocks()), snapshot_bytes);
    // Some network file systems report no size at all.
    if disk.blocks() > 0 && free < reserve + bytes {
        let free = ByteSize(free);
        let reserve = ByteSize(reserve);
        return Err(SnapshotError::Full(NoSpace::BelowReserve { free, reserve }));
    }
    Ok(())
}

fn reserve(disk_bytes: u64, snapshot_bytes: u64) -> u64 {
    let reserve = (disk_bytes / 10).min(MAX_RESERVE_BYTES);
    if snapshot_bytes <= SMALL_SNAPSHOT_BYTES { reserve / 2 } else { reserve }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_suits_small_and_large_disks() {
        assert_eq!(reserve(100 << 20, 8 << 20), 10 << 20);
        assert_eq!(reserve(100 << 20, 1000), 5 << 20);
        assert_eq!(reserve(4 << 40, 8 << 20), 1 << 30);
    }

    #[test]
    fn a_write_that_does_not_fit_is_refused() {
        let refusal = check(&std::env::temp_dir(), 1 << 60, 1 << 60);
        assert!(matches!(refusal, Err(SnapshotError::Full(_))));
    }
}
