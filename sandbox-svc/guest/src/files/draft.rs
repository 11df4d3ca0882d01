//! Atomic file writes. New content goes to a file with no name, which takes the target's name only
//! when it is complete. So a broken stream or a full disk leaves the old file intact, and neither a
//! snapshot nor a kill exposes a partial one.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::libc::{EISDIR, EOPNOTSUPP, O_TMPFILE};
use nix::unistd::linkat;

const MAX_NAME_BYTES: usize = 255;
/// Anything longer after a dot is not treated as an extension.
const MAX_EXTENSION_BYTES: usize = 32;

/// Content that is not yet in place. It has a temporary name beside its target, and any file with
/// that name is removed on drop.
pub struct Draft {
    path: PathBuf,
    target: PathBuf,
    /// The content, if it has no name yet.
    unnamed: Option<File>,
}

impl Draft {
    /// Picks a temporary name, and creates nothing yet.
    pub fn of(target: PathBuf) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        loop {
            let name = format!(".berth-{}.part", NEXT.fetch_add(1, Ordering::Relaxed));
            let path = target.with_file_name(name);
            if path.symlink_metadata().is_err() {
                return Self { path, target, unnamed: None };
            }
        }
    }

    /// Creates an empty file. It gets the temporary name at once only if the file system lacks
    /// `O_TMPFILE`.
    pub fn create(target: PathBuf) -> io::Result<(Self, File)> {
        let mut draft = Self::of(target);
        let folder = draft.path.parent().unwrap_or(&draft.path);
        let file = match File::options().write(true).custom_flags(O_TMPFILE).open(folder) {
            Ok(file) => draft.unnamed.insert(file).try_clone()?,
            Err(error) if matches!(error.raw_os_error(), Some(EOPNOTSUPP | EISDIR)) => {
                File::create_new(&draft.path)?
            }
            Err(error) => return Err(error),
        };
        Ok((draft, file))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn target(&self) -> &Path {
        &self.target
    }

    pub fn replace_target(&self) -> io::Result<()> {
        if self.unnamed.is_some() {
            self.link_as(&self.path)?;
        }
        fs::rename(&self.path, &self.target)
    }

    /// Takes the target's name, or the first numbered one that is free. Returns the path.
    pub fn add_beside_target(&self) -> io::Result<PathBuf> {
        let name = self.target.file_name().unwrap_or_default().to_string_lossy();
        let mut path = self.target.clone();
        let mut number = 1;
        loop {
            // Unlike a rename, a link fails if the name is taken, so two writers cannot both win.
            match self.link_as(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
                linked => return linked.map(|()| path),
            }
            path.set_file_name(numbered(&name, number));
        }
    }

    fn link_as(&self, path: &Path) -> io::Result<()> {
        let Some(file) = &self.unnamed else { return fs::hard_link(&self.path, path) };
        // Linking the descriptor directly would need a capability.
        let source = format!("/proc/self/fd/{}", file.as_raw_fd());
        Ok(linkat(AT_FDCWD, source.as_str(), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn numbered(name: &str, number: u64) -> String {
    let mut dots = name.match_indices('.').map(|(at, _)| at);
    let dot = dots.find(|&at| at > 0 && name.len() - at <= MAX_EXTENSION_BYTES);
    let (stem, extension) = name.split_at(dot.unwrap_or(name.len()));
    let ending = format!("-{number}{extension}");
    format!("{}{ending}", &stem[..stem.floor_char_boundary(MAX_NAME_BYTES - ending.len())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_numbered_name_keeps_its_extension_and_fits() {
        let names = ["a.csv", "a.tar.gz", ".env", "Makefile"].map(|name| numbered(name, 2));
        assert_eq!(names, ["a-2.csv", "a-2.tar.gz", ".env-2", "Makefile-2"]);
        assert_eq!(numbered(&("é".repeat(125) + ".json"), 2), "é".repeat(124) + "-2.json");
    }
}
