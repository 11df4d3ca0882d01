//! Finds what has changed in a container since its image, from inside and with no privileges.
//!
//! Every change to a file sets its change time, which no user can set back. So a file is the
//! image's unless that time is after the container was prepared. A deletion changes the directory,
//! and a changed directory is listed with all of its names.
//!
//! On an overlay file system the first change below a directory copies that directory into the
//! container's layer, which gives it a new change time too. The walk therefore skips any directory
//! with an old one, and its cost does not depend on the size of the image. On other file systems it
//! visits every file.
//!
//! A directory that is renamed keeps its files' times. Overlays usually refuse to rename the
//! image's directories, and `mv` then copies them. Where that is not so, the image's directories
//! are recorded at the start, and one that is found at another path is listed in full.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::RwLock;
use std::time::Duration;
use std::{fs, io};

use prost::Message;
use rustix::fs::{AtFlags, FileType, StatxFlags, statx};

use crate::mounts::Mounts;
use crate::walk::{Found, Gaps, Time, change_time, nanoseconds, now, walk};
use crate::{GUEST_FOLDER, TEMPORARY_FOLDERS, VOLUMES, attributes, is_within};

const STATE_FILE: &str = "image";
const MAX_STATE_BYTES: u64 = 64 << 20;
const TEMPORARY_MODE: u32 = 0o1777;
/// The engine writes here before the guest starts, so this folder's change time says nothing.
const ENGINE_FOLDER: &[u8] = b"/etc";

pub struct Layer {
    root: String,
    state: RwLock<State>,
}

/// How the container was before any of the user's programs ran. It is kept in a file for the
/// container's later boots. By default everything counts as changed.
#[derive(Clone, Message)]
struct State {
    /// When the guest began to prepare the container.
    #[prost(int64, tag = "1")]
    started: Time,
    /// When it had finished. Every container is prepared, so that is not a change.
    #[prost(int64, tag = "2")]
    prepared: Time,
    #[prost(bool, tag = "3")]
    is_overlay: bool,
    /// The sorted fingerprints of the image's directories, or none if they cannot be renamed.
    #[prost(fixed64, repeated, tag = "4")]
    directories: Vec<u64>,
    /// The temporary folders that are empty in the image.
    #[prost(bytes, repeated, tag = "5")]
    empty_folders: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Changed,
    /// A changed temporary folder that is empty in the image.
    Filled,
    Inherited,
}

/// Which of a directory's entries are reported.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    /// All, as changed.
    Whole,
    /// All, as changed or inherited.
    Names,
    Changes,
}

impl Layer {
    /// Runs `prepare` in a new container. Whatever changes after that is the user's.
    pub fn begin<T>(prepare: impl FnOnce() -> T) -> io::Result<(Self, T)> {
        let (kind, options) = Mounts::read()?.root;
        let is_fuse = kind == "fuse.fuse-overlayfs";
        let is_overlay = is_fuse || kind == "overlay";
        let moves_directories = !is_fuse && (!is_overlay || has_redirects(&options));
        let prepare = || {
            let prepared = prepare();
            // Have the overlay copy these now. Otherwise the first temporary file would change `/`.
            for folder in TEMPORARY_FOLDERS {
                let _ = fs::metadata(folder)
                    .and_then(|it| fs::set_permissions(folder, it.permissions()));
            }
            prepared
        };
        Self::begin_at("/", is_overlay, moves_directories, prepare)
    }

    fn begin_at<T>(
        root: &str,
        is_overlay: bool,
        moves_directories: bool,
        prepare: impl FnOnce() -> T,
    ) -> io::Result<(Self, T)> {
        let layer = Self { root: root.into(), state: RwLock::default() };
        let started = layer.touch()?;
        let prepared = prepare();
        let mut state = State { started, is_overlay, ..State::default() };
        if moves_directories {
            state.directories = layer.directories()?;
        }
        let empty = TEMPORARY_FOLDERS.into_iter().filter(|path| is_empty_and_temporary(path));
        state.empty_folders = empty.map(Vec::from).collect();
        // Wait for the clock's next tick, so that no later change has the time of an earlier one.
        let last_tick = layer.touch()?;
        state.prepared = layer.touch()?;
        while state.prepared == last_tick {
            std::thread::sleep(Duration::from_millis(1));
            state.prepared = layer.touch()?;
        }
        fs::write(layer.state_path(), state.encode_to_vec())?;
        Ok((Self { state: RwLock::new(state), ..layer }, prepared))
    }

