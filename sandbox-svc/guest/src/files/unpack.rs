//! Unpacks an uploaded archive. Each file is replaced all at once or not at all.

use std::cell::RefCell;
use std::fs;
use std::io::{self, BufRead, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use berth_archive::MustNotEnd;
use berth_wire::message::Fault;
use sha2::{Digest, Sha256};
use tar::{Archive, Entry};

use super::At;
use super::draft::Draft;
use super::written::Written;

pub fn unpack(input: &mut impl BufRead, folder: &Path) -> Result<Written, Fault> {
    if input.fill_buf().at(folder)?.starts_with(b"\x1F\x8B") {
        return Err(Fault::invalid("data", "the archive is compressed; send a plain tar"));
    }
    fs::create_dir_all(folder).at(folder)?;
    let folder = &folder.canonicalize().at(folder)?;
    let hasher = RefCell::default();
    let mut archive = Archive::new(Hashing { input: MustNotEnd(input), hasher: &hasher });
    let mut written = Written::default();
    // A file waits for the next entry, since one of the same name supersedes it. That is how a
    // packer takes back a file that shrank while it was sent.
    let mut waiting: Option<(PathBuf, Draft, String)> = None;
    // A folder's mode may forbid filling it, so folders are finished last.
    let mut folders = Vec::new();
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let name = relative(&entry.path().map_err(damaged)?)?;
        let kind = entry.header().entry_type();
        if let Some((earlier, draft, digest)) = waiting.take()
            && (earlier != name || kind.is_hard_link())
        {
            commit(draft, digest, &mut written)?;
        }
        if kind.is_dir() || entry.path_bytes().ends_with(b"/") {
            folders.push((name, entry));
        } else if !kind.is_pax_global_extensions() && name.file_name().is_some() {
            hasher.take();
            let draft = write_draft(&mut entry, folder, &name)?;
            let digest = if kind.is_hard_link() {
                written.digest(&original(&entry, folder)?)
            } else if kind.is_symlink() {
                let target = entry.link_name_bytes().unwrap_or_default();
                format!("link:{}", hex::encode(Sha256::digest(target)))
            } else if kind.is_gnu_sparse() {
                // Its holes were never read, and may be of any size.
                String::new()
            } else {
                hex::encode(hasher.take().finalize())
            };
            waiting = Some((name, draft, digest));
        }
    }
    if let Some((_, draft, digest)) = waiting {
        commit(draft, digest, &mut written)?;
    }
    folders.sort_by(|(a, _), (b, _)| b.cmp(a));
    for (name, mut entry) in folders {
        entry.unpack_in(folder).map_err(root_cause).at(folder.join(name))?;
    }
    Ok(written)
}

/// Hashes an entry's content as it arrives. Once it is on disk, any process may change it.
struct Hashing<'a, R> {
    input: R,
    hasher: &'a RefCell<Sha256>,
}

impl<R: Read> Read for Hashing<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.hasher.borrow_mut().update(&buffer[..count]);
        Ok(count)
    }
}

fn commit(draft: Draft, digest: String, written: &mut Written) -> Result<(), Fault> {
    draft.replace_target().at(draft.target())?;
    written.add(draft.target(), digest);
    Ok(())
}

/// The file that a hard link's entry names.
fn original(entry: &Entry<impl Read>, folder: &Path) -> Result<PathBuf, Fault> {
    place(folder, &relative(&entry.link_name().map_err(damaged)?.unwrap_or_default())?)
}

fn write_draft(entry: &mut Entry<impl Read>, folder: &Path, name: &Path) -> Result<Draft, Fault> {
    let (target, kind) = (place(folder, name)?, entry.header().entry_type());
    let unpacked = if kind.is_hard_link() {
        let draft = Draft::of(target.clone());
        fs::hard_link(original(entry, folder)?, draft.path()).map(|()| draft)
    } else if kind.is_symlink() || kind.is_gnu_sparse() {
        // Only the tar crate knows where a sparse entry's holes are, and it needs a path.
        let draft = Draft::of(target.clone());
        entry.unpack(draft.path()).map(|_| draft).map_err(root_cause)
    } else {
        write_file(entry, &target)
    };
    match unpacked {
        // Errors from the system have a kind. The tar crate's own do not.
        Err(error) if error.kind() == ErrorKind::Other => Err(damaged(error)),
        unpacked => unpacked.at(target),
    }
}

fn write_file(entry: &mut Entry<impl Read>, target: &Path) -> io::Result<Draft> {
    let (draft, mut file) = Draft::create(target.into())?;
    io::copy(entry, &mut file)?;
    if let Ok(mode) = entry.header().mode() {
        file.set_permissions(fs::Permissions::from_mode(mode & 0o777))?;
    }
    // Some tools take a time of zero for none.
    if let Ok(seconds) = entry.header().mtime()
        && let Some(time) = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.max(1)))
    {
        file.set_modified(time)?;
    }
    Ok(draft)
}

/// The real path of an entry, with its parent folders made. Links may not take it out of `folder`.
fn place(folder: &Path, name: &Path) -> Result<PathBuf, Fault> {
    let path = folder.join(name);
    let parent = path.parent().unwrap_or(folder);
    let existing = parent.ancestors().find(|it| it.symlink_metadata().is_ok()).unwrap_or(folder);
    let mut real = existing.canonicalize().at(existing)?;
    if !real.starts_with(folder) {
        return Err(leads_out(name));
    }
    real.extend(parent.iter().skip(existing.iter().count()));
    if existing != parent {
        fs::create_dir_all(&real).at(parent)?;
    }
    real.extend(name.file_name());
    Ok(real)
}

/// As in tar, a leading `/` is dropped.
fn relative(name: &Path) -> Result<PathBuf, Fault> {
    if name.components().any(|part| part == Component::ParentDir) {
        return Err(leads_out(name));
    }
    Ok(name.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

fn leads_out(name: &Path) -> Fault {
    Fault::invalid(
        "data",
        format!("the archive's entry {} leads out of the folder", name.display()),
    )
}

fn damaged(error: io::Error) -> Fault {
    Fault::invalid("data", format!("it is not a whole tar archive: {error}"))
}

/// The tar crate's outer errors say only that it failed.
fn root_cause(error: io::Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
    io::Error::new(error.kind(), causes.last().map(ToString::to_string).unwrap_or_default())
}
