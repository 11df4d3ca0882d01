//! Measures the disk that the user's files take up, and what is left of it.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

use crate::walk::walk;
use crate::{OWNER, ROOTS};

/// Where ordinary images let any user write.
const SCRATCH: [&str; 3] = ["/tmp", "/var/tmp", "/run/lock"];

const BLOCK_BYTES: u64 = 512;

/// What a file costs at the least, so that millions of empty ones do not come free.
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
        walk(root, |found| {
            let names = if found.name == b"." { 1 } else { found.stat.st_nlink.max(1) };
            total += INODE_BYTES + found.stat.st_blocks as u64 * BLOCK_BYTES / names as u64;
            devices.insert(found.stat.st_dev);
            Ok(())
        })?;
    }
    Ok(total + deleted_but_open(&devices))
}

/// Counts files such as Python's `TemporaryFile`, which have no name for a walk to find.
fn deleted_but_open(devices: &HashSet<u64>) -> u64 {
    // Without CAP_SYS_PTRACE only their owner may look. These calls affect this thread alone.
    let group = setfsgid(Gid::from_raw(OWNER));
    let user = setfsuid(Uid::from_raw(OWNER));
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let blocks: HashMap<_, _> = processes
        .filter_map(|process| fs::read_dir(process.path().join("fd")).ok())
        .flatten()
        .filter_map(|descriptor| fs::metadata(descriptor.ok()?.path()).ok())
        .filter(|file| file.is_file() && file.nlink() == 0 && devices.contains(&file.dev()))
        .map(|file| ((file.dev(), file.ino()), file.blocks()))
        .collect();
    setfsuid(user);
    setfsgid(group);
    blocks.values().sum::<u64>() * BLOCK_BYTES
}
