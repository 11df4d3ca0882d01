//! Lists the tree and reads its files. A path that cannot be read is reported and skipped, and does
//! not fail the others.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::{FileType, Mode, OFlags, Stat, fstat, openat, readlinkat};
use rustix::io::{Errno, pread, retry_on_intr};

use crate::holes::{next_data, split_zeros};
use crate::layer::Status;
use crate::open::{Parents, has_gone, is_unreadable, path_in};
use crate::walk::{Found, Time, change_time, file_clock, nanoseconds, now, walk};
use crate::{
    BLOCK_BYTES, Entry, Kind, Layer, MAX_DATA_BYTES, MAX_PATH_BYTES, Owner, Replies, Reply, Scan,
    VOLUMES, attributes, describe_error, image_volumes, is_in_volumes, processes,
};

/// Longer than the kernel gives the holder of a file lease (`F_SETLEASE`) to release it.
const LEASE_TIMEOUT: Duration = Duration::from_secs(60);

pub fn scan(
    layer: &Layer,
    user: Owner,
    request: &Scan,
    out: &mut Replies<impl Write>,
) -> io::Result<()> {
    let now = now();
    let mapped = processes::mapped_for_writing();
    let started = file_clock()?;
    let mut missed_some = false;
    let mut report = |found: Found<'_>, status| {
        if found.path.len() > MAX_PATH_BYTES {
            let cause = format!("the path is longer than {MAX_PATH_BYTES} bytes");
            return out.send(Reply::LeftOut(describe_error(found.path, cause)));
        }
        if status == Status::Inherited {
            let kind = Kind::Inherited.into();
            return out.send(Reply::Entry(Entry {
                path: found.path.into(),
                kind,
                ..Entry::default()
            }));
        }
        let Some(mut entry) = describe(found.path, &found.stat, user, now) else { return Ok(()) };
        entry.was_empty = status == Status::Filled;
        if mapped.contains(&found.stat.st_ino) {
            entry.version = 0;
        }
        match complete(&mut entry, &found) {
            Ok(()) => out.send(Reply::Entry(entry)),
            Err(error) if has_gone(error) || error == Errno::INVAL => {
                missed_some = true;
                Ok(())
            }
            Err(error) => leave_out(found.path, error, out),
        }
    };
    let mut all_gaps = vec![layer.walk(request.whole.as_deref(), &mut report)?];
    let mut volumes = Vec::from(VOLUMES.map(Vec::from));
    if request.skip_volumes {
        volumes = image_volumes()?;
        volumes.retain(|nested| is_in_volumes(nested));
    }
    for volume in volumes {
        all_gaps.push(walk(&volume, (), |_, ()| true, |found, ()| report(found, Status::Changed))?);
    }
    for gaps in all_gaps {
        missed_some |= gaps.may_have_missed_some(started);
        gaps.unread.into_iter().try_for_each(|path| out.send(Reply::LeftOut(path)))?;
    }
    if missed_some {
        out.send(Reply::Missed(()))?;
    }
    out.send(Reply::End(()))
}

/// Adds what a scan needs beyond `stat`.
fn complete(entry: &mut Entry, found: &Found<'_>) -> Result<(), Errno> {
    match entry.kind() {
        Kind::Link => entry.target = readlinkat(found.parent, found.name, Vec::new())?.into_bytes(),
        Kind::Directory => entry.attributes = attributes::read(found.parent)?,
        Kind::Pipe => {
            entry.attributes = attributes::read_unopened(&path_in(found.parent, found.name))?;
        }
        Kind::File | Kind::Inherited => {}
    }
    Ok(())
}

