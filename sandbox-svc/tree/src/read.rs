//! Lists the tree and reads its files. A path that cannot be read is reported and skipped, and does
//! not fail the others.

use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{FileType, Mode, OFlags, SeekFrom, Stat, fstat, openat, readlinkat, seek};
use rustix::io::{Errno, pread, retry_on_intr};

use crate::open::{Parents, has_gone, is_unreadable};
use crate::walk::{file_clock, walk};
use crate::{
    BLOCK_BYTES, Entry, Kind, MAX_DATA_BYTES, MAX_PATH_BYTES, ROOTS, Replies, Reply,
    describe_error, processes,
};

/// Longer than the kernel gives the holder of a file lease (`F_SETLEASE`) to release it.
const LEASE_TIMEOUT: Duration = Duration::from_secs(60);

pub fn scan(out: &mut Replies<impl Write>) -> io::Result<()> {
    let now = SystemTime::now();
    let mapped = processes::mapped_for_writing();
    let started = file_clock()?;
    let mut missed_some = false;
    for root in ROOTS {
        let gaps = walk(root, |found| {
            if found.path.len() > MAX_PATH_BYTES {
                let cause = format!("the path is longer than {MAX_PATH_BYTES} bytes");
                return out.send(Reply::LeftOut(describe_error(found.path, cause)));
            }
            let Some(mut entry) = describe(found.path, &found.stat, now) else { return Ok(()) };
            if mapped.contains(&found.stat.st_ino) {
                entry.version = 0;
            }
            if entry.kind() == Kind::Link {
                entry.target = match readlinkat(found.parent, found.name, Vec::new()) {
                    Err(error) if has_gone(error) || error == Errno::INVAL => {
                        missed_some = true;
                        return Ok(());
                    }
                    Err(error) => return leave_out(found.path, error, out),
                    Ok(target) => target.into_bytes(),
                };
            }
            out.send(Reply::Entry(entry))
        })?;
        missed_some |= gaps.may_have_missed_some(started);
        gaps.unread.into_iter().try_for_each(|path| out.send(Reply::LeftOut(path)))?;
    }
    if missed_some {
        out.send(Reply::Missed(()))?;
    }
    out.send(Reply::End(()))
}

pub fn file(parents: &mut Parents, path: &[u8], out: &mut Replies<impl Write>) -> io::Result<()> {
    let now = SystemTime::now();
    let file = match open(parents, path) {
        Err(error) if has_gone(error) => return out.send(Reply::End(())),
        Err(error) => return leave_out(path, error, out),
        Ok(file) => file,
    };
    let entry = describe(path, &fstat(&file)?, now);
    let Some(entry) = entry.filter(|entry| entry.kind() == Kind::File) else {
        return out.send(Reply::End(()));
    };
    // A file that is still growing is read up to its size at this moment.
    let size = entry.size;
    let is_sparse = entry.allocated < Some(entry.size);
    out.send(Reply::Entry(entry))?;

    let mut position = 0;
    while position < size {
        let data = if is_sparse { next_data(&file, position, size)? } else { position..size };
        if data.start > position {
            out.send(Reply::Hole(data.start - position))?;
        }
        if data.is_empty() {
            break;
        }
        position = data.start;
        while position < data.end {
            let mut piece = vec![0; (data.end - position).min(MAX_DATA_BYTES as u64) as usize];
            match retry_on_intr(|| pread(&file, &mut piece[..], position)) {
                Ok(0) => return out.send(Reply::End(())),
                Ok(length) => piece.truncate(length),
                Err(error) => return leave_out(path, error, out),
            }
            position += piece.len() as u64;
            out.send(Reply::Data(piece.into()))?;
        }
    }
    out.send(Reply::End(()))
}

fn open(parents: &mut Parents, path: &[u8]) -> Result<OwnedFd, Errno> {
    // Without NONBLOCK, a pipe put in the file's place would block this call forever.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let (parent, name) = parents.of(path)?;
    let started = Instant::now();
    loop {
        match openat(parent, name, flags, Mode::empty()) {
            // A process holds a lease on the file, and the kernel has now told it to release that.
            Err(Errno::WOULDBLOCK) if started.elapsed() < LEASE_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(20));
            }
            opened => return opened,
        }
    }
}

/// The first range of data at or after `position`. If only holes remain, an empty range at the end.
fn next_data(file: &OwnedFd, position: u64, size: u64) -> io::Result<Range<u64>> {
    let start = match seek(file, SeekFrom::Data(position)) {
        Ok(start) => start.clamp(position, size),
        Err(Errno::NXIO) => {
            let end = (fstat(file)?.st_size as u64).clamp(position, size);
            return Ok(end..end);
        }
        // The file system cannot say where holes are.
        Err(_) => return Ok(position..size),
    };
    let end = seek(file, SeekFrom::Hole(start)).unwrap_or(size);
    Ok(start..end.max(start + 1).min(size))
}

/// Reports a path that cannot be read, so that it does not fail the others.
fn leave_out(path: &[u8], error: Errno, out: &mut Replies<impl Write>) -> io::Result<()> {
    if !is_unreadable(error) {
        return Err(error.into());
    }
    out.send(Reply::LeftOut(describe_error(path, error)))
}

/// `None` for sockets, pipes and devices, which mean nothing without their processes.
fn describe(path: &[u8], stat: &Stat, now: SystemTime) -> Option<Entry> {
    let (kind, size, version) = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => (Kind::File, stat.st_size as u64, version(stat, now)),
        FileType::Directory => (Kind::Directory, 0, 0),
        FileType::Symlink => (Kind::Link, 0, 0),
        _ => return None,
    };
    let has_other_names = kind == Kind::File && stat.st_nlink > 1;
    Some(Entry {
        path: path.to_vec(),
        kind: kind.into(),
        mode: stat.st_mode & 0o7777,
        size,
        modified: nanoseconds(stat.st_mtime, stat.st_mtime_nsec as i64),
        target: Vec::new(),
        version,
        allocated: Some((stat.st_blocks as u64).saturating_mul(BLOCK_BYTES)),
        inode: if has_other_names { stat.st_ino ^ stat.st_dev.rotate_left(40) } else { 0 },
    })
}

/// The change time, which no user can set, mixed with the inode. A second write within one tick of
/// the file system's clock would not change it, so a file that changed that recently gets zero.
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
