//! Visits everything under a directory while the user's processes go on changing it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, RawDir, Stat, fstat, statat};
use rustix::io::Errno;

use crate::{MAX_LEFT_OUT, about, at, open};

pub struct Found<'a> {
    pub path: &'a [u8],
    pub parent: BorrowedFd<'a>,
    pub name: &'a [u8],
    pub stat: Stat,
}

/// A directory on the way from the root to where the walk is.
struct Level {
    path_bytes: usize,
    identity: (u64, u64),
    /// The names of the directories in it that are still to be entered.
    unvisited: Vec<Vec<u8>>,
}

/// Calls `visit` for `root` and all below it. What disappears meanwhile is passed over. Returns
/// the first few paths that could not be read, each with the reason.
///
/// It keeps one directory open and moves one step at a time, so no tree is too deep for it.
pub fn walk(
    root: &str,
    mut visit: impl FnMut(Found<'_>) -> io::Result<()>,
) -> io::Result<Vec<String>> {
    let mut unread = Unread::default();
    let mut buffer = vec![MaybeUninit::uninit(); 32 * 1024];
    let mut path = root.as_bytes().to_vec();
    let mut here = match open::directory(&path) {
        Err(error) if open::has_gone(error) => return Ok(Vec::new()),
        opened => opened.map_err(io::Error::from).map_err(at(&path))?,
    };
    let mut levels = vec![list(here.as_fd(), &mut path, &mut buffer, &mut unread, &mut visit)?];
    while let Some(level) = levels.last_mut() {
        if let Some(name) = level.unvisited.pop() {
            enter(&mut path, level.path_bytes, &name);
            if let Some(below) = unread.unless_gone(open::child(&here, &name), &path)? {
                here = below;
                levels.push(list(here.as_fd(), &mut path, &mut buffer, &mut unread, &mut visit)?);
            }
            continue;
        }
        levels.pop();
        while let Some(level) = levels.last() {
            if let Some(above) = climb(&here, level, &path[..level.path_bytes], &mut unread)? {
                here = above;
                break;
            }
            levels.pop();
        }
    }
    Ok(unread.0)
}

/// Visits a directory and all in it but other directories.
fn list(
    parent: BorrowedFd<'_>,
    path: &mut Vec<u8>,
    buffer: &mut [MaybeUninit<u8>],
    unread: &mut Unread,
    visit: &mut impl FnMut(Found<'_>) -> io::Result<()>,
) -> io::Result<Level> {
    let stat = fstat(parent)?;
    let mut level =
        Level { path_bytes: path.len(), identity: identity(&stat), unvisited: Vec::new() };
    visit(Found { path, parent, name: b".", stat })?;

    let mut children = RawDir::new(parent, buffer);
    while let Some(child) = children.next() {
        let Some(child) = unread.unless_gone(child, &path[..level.path_bytes])? else { break };
        let name = child.file_name().to_bytes();
        if matches!(name, b"." | b"..") {
            continue;
        }
        enter(path, level.path_bytes, name);
        let stat = statat(parent, child.file_name(), AtFlags::SYMLINK_NOFOLLOW);
        let Some(stat) = unread.unless_gone(stat, path)? else { continue };
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => level.unvisited.push(name.to_vec()),
            _ => visit(Found { path, parent, name, stat })?,
        }
    }
    Ok(level)
}

/// Opens `level` again. If `here` has been moved, `..` is somewhere else, so it goes by path.
fn climb(
    here: &OwnedFd,
    level: &Level,
    path: &[u8],
    unread: &mut Unread,
) -> io::Result<Option<OwnedFd>> {
    match open::child(here, b"..") {
        Ok(above) if fstat(&above).is_ok_and(|stat| identity(&stat) == level.identity) => {
            Ok(Some(above))
        }
        _ => unread.unless_gone(open::directory(path), path),
    }
}

fn enter(path: &mut Vec<u8>, parent_bytes: usize, name: &[u8]) {
    path.truncate(parent_bytes);
    path.push(b'/');
    path.extend_from_slice(name);
}

fn identity(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}

#[derive(Default)]
struct Unread(Vec<String>);

impl Unread {
    fn unless_gone<T>(&mut self, result: Result<T, Errno>, path: &[u8]) -> io::Result<Option<T>> {
        match result {
            Err(error) if open::has_gone(error) => Ok(None),
            Err(error) if open::is_unreadable(error) => {
                if self.0.len() < MAX_LEFT_OUT {
                    self.0.push(about(path, error));
                }
                Ok(None)
            }
            result => result.map(Some).map_err(io::Error::from).map_err(at(path)),
        }
    }
}
