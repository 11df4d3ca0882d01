//! What the user's processes do to files that a walk of the tree cannot see.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

use crate::{BLOCK_BYTES, OWNER};

/// Counts the bytes of files such as Python's `TemporaryFile`, which have no name.
pub fn deleted_but_open(devices: &HashSet<u64>) -> u64 {
    let blocks: HashMap<_, _> = as_owner(|| {
        processes()
            .filter_map(|process| fs::read_dir(process.join("fd")).ok())
            .flatten()
            .filter_map(|descriptor| fs::metadata(descriptor.ok()?.path()).ok())
            .filter(|file| file.is_file() && file.nlink() == 0 && devices.contains(&file.dev()))
            .map(|file| ((file.dev(), file.ino()), file.blocks()))
            .collect()
    });
    blocks.values().sum::<u64>() * BLOCK_BYTES
}

/// The inodes that can be written through memory. Such a write need not change a file's times.
pub fn mapped_for_writing() -> HashSet<u64> {
    let mut inodes = HashSet::new();
    as_owner(|| {
        for maps in processes().filter_map(|process| fs::read(process.join("maps")).ok()) {
            inodes.extend(String::from_utf8_lossy(&maps).lines().filter_map(writable_inode));
        }
    });
    inodes
}

/// A line is `ADDRESSES PERMISSIONS OFFSET DEVICE INODE PATH`.
fn writable_inode(line: &str) -> Option<u64> {
    let mut fields = line.split_ascii_whitespace();
    let [_, b'w', _, b's'] = fields.nth(1)?.as_bytes() else { return None };
    fields.nth(2)?.parse().ok()
}

pub fn processes() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let is_process = |name: &[u8]| name.iter().all(u8::is_ascii_digit);
    entries
        .filter(move |entry| is_process(entry.file_name().as_encoded_bytes()))
        .map(|entry| entry.path())
}

/// Without CAP_SYS_PTRACE only their owner may look. These calls affect this thread alone.
fn as_owner<T>(look: impl FnOnce() -> T) -> T {
    let group = setfsgid(Gid::from_raw(OWNER));
    let user = setfsuid(Uid::from_raw(OWNER));
    let seen = look();
    setfsuid(user);
    setfsgid(group);
    seen
}
