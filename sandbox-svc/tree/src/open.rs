//! Opens paths one name at a time, so that no symbolic link is followed on the way.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags, open, openat};
use rustix::io::Errno;

use crate::{VOLUMES, is_within};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub fn directory(path: &[u8]) -> Result<OwnedFd, Errno> {
    // The volumes are mount points, which the user cannot replace; the image may link to them.
    let volume = VOLUMES.into_iter().find(|volume| is_within(path, volume.as_bytes()));
    let root = volume.unwrap_or("/");
    let start = open(root, DIRECTORY.difference(OFlags::NOFOLLOW), Mode::empty())?;
    let mut names = path[root.len()..].split(|&byte| byte == b'/').filter(|name| !name.is_empty());
    names.try_fold(start, |parent, name| child(&parent, name))
}

pub fn child(parent: impl AsFd, name: &[u8]) -> Result<OwnedFd, Errno> {
    openat(parent, name, DIRECTORY, Mode::empty())
}

/// Whether the error means that the path was removed or replaced while we were looking at it.
pub fn has_gone(error: Errno) -> bool {
    [Errno::NOENT, Errno::NOTDIR, Errno::LOOP, Errno::NXIO].contains(&error)
}

/// Whether the error is specific to this path, so that retrying would not help. Running out of
/// memory or descriptors is not such an error.
pub fn is_unreadable(error: Errno) -> bool {
    use Errno as E;
    [E::IO, E::ACCESS, E::PERM, E::BADMSG, E::UCLEAN, E::OVERFLOW, E::NAMETOOLONG].contains(&error)
}

/// Keeps the last directory open, since requests come sorted by path.
#[derive(Default)]
pub struct Parents(Option<(Vec<u8>, OwnedFd)>);

impl Parents {
    /// The directory that holds `path`, and the name within it. A volume or `/` is `.` within
    /// itself.
    pub fn of<'a>(&mut self, path: &'a [u8]) -> Result<(BorrowedFd<'_>, &'a [u8]), Errno> {
        let (parent, name) = split(path).ok_or(Errno::INVAL)?;
        let open = match self.0.take() {
            Some(last) if last.0 == parent => last,
            Some((above, open))
                if split(parent).is_some_and(|(at, name)| at == above && name != b".") =>
            {
                (parent.to_vec(), child(&open, split(parent).unwrap_or_default().1)?)
            }
            _ => (parent.to_vec(), directory(parent)?),
        };
        Ok((self.0.insert(open).1.as_fd(), name))
    }
}

fn split(path: &[u8]) -> Option<(&[u8], &[u8])> {
    if path == b"/" || VOLUMES.iter().any(|volume| volume.as_bytes() == path) {
        return Some((path, b"."));
    }
    let mut names = path.strip_prefix(b"/")?.split(|&byte| byte == b'/');
    if names.any(|name| matches!(name, b"" | b"." | b"..")) {
        return None;
    }
    let slash = path.iter().rposition(|&byte| byte == b'/')?;
    Some((&path[..slash.max(1)], &path[slash + 1..]))
}

/// A short path to a name in an open directory, whose own path may be too long for the kernel.
pub fn path_in(directory: BorrowedFd<'_>, name: &[u8]) -> PathBuf {
    PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd())).join(OsStr::from_bytes(name))
}

#[cfg(test)]
mod tests {
    use super::split;

    #[test]
    fn only_normalized_absolute_paths_are_opened() {
        assert_eq!(split(b"/workspace/a/b"), Some((&b"/workspace/a"[..], &b"b"[..])));
        assert_eq!(split(b"/workspace2"), Some((&b"/"[..], &b"workspace2"[..])));
        assert_eq!(split(b"/home/user"), Some((&b"/home/user"[..], &b"."[..])));
        for other in ["/workspace/../etc", "/workspace/", "//etc", "a", ""] {
            assert_eq!(split(other.as_bytes()), None, "{other}");
        }
    }
}
