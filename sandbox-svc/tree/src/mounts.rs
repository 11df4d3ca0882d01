//! What is mounted in the container, and which of it holds the sandbox's files.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::{GUEST_FOLDER, VOLUMES, is_within};

const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];

pub struct Mounts {
    /// The file system type and options of `/`.
    pub root: (String, String),
    /// The directories that an image's `VOLUME` has put on a disk of their own.
    pub image_volumes: Vec<Vec<u8>>,
    /// The paths that are no part of the layer: other mounts, and the guest's folder.
    pub foreign: Vec<Vec<u8>>,
}

pub fn image_volumes() -> io::Result<Vec<Vec<u8>>> {
    Ok(Mounts::read()?.image_volumes)
}

impl Mounts {
    pub fn read() -> io::Result<Self> {
        let own = VOLUMES.map(|volume| fs::canonicalize(volume).unwrap_or_default());
        let own = own.map(|path: PathBuf| path.into_os_string().into_vec());
        let mut mounts = Self {
            root: Default::default(),
            image_volumes: Vec::new(),
            foreign: vec![GUEST_FOLDER.into()],
        };
        // A line is `SOURCE PATH TYPE OPTIONS 0 0`.
        for line in fs::read("/proc/self/mounts")?.split(|&byte| byte == b'\n') {
            let fields = Vec::from_iter(line.split(|&byte| byte == b' '));
            let [_, path, kind, options, ..] = fields[..] else { continue };
            let path = unescape(path);
            if path == b"/" {
                let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
                mounts.root = (text(kind), text(options));
            } else if kind != b"tmpfs"
                && options.starts_with(b"rw")
                && !own.contains(&path)
                && !KERNEL_FOLDERS.iter().any(|folder| is_within(&path, folder.as_bytes()))
                && Path::new(OsStr::from_bytes(&path)).is_dir()
            {
                mounts.image_volumes.push(path);
            } else {
                mounts.foreign.push(path);
            }
        }
        Ok(mounts)
    }

    /// Whether `path` is a mount point or the guest's folder, or holds one.
    pub fn leads_to_one(&self, path: &[u8]) -> bool {
        self.foreign.iter().chain(&self.image_volumes).any(|mount| is_within(mount, path))
    }
}

/// The kernel writes these four bytes in octal.
fn unescape(mut escaped: &[u8]) -> Vec<u8> {
    let mut path = Vec::new();
    while let Some(&first) = escaped.first() {
        let (byte, length) = match escaped.get(..4) {
            Some(br"\040") => (b' ', 4),
            Some(br"\011") => (b'\t', 4),
            Some(br"\012") => (b'\n', 4),
            Some(br"\134") => (b'\\', 4),
            _ => (first, 1),
        };
        path.push(byte);
        escaped = &escaped[length..];
    }
    path
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mount_point_may_have_a_space_or_a_backslash() {
        assert_eq!(super::unescape(br"/my\040data\134040"), br"/my data\040");
    }
}
