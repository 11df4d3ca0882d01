//! Unpacks an uploaded tar archive. Each file is replaced atomically, and one that cannot be
//! written does not stop the others. No entry can be written outside the target folder.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use berth_archive::MustNotEnd;
use berth_wire::message::{Cause, Fault};
use sha2::{Digest, Sha256};
use tar::{Archive, Entry, Header};

use super::draft::Draft;
use super::written::Written;
use super::{At, content};

pub fn unpack(input: &mut impl BufRead, folder: &Path) -> Result<Written, Fault> {
    if input.fill_buf().at(folder)?.starts_with(b"\x1F\x8B") {
        return Err(Fault::invalid("data", "the archive is compressed; send a plain tar"));
    }
    fs::create_dir_all(folder).at(folder)?;
    let folder = &folder.canonicalize().at(folder)?;
    let hasher = RefCell::default();
    let mut archive = Archive::new(Hashing { input: MustNotEnd(&mut *input), hasher: &hasher });
    let mut written = Written::default();
    let mut failures = Failures::default();
    // A file is committed only after the next entry is seen, since an entry with the same name
    // supersedes it. That is how the packer withdraws a file that shrank while it was being sent.
    let mut pending: Option<(PathBuf, Staged)> = None;
    // A folder's mode may forbid writing in it, so modes are set last.
    let mut folders = BTreeMap::new();
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let name = relative(&entry.path().map_err(damaged)?)?;
        let kind = entry.header().entry_type();
        if let Some((earlier, staged)) = pending.take()
            && (earlier != name || kind.is_hard_link())
        {
            failures.record(staged.commit(&mut written))?;
        }
        if kind.is_dir() || entry.path_bytes().ends_with(b"/") {
            if name.file_name().is_some() {
                let opened = failures.record(open_folder(folder, &name))?;
                folders.extend(opened.flatten().map(|path| (path, entry.header().clone())));
            }
        } else if !kind.is_pax_global_extensions() && name.file_name().is_some() {
            let staged = Staged::of(&mut entry, folder, &name, &hasher, &written);
            pending = failures.record(staged)?.map(|staged| (name, staged));
        }
    }
    if let Some((_, staged)) = pending {
        failures.record(staged.commit(&mut written))?;
    }
    for (path, header) in folders.into_iter().rev() {
        let finished = fs::File::open(&path).and_then(|folder| set_metadata(&folder, &header));
        failures.record(finished.at(path))?;
    }
    // Archives are padded past their end.
    io::copy(input, &mut io::sink()).at(folder)?;
    failures.into_fault().map_or(Ok(written), Err)
}

/// The entries that could not be written.
#[derive(Default)]
struct Failures {
    first: Option<Fault>,
    others: usize,
}

impl Failures {
    /// Records a failure and continues. Only faults that would affect every other entry too are
    /// returned: a bad archive, or a full disk.
    fn record<T>(&mut self, result: Result<T, Fault>) -> Result<Option<T>, Fault> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(fault) if matches!(fault.cause(), Cause::Invalid | Cause::Exhausted) => {
                return Err(fault);
            }
            Err(_) if self.first.is_some() => self.others += 1,
            Err(fault) => self.first = Some(fault),
        }
        Ok(None)
    }

    fn into_fault(self) -> Option<Fault> {
        let first = self.first?;
        let others = match self.others {
            0 => String::new(),
            more => format!("; {more} more could not be written"),
        };
        let message = format!("{}{others}; everything else was copied", first.message);
        Some(Fault::new(first.cause(), message))
    }
}

/// Creates a folder, or makes an existing one writable. Returns its path, unless that is a symlink
/// to a folder.
fn open_folder(folder: &Path, name: &Path) -> Result<Option<PathBuf>, Fault> {
    let path = resolve(folder, name)?;
    match path.symlink_metadata() {
        Err(_) => fs::create_dir(&path).at(&path)?,
        Ok(_) if !path.is_dir() => return Err(in_the_way(&path, "a folder")),
        Ok(metadata) if metadata.is_symlink() => return Ok(None),
        Ok(metadata) => {
            let mode = metadata.permissions().mode() | 0o700;
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).at(&path)?;
        }
    }
    Ok(Some(path))
}

fn in_the_way(path: &Path, of: &str) -> Fault {
    Fault::new(Cause::Unready, format!("{} is in the way of {of}; move it", path.display()))
}

/// A file or link that is completely written, but does not have its final name yet.
struct Staged {
    draft: Draft,
    digest: String,
    size: u64,
}

