//! Measures the disk that the user's files take up, and what is left of it.

use std::collections::HashSet;
use std::io;

use crate::layer::Status;
use crate::walk::{Found, walk};
use crate::{BLOCK_BYTES, Layer, VOLUMES, processes};

/// The least that a file counts as, so that millions of empty ones still add up.
const INODE_BYTES: u64 = 256;

pub fn bytes_free() -> io::Result<u64> {
    let stats = rustix::fs::statvfs(VOLUMES[0])?;
    Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
}

#[allow(clippy::unnecessary_cast, reason = "`st_nlink` is narrower on Arm")]
pub fn bytes_used(layer: &Layer) -> io::Result<u64> {
    let mut total = 0;
    let mut devices = HashSet::from([rustix::fs::stat("/")?.st_dev]);
    let mut count = |found: Found<'_>| {
        let names = if found.name == b"." { 1 } else { found.stat.st_nlink.max(1) };
        total += INODE_BYTES + found.stat.st_blocks as u64 * BLOCK_BYTES / names as u64;
        devices.insert(found.stat.st_dev);
        Ok(())
    };
    let count_changed = |found: Found<'_>, status| match status {
        Status::Inherited => Ok(()),
        Status::Changed | Status::Filled => count(found),
    };
    let mut unread = layer.walk(None, count_changed)?.unread;
    for volume in VOLUMES {
        unread.extend(walk(volume, (), |_, ()| true, |found, ()| count(found))?.unread);
    }
    if let Some(path) = unread.into_iter().next() {
        return Err(io::Error::other(path));
    }
    Ok(total + processes::deleted_but_open(&devices))
}
