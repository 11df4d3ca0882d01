//! Reads and writes the bytes of one file. Writes are atomic.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read as _, Seek, SeekFrom, Write as _};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use berth_wire::message::{Content, ExecutionResult, Fault, Read, Write};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};

use super::draft::Draft;
use super::{At, text};
use crate::execution::WorkResult;

const MAX_LINKS: usize = 40;

pub fn read(request: &Read) -> Result<Content, Fault> {
    let read = || {
        let mut file = open(request.path.as_ref(), OpenOptions::new().read(true))?;
        let size = file.metadata()?.len();
        file.seek(SeekFrom::Start(request.offset))?;
        let mut data = Vec::new();
        file.take(request.limit).read_to_end(&mut data)?;
        // Files in /proc report a size of zero.
        let end = if data.is_empty() { 0 } else { request.offset + data.len() as u64 };
        Ok(Content { size: size.max(end), data: data.into() })
    };
    read().at(&request.path)
}

pub fn write(request: &Write) -> WorkResult {
    let (restyled, style_note) = text::restyle(request)?;
    let data = restyled.as_deref().unwrap_or(&request.data[..]);
    replace(request.path.as_ref(), |file| file.write_all(data)).at(&request.path)?;
    Ok(ExecutionResult { style_note, ..ExecutionResult::default() }.into())
}

/// Writes a new file, under another name if its own is taken.
pub fn add(request: &Write) -> WorkResult {
    let add = || {
        let (draft, mut file) = create_draft(request.path.clone().into())?;
        file.write_all(&request.data)?;
        draft.add_beside_target()
    };
    let path = add().at(&request.path)?.to_string_lossy().into_owned();
    Ok(ExecutionResult { path, ..ExecutionResult::default() }.into())
}

/// Opens only a regular file, since a pipe or a device could block or never end, or be the guest's
/// connection.
pub fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(nix::libc::O_NONBLOCK | nix::libc::O_NOCTTY).open(path)?;
    match file.metadata()?.file_type() {
        _ if is_process_memory(&file) => Err(ErrorKind::PermissionDenied.into()),
        kind if kind.is_file() => Ok(file),
        kind if kind.is_dir() => Err(io::Error::other("it is a folder, not a file")),
        _ => Err(io::Error::other("it is a pipe or a device, not a file")),
    }
}

/// Whether this is a `/proc/PID/mem`. With root's permissions, the guest could open its own.
fn is_process_memory(file: &File) -> bool {
    let name = || fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
    fstatfs(file).is_ok_and(|it| it.filesystem_type() == PROC_SUPER_MAGIC)
        && name().is_ok_and(|path| path.ends_with("mem"))
}

/// Replaces a file's content atomically, keeping its mode, its owner if the user may give files
/// away, and any symlink to it.
pub fn replace(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let existing = match open(path, OpenOptions::new().write(true)) {
        Ok(existing) => Some(existing.metadata()?),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    let (draft, mut file) = create_draft(follow_links(path))?;
    if let Some(existing) = existing {
        let _ = fchown(&file, Some(existing.uid()), Some(existing.gid()));
        file.set_permissions(existing.permissions())?;
    }
    fill(&mut file)?;
    draft.replace_target()
}

fn create_draft(target: PathBuf) -> io::Result<(Draft, File)> {
    fs::create_dir_all(target.parent().unwrap_or(&target))?;
    Draft::create(target)
}

fn follow_links(path: &Path) -> PathBuf {
    let next = |path: &PathBuf| Some(path.parent()?.join(path.read_link().ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), next);
    chain.take(MAX_LINKS).last().unwrap_or_default()
}
