//! Reads an uploaded zip into memory, within fixed limits. The result has only regular files with
//! relative paths, so unpacking it cannot write outside the target folder.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{Cursor, Read};

use zip::ZipArchive;
use zip::result::ZipError;

const MAX_FILES: usize = 2_000;
const MAX_BYTES: u64 = 32 << 20;
const MAX_PATH_BYTES: usize = 1_024;
/// The limit of common file systems.
const MAX_NAME_BYTES: usize = 255;

/// Files that archivers, desktops and git leave in a folder.
const IGNORED: [&str; 4] = ["__MACOSX", ".DS_Store", "Thumbs.db", ".git"];

#[derive(Debug, Default, PartialEq)]
pub struct Folder {
    /// The name of the one folder that held everything, if there was one.
    pub name: Option<String>,
    pub files: BTreeMap<String, File>,
}

#[derive(Debug, PartialEq)]
pub struct File {
    pub data: Vec<u8>,
    pub is_executable: bool,
}

/// The messages are for whoever made the archive, and follow the name of the field that held it.
#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("is not a zip ({0}); zip the skill's folder")]
    NotAZip(ZipError),
    #[error("{name:?} cannot be read ({cause}); use a plain zip, deflated and with no password")]
    Unreadable { name: String, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error("{0:?} is a link; put a copy of its target there")]
    Link(String),
    #[error("has a file with no name")]
    Unnamed,
    #[error("has more than the limit of {MAX_FILES} files")]
    TooManyFiles,
    #[error("unpacks to more than the limit of {limit} MiB, at {0:?}", limit = MAX_BYTES >> 20)]
    TooLarge(String),
    #[error("has {0:?} twice")]
    Duplicate(String),
    #[error("has {0:?} as both a file and a folder")]
    FileAndFolder(String),
    #[error("{0:?} leads out of the skill's folder; use relative paths with no `..`")]
    Escapes(String),
    #[error("{0:?} has a control character in its name")]
    ControlCharacter(String),
    #[error("{0:?} is over the limit of {MAX_PATH_BYTES} bytes a path, or {MAX_NAME_BYTES} a name")]
    PathTooLong(String),
}

pub fn unzip(bytes: &[u8]) -> Result<Folder, ArchiveError> {
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(ArchiveError::NotAZip)?;
    let mut files = BTreeMap::new();
    let mut bytes_left = MAX_BYTES;
    for index in 0..archive.len() {
        let listed = archive.name_for_index(index).unwrap_or_default().to_owned();
        let unreadable = |cause| ArchiveError::Unreadable { name: listed.clone(), cause };
        let mut entry = archive.by_index(index).map_err(|error| unreadable(error.into()))?;
        // Many archivers write UTF-8 without saying so, and some on Windows write `\`.
        let name = str::from_utf8(entry.name_raw()).unwrap_or(&listed).replace('\\', "/");
        let parts = parts(&name)?;
        if name.ends_with('/') || parts.iter().any(|part| IGNORED.contains(part)) {
            continue;
        }
        if entry.is_symlink() {
            return Err(ArchiveError::Link(name));
        }
        if parts.is_empty() {
            return Err(ArchiveError::Unnamed);
        }
        if files.len() == MAX_FILES {
            return Err(ArchiveError::TooManyFiles);
        }
        // The sizes that a zip declares can be false, so count the bytes actually read.
        let mut data = Vec::new();
        let read = entry.by_ref().take(bytes_left + 1).read_to_end(&mut data);
        read.map_err(|error| unreadable(error.into()))?;
        if data.len() as u64 > bytes_left {
            return Err(ArchiveError::TooLarge(name));
        }
        bytes_left -= data.len() as u64;
        let is_executable = entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0);
        if files.insert(parts.join("/"), File { data, is_executable }).is_some() {
            return Err(ArchiveError::Duplicate(name));
        }
    }
    folder(files)
}

/// Reads files that were uploaded one by one, under the same limits. They have no modes, so a script
/// is taken to be executable.
pub fn collect<'a>(
    uploaded: impl Iterator<Item = (&'a str, &'a [u8])>,
) -> Result<Folder, ArchiveError> {
    let mut files = BTreeMap::new();
    let mut bytes = 0;
    for (name, data) in uploaded {
        let name = name.replace('\\', "/");
        let parts = parts(&name)?;
        if parts.iter().any(|part| IGNORED.contains(part)) {
            continue;
        }
        if parts.is_empty() {
            return Err(ArchiveError::Unnamed);
        }
        if files.len() == MAX_FILES {
            return Err(ArchiveError::TooManyFiles);
        }
        bytes += data.len() as u64;
        if bytes > MAX_BYTES {
            return Err(ArchiveError::TooLarge(name));
        }
        let file = File { data: data.into(), is_executable: data.starts_with(b"#!") };
        if files.insert(parts.join("/"), file).is_some() {
            return Err(ArchiveError::Duplicate(name));
        }
    }
    folder(files)
}

fn folder(files: BTreeMap<String, File>) -> Result<Folder, ArchiveError> {
    let mut folders =
        files.keys().flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end]));
    match folders.find(|folder| files.contains_key(*folder)) {
        Some(path) => Err(ArchiveError::FileAndFolder(path.into())),
        None => Ok(strip_common_prefix(files)),
    }
}

fn parts(name: &str) -> Result<Vec<&str>, ArchiveError> {
    let parts = Vec::from_iter(name.split('/').filter(|part| !["", "."].contains(part)));
    let has_drive =
        matches!(name.as_bytes(), [letter, b':', b'/', ..] if letter.is_ascii_alphabetic());
    if name.starts_with('/') || has_drive || parts.contains(&"..") {
        Err(ArchiveError::Escapes(name.into()))
    } else if name.contains(char::is_control) {
        Err(ArchiveError::ControlCharacter(name.into()))
    } else if name.len() > MAX_PATH_BYTES || parts.iter().any(|part| part.len() > MAX_NAME_BYTES) {
        Err(ArchiveError::PathTooLong(name.into()))
    } else {
        Ok(parts)
    }
}

/// Removes the leading folders that all the files share.
fn strip_common_prefix(files: BTreeMap<String, File>) -> Folder {
    let first = files.keys().next().cloned().unwrap_or_default();
    let mut folders = first.rmatch_indices('/').map(|(end, _)| &first[..=end]);
    let shared = folders.find(|folder| files.keys().all(|path| path.starts_with(folder)));
    let shared = shared.unwrap_or_default();
    Folder {
        name: shared.rsplit('/').nth(1).map(Into::into),
        files: files.into_iter().map(|(path, file)| (path[shared.len()..].into(), file)).collect(),
    }
}