pub fn file(
    parents: &mut Parents,
    user: Owner,
    path: &[u8],
    out: &mut Replies<impl Write>,
) -> io::Result<()> {
    let now = now();
    let file = match open(parents, path) {
        Err(error) if has_gone(error) => return out.send(Reply::End(())),
        Err(error) => return leave_out(path, error, out),
        Ok(file) => file,
    };
    let entry = describe(path, &fstat(&file)?, user, now);
    let Some(mut entry) = entry.filter(|entry| entry.kind() == Kind::File) else {
        return out.send(Reply::End(()));
    };
    entry.attributes = match attributes::read(file.as_fd()) {
        Err(error) => return leave_out(path, error, out),
        Ok(attributes) => attributes,
    };
    // A file that is still growing is read up to its size at this moment.
    let size = entry.size;
    let is_sparse = entry.allocated < Some(size);
    // A small file may be stored in its inode.
    let is_all_hole = entry.allocated == Some(0) && size > MAX_DATA_BYTES as u64;
    out.send(Reply::Entry(entry))?;

    let mut content = Content { out, hole: 0 };
    let mut position = 0;
    while position < size {
        let mut data = if is_sparse { next_data(&file, position, size)? } else { position..size };
        let hides_holes = is_sparse && data == (0..size);
        if hides_holes && is_all_hole {
            data = size..size;
        }
        content.hole += data.start - position;
        if data.is_empty() {
            break;
        }
        position = data.start;
        while position < data.end {
            let mut piece = vec![0; (data.end - position).min(MAX_DATA_BYTES as u64) as usize];
            match retry_on_intr(|| pread(&file, &mut piece[..], position)) {
                Ok(0) => return content.end(),
                Ok(length) => piece.truncate(length),
                Err(error) => return leave_out(path, error, content.out),
            }
            position += piece.len() as u64;
            if hides_holes {
                content.send_without_zeros(&piece)?;
            } else {
                content.send(piece)?;
            }
        }
    }
    content.end()
}

/// Sends a file's content, with adjacent holes joined.
struct Content<'a, W: Write> {
    out: &'a mut Replies<W>,
    /// The length of the hole that is still to be sent.
    hole: u64,
}

impl<W: Write> Content<'_, W> {
    fn send(&mut self, data: Vec<u8>) -> io::Result<()> {
        self.send_hole()?;
        self.out.send(Reply::Data(data.into()))
    }

    fn send_without_zeros(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let (zeros, others, rest) = split_zeros(data);
            self.hole += zeros as u64;
            if !others.is_empty() {
                self.send(others.into())?;
            }
            data = rest;
        }
        Ok(())
    }

    fn send_hole(&mut self) -> io::Result<()> {
        match std::mem::take(&mut self.hole) {
            0 => Ok(()),
            length => self.out.send(Reply::Hole(length)),
        }
    }

    fn end(mut self) -> io::Result<()> {
        self.send_hole()?;
        self.out.send(Reply::End(()))
    }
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

/// Reports a path that cannot be read, so that it does not fail the others.
fn leave_out(path: &[u8], error: Errno, out: &mut Replies<impl Write>) -> io::Result<()> {
    if !is_unreadable(error) {
        return Err(error.into());
    }
    out.send(Reply::LeftOut(describe_error(path, error)))
}

/// `None` for sockets and devices, which mean nothing without their processes.
fn describe(path: &[u8], stat: &Stat, user: Owner, now: Time) -> Option<Entry> {
    let (kind, size, version) = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => (Kind::File, stat.st_size as u64, version(stat, now)),
        FileType::Directory => (Kind::Directory, 0, 0),
        FileType::Symlink => (Kind::Link, 0, 0),
        FileType::Fifo => (Kind::Pipe, 0, 0),
        _ => return None,
    };
    let owner = Owner { uid: stat.st_uid, gid: stat.st_gid };
    let has_other_names = kind == Kind::File && stat.st_nlink > 1;
    Some(Entry {
        path: path.to_vec(),
        kind: kind.into(),
        mode: stat.st_mode & 0o7777,
        size,
        modified: nanoseconds(stat.st_mtime, stat.st_mtime_nsec as i64),
        version,
        allocated: Some((stat.st_blocks as u64).saturating_mul(BLOCK_BYTES)),
        inode: if has_other_names { stat.st_ino ^ stat.st_dev.rotate_left(40) } else { 0 },
        owner: (owner != user || !is_in_volumes(path)).then_some(owner),
        ..Entry::default()
    })
}

/// The change time, which no user can set, mixed with the inode. A second write within one tick of
/// the file system's clock would not change it, so a file that changed that recently gets zero.
fn version(stat: &Stat, now: Time) -> u64 {
    let changed = change_time(stat);
    let tick = Duration::from_millis(if stat.st_ctime_nsec == 0 { 2000 } else { 20 });
    if changed.saturating_add(tick.as_nanos() as Time) > now {
        return 0;
    }
    changed as u64 ^ stat.st_ino.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