impl Staged {
    fn of(
        entry: &mut Entry<impl Read>,
        folder: &Path,
        name: &Path,
        hasher: &RefCell<Sha256>,
        written: &Written,
    ) -> Result<Self, Fault> {
        hasher.take();
        let draft = write_draft(entry, folder, name)?;
        let kind = entry.header().entry_type();
        let mut size = entry.size();
        let digest = if kind.is_hard_link() {
            size = draft.path().symlink_metadata().at(draft.target())?.len();
            written.digest(&hard_link_target(entry, folder)?)
        } else if kind.is_symlink() {
            link_digest(&entry.link_name_bytes().unwrap_or_default())
        } else if kind.is_gnu_sparse() {
            // Its holes were never read, and may be of any size.
            String::new()
        } else {
            hex::encode(hasher.take().finalize())
        };
        Ok(Self { draft, digest, size })
    }

    fn commit(self, written: &mut Written) -> Result<(), Fault> {
        let target = self.draft.target();
        let replaces_other = match target.symlink_metadata() {
            Ok(old) if old.is_dir() => return Err(in_the_way(target, "a file")),
            Ok(old) => !self.is_same_as(&old).unwrap_or(false),
            Err(_) => false,
        };
        self.draft.replace_target().at(target)?;
        if replaces_other {
            written.replaced(target);
        }
        written.add(target, self.digest);
        Ok(())
    }

    fn is_same_as(&self, old: &fs::Metadata) -> io::Result<bool> {
        let target = self.draft.target();
        if old.is_symlink() {
            return Ok(link_digest(target.read_link()?.as_os_str().as_bytes()) == self.digest);
        }
        if !old.is_file() || old.len() != self.size || self.digest.is_empty() {
            return Ok(false);
        }
        let hasher = RefCell::default();
        let input = content::open(target, fs::OpenOptions::new().read(true))?.take(self.size);
        io::copy(&mut Hashing { input, hasher: &hasher }, &mut io::sink())?;
        Ok(hex::encode(hasher.take().finalize()) == self.digest)
    }
}

fn link_digest(target: &[u8]) -> String {
    format!("link:{}", hex::encode(Sha256::digest(target)))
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

/// The file that a hard link's entry names.
fn hard_link_target(entry: &Entry<impl Read>, folder: &Path) -> Result<PathBuf, Fault> {
    resolve(folder, &relative(&entry.link_name().map_err(damaged)?.unwrap_or_default())?)
}

fn write_draft(entry: &mut Entry<impl Read>, folder: &Path, name: &Path) -> Result<Draft, Fault> {
    let target = resolve(folder, name)?;
    let kind = entry.header().entry_type();
    let unpacked = if kind.is_hard_link() {
        let draft = Draft::of(target.clone());
        fs::hard_link(hard_link_target(entry, folder)?, draft.path()).map(|()| draft)
    } else if kind.is_symlink() || kind.is_gnu_sparse() {
        // Only the tar crate knows where a sparse entry's holes are, and it needs a path.
        let draft = Draft::of(target.clone());
        entry.unpack(draft.path()).map(|_| draft).map_err(root_cause)
    } else {
        write_file(entry, &target)
    };
    match unpacked {
        // System errors have a specific kind, and the tar crate's own are `Other`.
        Err(error) if error.kind() == ErrorKind::Other => Err(damaged(error)),
        unpacked => unpacked.at(target),
    }
}

fn write_file(entry: &mut Entry<impl Read>, target: &Path) -> io::Result<Draft> {
    let (draft, mut file) = Draft::create(target.into())?;
    io::copy(entry, &mut file)?;
    set_metadata(&file, entry.header())?;
    Ok(draft)
}

fn set_metadata(file: &fs::File, header: &Header) -> io::Result<()> {
    if let Ok(mode) = header.mode() {
        file.set_permissions(fs::Permissions::from_mode(mode & 0o777))?;
    }
    // Some tools treat a time of zero as missing.
    if let Ok(seconds) = header.mtime()
        && let Some(time) = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.max(1)))
    {
        file.set_modified(time)?;
    }
    Ok(())
}

/// The real path of an entry, after creating its parent folders. Fails if a symlink leads outside
/// `folder`.
fn resolve(folder: &Path, name: &Path) -> Result<PathBuf, Fault> {
    let path = folder.join(name);
    let parent = path.parent().unwrap_or(folder);
    let existing = parent.ancestors().find(|it| it.symlink_metadata().is_ok()).unwrap_or(folder);
    let mut real = existing.canonicalize().at(existing)?;
    if !real.starts_with(folder) {
        return Err(escapes_folder(name));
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
        return Err(escapes_folder(name));
    }
    Ok(name.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

fn escapes_folder(name: &Path) -> Fault {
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