    /// Continues in a container that has run before. If root has damaged the state, the whole image
    /// counts as changed, which loses nothing.
    pub fn resume() -> Self {
        let layer = Self { root: "/".into(), state: RwLock::default() };
        let path = layer.state_path();
        let is_plain = |file: fs::Metadata| file.is_file() && file.len() <= MAX_STATE_BYTES;
        let stored = if fs::symlink_metadata(&path).is_ok_and(is_plain) {
            fs::read(path).unwrap_or_default()
        } else {
            Vec::new()
        };
        Self { state: RwLock::new(State::decode(&stored[..]).unwrap_or_default()), ..layer }
    }

    /// Must be called at least once a second. If the clock has been set back to before the
    /// container began, changes would otherwise pass for the image's files.
    pub fn follow_clock(&self) {
        let now = now();
        if self.state.try_read().is_ok_and(|state| state.prepared > now)
            && let Ok(mut state) = self.state.try_write()
        {
            state.prepared = now - nanoseconds(2, 0);
            state.started = state.started.min(state.prepared);
        }
    }

    /// Visits what has changed, and the other names in each directory that has. Everything in
    /// `whole` counts as changed.
    pub(crate) fn walk(
        &self,
        whole: Option<&[u8]>,
        mut visit: impl FnMut(Found<'_>, Status) -> io::Result<()>,
    ) -> io::Result<Gaps> {
        let state = self.state.read().map_err(|_| io::ErrorKind::Other)?;
        let mounts = Mounts::read()?;
        let is_foreign = |path: &[u8]| mounts.foreign.iter().any(|mount| mount == path);
        let is_whole = |found: &Found<'_>| {
            whole == Some(found.path)
                || mounts.image_volumes.iter().any(|mount| mount == found.path)
                || (found.path != self.root.as_bytes() && state.has_moved(found))
        };
        let enters = |found: &Found<'_>, parent: Scope| {
            !is_foreign(found.path)
                && (parent == Scope::Whole
                    || !state.is_overlay
                    || found.path == ENGINE_FOLDER
                    || mounts.leads_to_one(found.path)
                    || whole.is_some_and(|whole| is_within(whole, found.path))
                    || is_whole(found)
                    || change_time(&found.stat) >= state.started
                    || uncached_change_time(found) >= state.started)
        };
        walk(&self.root, Scope::Changes, enters, |mut found, parent| {
            if VOLUMES.iter().any(|volume| volume.as_bytes() == found.path) {
                return Ok(parent);
            }
            let is_entered = found.name == b".";
            if is_entered && change_time(&found.stat) < state.prepared {
                uncached_change_time(&found);
                found.stat = rustix::fs::fstat(found.parent)?;
            }
            let is_directory = FileType::from_raw_mode(found.stat.st_mode).is_dir();
            let was_empty = is_entered && state.empty_folders.iter().any(|it| it == found.path);
            let scope = if is_foreign(found.path) || (is_directory && !is_entered) {
                Scope::Changes
            } else if parent == Scope::Whole || (is_entered && is_whole(&found)) {
                Scope::Whole
            } else if change_time(&found.stat) < state.prepared || (was_empty && is_unused(&found))
            {
                Scope::Changes
            } else {
                Scope::Names
            };
            if scope != Scope::Changes {
                visit(found, if was_empty { Status::Filled } else { Status::Changed })?;
            } else if parent != Scope::Changes {
                visit(found, Status::Inherited)?;
            }
            Ok(scope)
        })
    }

    fn directories(&self) -> io::Result<Vec<u64>> {
        let Mounts { foreign, .. } = Mounts::read()?;
        let mut directories = Vec::new();
        let enters = |found: &Found<'_>, ()| foreign.iter().all(|mount| mount != found.path);
        walk(&self.root, (), enters, |found, ()| {
            directories.extend((found.name == b".").then(|| fingerprint(&found)));
            Ok(())
        })?;
        directories.sort_unstable();
        Ok(directories)
    }

    /// Reads the clock that stamps the layer's files, by changing one.
    fn touch(&self) -> io::Result<Time> {
        let path = self.state_path();
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(&path, [0])?;
        Ok(change_time(&rustix::fs::stat(&path)?))
    }

    fn state_path(&self) -> std::path::PathBuf {
        Path::new(&self.root).join(&GUEST_FOLDER[1..]).join(STATE_FILE)
    }
}

