//! Measures the disk that the user's files take up, and what is left of it.

use std::collections::HashSet;
use std::io;

use crate::walk::walk;
use crate::{BLOCK_BYTES, ROOTS, processes};

/// Where ordinary images let any user write.
const SCRATCH: [&str; 3] = ["/tmp", "/var/tmp", "/run/lock"];

/// The least that a file counts as, so that millions of empty ones still add up.
const INODE_BYTES: u64 = 256;

pub fn bytes_free() -> io::Result<u64> {
    let stats = rustix::fs::statvfs(ROOTS[0])?;
    Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
}

#[allow(clippy::unnecessary_cast, reason = "`st_nlink` is narrower on Arm")]
pub fn bytes_used() -> io::Result<u64> {
    let mut total = 0;
    let mut devices = HashSet::new();
    for root in ROOTS.into_iter().chain(SCRATCH) {
        let gaps = walk(root, |found| {
            let names = if found.name == b"." { 1 } else { found.stat.st_nlink.max(1) };
            total += INODE_BYTES + found.stat.st_blocks as u64 * BLOCK_BYTES / names as u64;
            devices.insert(found.stat.st_dev);
            Ok(())
        })?;
        if let Some(path) = gaps.unread.into_iter().next() {
            return Err(io::Error::other(path));
        }
    }
    Ok(total + processes::deleted_but_open(&devices))
}
