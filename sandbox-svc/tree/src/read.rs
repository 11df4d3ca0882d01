//! Lists the tree and reads its files.

use std::fs::File;
use std::io::{self, Read, Write};
use std::time::{Duration, SystemTime};

use rustix::fs::{FileType, Mode, OFlags, Stat, fstat, openat, readlinkat};

use crate::open::{Parents, has_gone, too_long};
use crate::walk::walk;
use crate::{Entry, Kind, MAX_DATA_BYTES, MAX_PATH_BYTES, ROOTS, Replies, Reply, at};

pub fn scan(out: &mut Replies<impl Write>) -> io::Result<()> {
    let now = SystemTime::now();
    for root in ROOTS {
        walk(root, |found| {
            if found.path.len() > MAX_PATH_BYTES {
                return Err(at(found.path)(too_long()));
            }
            let Some(mut entry) = describe(found.path, &found.stat, now) else { return Ok(()) };
            if entry.kind() == Kind::Link {
                let Ok(target) = readlinkat(found.parent, found.name, Vec::new()) else {
                    return Ok(());
                };
                entry.target = target.into_bytes();
            }
            out.send(Reply::Entry(entry))
        })?;
    }
    out.send(Reply::End(()))
}

pub fn file(parents: &mut Parents, path: &[u8], out: &mut Replies<impl Write>) -> io::Result<()> {
    // Without NONBLOCK, a pipe put in the file's place would hold us here for ever.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let now = SystemTime::now();
    let file = match parents.of(path).and_then(|(at, name)| openat(at, name, flags, Mode::empty()))
    {
        Err(error) if has_gone(error) => return out.send(Reply::End(())),
        opened => File::from(opened?),
    };
    let entry = describe(path, &fstat(&file)?, now);
    if let Some(entry) = entry.filter(|entry| entry.kind() == Kind::File) {
        // A file that is still growing is read as far as it had got.
        let mut left = entry.size;
        out.send(Reply::Entry(entry))?;
        while left > 0 {
            let wanted = left.min(MAX_DATA_BYTES as u64);
            let mut data = Vec::with_capacity(wanted as usize);
            if (&file).take(wanted).read_to_end(&mut data)? == 0 {
                break;
            }
            left -= data.len() as u64;
            out.send(Reply::Data(data.into()))?;
        }
    }
    out.send(Reply::End(()))
}

/// `None` for sockets, pipes and devices, which mean nothing without their processes.
fn describe(path: &[u8], stat: &Stat, now: SystemTime) -> Option<Entry> {
    let (kind, size, version) = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => (Kind::File, stat.st_size as u64, version(stat, now)),
        FileType::Directory => (Kind::Directory, 0, 0),
        FileType::Symlink => (Kind::Link, 0, 0),
        _ => return None,
    };
    Some(Entry {
        path: path.to_vec(),
        kind: kind.into(),
        mode: stat.st_mode & 0o7777,
        size,
        modified: nanoseconds(stat.st_mtime, stat.st_mtime_nsec as i64),
        target: Vec::new(),
        version,
    })
}

/// The change time, which no user can set, mixed with the inode. A second write within the same
/// tick of the file system's clock would leave it as it is, so a recent one vouches for nothing.
fn version(stat: &Stat, now: SystemTime) -> u64 {
    let changed = nanoseconds(stat.st_ctime, stat.st_ctime_nsec as i64) as u64;
    let tick = Duration::from_millis(if stat.st_ctime_nsec == 0 { 2000 } else { 20 });
    if SystemTime::UNIX_EPOCH + Duration::from_nanos(changed) + tick > now {
        return 0;
    }
    changed ^ stat.st_ino.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds.saturating_mul(1_000_000_000).saturating_add(fraction)
}