impl State {
    fn has_moved(&self, directory: &Found<'_>) -> bool {
        !self.directories.is_empty()
            && self.directories.binary_search(&fingerprint(directory)).is_err()
    }
}

/// A newer guest may hash differently. Every directory then seems to have moved, which is safe.
fn fingerprint(directory: &Found<'_>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (directory.path, directory.stat.st_ino).hash(&mut hasher);
    hasher.finish()
}

/// Whether the kernel's overlay can rename a directory of the image. If in doubt, it can.
fn has_redirects(options: &str) -> bool {
    match options.split(',').find_map(|option| option.strip_prefix("redirect_dir=")) {
        Some(mode) => mode == "on",
        None => fs::read("/sys/module/overlay/parameters/redirect_dir")
            .map_or(true, |default| !default.starts_with(b"N")),
    }
}

/// The kernel does not see fuse-overlayfs copy a directory, and keeps its old times until asked to
/// fetch them again.
fn uncached_change_time(directory: &Found<'_>) -> Time {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC;
    let fetched = statx(directory.parent, directory.name, flags, StatxFlags::CTIME);
    fetched.map_or(Time::MAX, |it| nanoseconds(it.stx_ctime.tv_sec, it.stx_ctime.tv_nsec.into()))
}

/// Whether a temporary folder is back to how the image has it.
fn is_unused(folder: &Found<'_>) -> bool {
    str::from_utf8(folder.path).is_ok_and(is_empty_and_temporary)
        && attributes::read(folder.parent).is_ok_and(|attributes| attributes.is_empty())
}

fn is_empty_and_temporary(path: &str) -> bool {
    let is_temporary = |it: fs::Metadata| {
        it.is_dir() && (it.mode() & 0o7777, it.uid(), it.gid()) == (TEMPORARY_MODE, 0, 0)
    };
    fs::symlink_metadata(path).is_ok_and(is_temporary)
        && fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `script` on an image in an ordinary directory, and lists the changes. An inherited name
    /// is in parentheses.
    fn changes(test: &str, script: &str) -> String {
        let name = format!("berth-layer-{}-{test}", std::process::id());
        let root = std::env::temp_dir().canonicalize().unwrap().join(name);
        let sh = |script: &str| {
            let mut command = std::process::Command::new("sh");
            assert!(command.args(["-ec", script]).current_dir(&root).status().unwrap().success());
        };
        fs::create_dir(&root).unwrap();
        let prepare = || sh("mkdir -p a/b/c d; touch a/one a/b/two a/b/c/three");
        let (layer, ()) = Layer::begin_at(root.to_str().unwrap(), false, true, prepare).unwrap();
        sh(script);
        let mut listed = Vec::new();
        let visit = |found: Found<'_>, status| {
            let path = String::from_utf8_lossy(&found.path[root.as_os_str().len()..]);
            listed.push((path.into_owned(), status == Status::Inherited));
            Ok(())
        };
        layer.walk(None, visit).unwrap();
        fs::remove_dir_all(root).unwrap();
        listed.retain(|(path, _)| !path.starts_with(GUEST_FOLDER));
        listed.sort();
        let show = |(path, is_inherited)| if is_inherited { format!("({path})") } else { path };
        Vec::from_iter(listed.into_iter().map(show)).join(" ")
    }

    #[test]
    fn only_changes_and_their_neighbours_are_listed() {
        assert_eq!(changes("none", "cat a/one"), "");
        assert_eq!(changes("backdated", "echo >a/b/two; touch -d 2001-01-01 a/b/two"), "/a/b/two");
        assert_eq!(changes("deleted", "rm a/b/two"), "/a/b (/a/b/c)");
    }

    #[test]
    fn a_renamed_directory_is_listed_with_its_old_files() {
        assert_eq!(
            changes("renamed", "mv a/b d/b"),
            "/a (/a/one) /d /d/b /d/b/c /d/b/c/three /d/b/two"
        );
    }
}
