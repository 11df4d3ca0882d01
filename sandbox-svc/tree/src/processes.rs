//! Reads `/proc`: which processes exist, and what they do to files that a walk of the tree cannot
//! see. A process that exits while it is being read is left out.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::unistd::{Gid, Pid, Uid, setfsgid, setfsuid};

use crate::BLOCK_BYTES;

/// Some of the fields of `/proc/PID/stat`.
#[derive(Debug, PartialEq)]
pub struct ProcessStat {
    pub pid: Pid,
    pub parent: Pid,
    /// The kernel's letter for the state, such as `R` (running), `T` (stopped) or `Z` (zombie).
    pub state: u8,
    pub threads: u64,
    /// When it started, in hundredths of a second since the machine booted.
    pub started: u64,
}

/// Every process except the guest, which is PID 1. Zombies are included.
pub fn list_processes() -> impl Iterator<Item = ProcessStat> {
    let others = pids().filter(|pid| pid.as_raw() != 1);
    others.filter_map(|pid| parse_stat(pid, &fs::read(format!("/proc/{pid}/stat")).ok()?))
}

fn parse_stat(pid: Pid, stat: &[u8]) -> Option<ProcessStat> {
    // The process's name is in parentheses and may contain any byte, so skip to the last `)`.
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let fields: Vec<_> = after_name.split_ascii_whitespace().collect();
    Some(ProcessStat {
        pid,
        state: fields.first()?.bytes().next()?,
        parent: Pid::from_raw(fields.get(1)?.parse().ok()?),
        threads: fields.get(17)?.parse().ok()?,
        started: fields.get(19)?.parse().ok()?,
    })
}

/// The disk used by files that are open but have no name, such as Python's `TemporaryFile`.
pub fn deleted_but_open(devices: &HashSet<u64>) -> u64 {
    let mut blocks = HashMap::new();
    for pid in pids() {
        as_owner_of(pid, || {
            let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten();
            let files = descriptors.filter_map(|it| fs::metadata(it.ok()?.path()).ok());
            let deleted =
                files.filter(|it| it.is_file() && it.nlink() == 0 && devices.contains(&it.dev()));
            blocks.extend(deleted.map(|file| ((file.dev(), file.ino()), file.blocks())));
        });
    }
    blocks.values().sum::<u64>() * BLOCK_BYTES
}

/// The inodes that some process has mapped shared and writable. A write through such a mapping may
/// not change the file's times.
pub fn mapped_for_writing() -> HashSet<u64> {
    let mut inodes = HashSet::new();
    for pid in pids() {
        let maps = as_owner_of(pid, || fs::read(format!("/proc/{pid}/maps"))).unwrap_or_default();
        inodes.extend(String::from_utf8_lossy(&maps).lines().filter_map(writable_inode));
    }
    inodes
}

/// A line is `ADDRESSES PERMISSIONS OFFSET DEVICE INODE PATH`.
fn writable_inode(line: &str) -> Option<u64> {
    let mut fields = line.split_ascii_whitespace();
    let [_, b'w', _, b's'] = fields.nth(1)?.as_bytes() else { return None };
    fields.nth(2)?.parse().ok()
}

fn pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
}

/// Runs `read` with the file system ids of a process's owner, since without CAP_SYS_PTRACE nobody
/// else may read most of its files in `/proc`. The change affects only this thread.
pub fn as_owner_of<T>(pid: Pid, read: impl FnOnce() -> T) -> T {
    let (uid, gid) = fs::metadata(format!("/proc/{pid}")).map_or((0, 0), |it| (it.uid(), it.gid()));
    let group = setfsgid(Gid::from_raw(gid));
    let user = setfsuid(Uid::from_raw(uid));
    let result = read();
    setfsuid(user);
    setfsgid(group);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_imitates_other_fields_does_not_shift_them() {
        let stat =
            b"7 (a) Z 9 \xFF) S 3 7 7 0 -1 4194304 90 0 0 0 0 0 0 0 20 0 5 0 1234 8192 100\n";
        let [pid, parent] = [7, 3].map(Pid::from_raw);
        let expected = ProcessStat { pid, parent, state: b'S', threads: 5, started: 1234 };
        assert_eq!(parse_stat(pid, stat), Some(expected));
        assert_eq!(parse_stat(pid, b"7 (a) S 3"), None);
    }
}
