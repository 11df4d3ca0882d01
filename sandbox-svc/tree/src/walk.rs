//! Visits everything under a directory while the user's processes go on changing it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{AtFlags, FileType, RawDir, Stat, fstat, statat};

use crate::{MAX_PATH_BYTES, at, open};

pub struct Found<'a> {
    pub path: &'a [u8],
    pub parent: BorrowedFd<'a>,
    pub name: &'a [u8],
    pub stat: Stat,
}

/// Calls `visit` for `root` and all below it. What disappears meanwhile is left out.
pub fn walk(root: &str, mut visit: impl FnMut(Found<'_>) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![MaybeUninit::uninit(); 32 * 1024];
    let mut pending = vec![root.as_bytes().to_vec()];
    while let Some(mut path) = pending.pop() {
        let directory = match open::directory(&path) {
            Err(error) if open::has_gone(error) => continue,
            opened => opened.map_err(io::Error::from).map_err(at(&path))?,
        };
        let parent = directory.as_fd();
        visit(Found { path: &path, parent, name: b".", stat: fstat(parent)? })?;

        path.push(b'/');
        let prefix = path.len();
        let mut children = RawDir::new(parent, &mut buffer);
        while let Some(child) = children.next() {
            let child = match child {
                Err(error) if open::has_gone(error) => break,
                child => child?,
            };
            let name = child.file_name().to_bytes();
            if matches!(name, b"." | b"..") {
                continue;
            }
            path.truncate(prefix);
            path.extend_from_slice(name);
            if path.len() > MAX_PATH_BYTES {
                return Err(at(&path)(open::too_long()));
            }
            let stat = match statat(parent, child.file_name(), AtFlags::SYMLINK_NOFOLLOW) {
                Err(error) if open::has_gone(error) => continue,
                stat => stat.map_err(io::Error::from).map_err(at(&path))?,
            };
            match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory => pending.push(path.clone()),
                _ => visit(Found { path: &path, parent, name, stat })?,
            }
        }
    }
    Ok(())
}
