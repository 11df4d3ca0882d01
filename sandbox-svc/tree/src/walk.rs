//! Visits everything under a directory while the user's processes may be changing it, and detects
//! whether such a change could have hidden a file from the walk.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, FileType, RawDir, Stat, fstat, statat};
use rustix::io::Errno;

use crate::{MAX_LEFT_OUT, at, describe_error, open};

/// The longest step of the clock that stamps files.
const MAX_TICK: Duration = Duration::from_millis(10);

pub struct Found<'a> {
    pub path: &'a [u8],
    pub parent: BorrowedFd<'a>,
    pub name: &'a [u8],
    pub stat: Stat,
}

/// A directory on the way from the root to where the walk is.
struct Level<S> {
    /// What `visit` returned for it.
    state: S,
    path_bytes: usize,
    identity: (u64, u64),
    /// The names of the directories in it that are still to be entered.
    unvisited: Vec<Vec<u8>>,
}

/// Calls `visit` for `root` and everything below it. Entries that disappear meanwhile are skipped.
///
/// A directory that `enters` accepts is visited once it is open, under the name `.`, and what
/// `visit` returns for it is passed along with each of its entries.
///
/// It keeps one directory open and moves one level at a time, so no tree is too deep for it.
pub fn walk<S: Copy>(
    root: impl AsRef<[u8]>,
    top: S,
    enters: impl Fn(&Found<'_>, S) -> bool,
    mut visit: impl FnMut(Found<'_>, S) -> io::Result<S>,
) -> io::Result<Gaps> {
    let mut gaps = Gaps::default();
    let mut buffer = vec![MaybeUninit::uninit(); 32 * 1024];
    let mut path = root.as_ref().to_vec();
    let mut here = match open::directory(&path) {
        Err(error) if open::has_gone(error) => return Ok(gaps),
        opened => opened.map_err(io::Error::from).map_err(at(&path))?,
    };
    let mut list = |here: &OwnedFd, path: &mut Vec<u8>, gaps: &mut Gaps, above: S| {
        list(here.as_fd(), path, &mut buffer, gaps, above, &enters, &mut visit)
    };
    let mut levels = vec![list(&here, &mut path, &mut gaps, top)?];
    while let Some(level) = levels.last_mut() {
        if let Some(name) = level.unvisited.pop() {
            enter(&mut path, level.path_bytes, &name);
            if let Some(below) = gaps.unless_gone(open::child(&here, &name), &path)? {
                here = below;
                let above = level.state;
                levels.push(list(&here, &mut path, &mut gaps, above)?);
            }
            continue;
        }
        levels.pop();
        while let Some(level) = levels.last() {
            if let Some(above) = climb(&here, level, &path[..level.path_bytes], &mut gaps)? {
                here = above;
                break;
            }
            levels.pop();
        }
    }
    Ok(gaps)
}

/// Visits a directory and everything in it, except the subdirectories that are to be entered.
fn list<S: Copy>(
    parent: BorrowedFd<'_>,
    path: &mut Vec<u8>,
    buffer: &mut [MaybeUninit<u8>],
    gaps: &mut Gaps,
    above: S,
    enters: &impl Fn(&Found<'_>, S) -> bool,
    visit: &mut impl FnMut(Found<'_>, S) -> io::Result<S>,
) -> io::Result<Level<S>> {
    let stat = fstat(parent)?;
    let state = visit(Found { path, parent, name: b".", stat }, above)?;
    let mut level =
        Level { state, path_bytes: path.len(), identity: identity(&stat), unvisited: Vec::new() };

    let mut children = RawDir::new(parent, buffer);
    while let Some(child) = children.next() {
        let Some(child) = gaps.unless_gone(child, &path[..level.path_bytes])? else { break };
        let name = child.file_name().to_bytes();
        if matches!(name, b"." | b"..") {
            continue;
        }
        enter(path, level.path_bytes, name);
        let stat = statat(parent, child.file_name(), AtFlags::SYMLINK_NOFOLLOW);
        let Some(stat) = gaps.unless_gone(stat, path)? else { continue };
        let found = Found { path, parent, name, stat };
        if FileType::from_raw_mode(stat.st_mode).is_dir() && enters(&found, state) {
            level.unvisited.push(name.to_vec());
        } else {
            visit(found, state)?;
        }
    }
    gaps.record_listed(&fstat(parent)?);
    Ok(level)
}

/// Reopens `level`. If `here` has been moved then `..` is another directory, so the path is used
/// instead.
fn climb<S>(
    here: &OwnedFd,
    level: &Level<S>,
    path: &[u8],
    gaps: &mut Gaps,
) -> io::Result<Option<OwnedFd>> {
    match open::child(here, b"..") {
        Ok(above) if fstat(&above).is_ok_and(|stat| identity(&stat) == level.identity) => {
            Ok(Some(above))
        }
        _ => gaps.unless_gone(open::directory(path), path),
    }
}

fn enter(path: &mut Vec<u8>, parent_bytes: usize, name: &[u8]) {
    path.truncate(parent_bytes);
    if path != b"/" {
        path.push(b'/');
    }
    path.extend_from_slice(name);
}

fn identity(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}

/// Nanoseconds since 1970.
pub type Time = i64;

pub fn nanoseconds(seconds: i64, fraction: i64) -> Time {
    seconds.saturating_mul(1_000_000_000).saturating_add(fraction)
}

pub fn change_time(stat: &Stat) -> Time {
    nanoseconds(stat.st_ctime, stat.st_ctime_nsec as i64)
}

/// The current time by the clock that stamps files, which lags the system clock by up to a tick.
pub fn file_clock() -> io::Result<Time> {
    // A new pipe is stamped by the same clock. The lower bound is for kernels that give pipes no
    // time.
    Ok(change_time(&fstat(io::pipe()?.0)?).max(now() - MAX_TICK.as_nanos() as Time))
}

pub fn now() -> Time {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as Time
}

/// What a walk did not see.
#[derive(Default)]
pub struct Gaps {
    /// The first few paths that could not be read, each with the reason.
    pub unread: Vec<String>,
    some_disappeared: bool,
    /// The latest change to a directory, as seen just after listing each.
    last_change: Time,
}

impl Gaps {
    /// Whether a file may have been missed. A move from an unvisited directory into a visited one
    /// shows only in the first directory's change time.
    pub fn may_have_missed_some(&self, started: Time) -> bool {
        self.some_disappeared || self.last_change >= started
    }

    fn record_listed(&mut self, directory: &Stat) {
        // After the clock has been set back, old changes lie in the future.
        if change_time(directory) <= now() {
            self.last_change = self.last_change.max(change_time(directory));
        }
    }

    fn unless_gone<T>(&mut self, result: Result<T, Errno>, path: &[u8]) -> io::Result<Option<T>> {
        match result {
            Err(error) if open::has_gone(error) => {
                self.some_disappeared = true;
                Ok(None)
            }
            Err(error) if open::is_unreadable(error) => {
                if self.unread.len() < MAX_LEFT_OUT {
                    self.unread.push(describe_error(path, error));
                }
                Ok(None)
            }
            result => result.map(Some).map_err(io::Error::from).map_err(at(path)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Walks the folders `a` and `b`, which each hold a folder `sub`. On reaching the first `sub`,
    /// does the rename that `choose` returns when given the visited folder's name and the other's.
    fn notices(test: &str, choose: impl Fn(&str, &str) -> Option<[String; 2]>) -> bool {
        let name = format!("berth-walk-{}-{test}", std::process::id());
        let root = std::env::temp_dir().canonicalize().unwrap().join(name);
        for folder in ["a/sub", "b/sub"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        let made = change_time(&rustix::fs::stat(root.join("b")).unwrap());
        let mut clock = std::iter::repeat_with(|| file_clock().unwrap());
        let started = clock.find(|now| *now > made).unwrap();
        let mut is_first = true;
        let gaps = walk(
            root.to_str().unwrap(),
            (),
            |_, ()| true,
            |found, ()| {
                if found.path.ends_with(b"/sub") && std::mem::take(&mut is_first) {
                    let (done, pending) =
                        if found.path.ends_with(b"a/sub") { ("a", "b") } else { ("b", "a") };
                    if let Some([from, to]) = choose(done, pending) {
                        fs::rename(root.join(from), root.join(to))?;
                    }
                }
                Ok(())
            },
        );
        fs::remove_dir_all(root).unwrap();
        gaps.unwrap().may_have_missed_some(started)
    }

    #[test]
    fn a_folder_that_is_moved_during_the_walk_is_noticed() {
        assert!(!notices("still", |_, _| None));
        assert!(notices("renamed", |_, pending| Some([pending.into(), "c".into()])));
        assert!(notices("moved", |done, pending| Some([
            format!("{pending}/sub"),
            format!("{done}/new")
        ])));
    }
}
