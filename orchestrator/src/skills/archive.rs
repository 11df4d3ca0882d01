//! Reads an uploaded zip into memory. What comes out holds only plain files with relative paths,
//! so it cannot lead out of the folder that it is later unpacked into.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{Cursor, Read};

use zip::ZipArchive;

const MAX_FILES: usize = 2_000;
const MAX_BYTES: u64 = 32 << 20;
const MAX_PATH_BYTES: usize = 1_024;
/// What a file system allows.
const MAX_NAME_BYTES: usize = 255;

/// What archivers, desktops and git leave in a folder.
const CLUTTER: [&str; 4] = ["__MACOSX", ".DS_Store", "Thumbs.db", ".git"];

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

/// An error is a message for whoever made the archive.
pub fn unzip(bytes: &[u8]) -> Result<Folder, String> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))
        .map_err(|error| format!("is not a zip ({error}); zip the skill's folder"))?;
    let (mut files, mut room) = (BTreeMap::new(), MAX_BYTES);
    for index in 0..archive.len() {
        let listed = archive.name_for_index(index).unwrap_or_default().to_owned();
        let unreadable = |error: &dyn std::error::Error| {
            format!(
                "{listed:?} cannot be read ({error}); use a plain zip, deflated and with no password"
            )
        };
        let mut entry = archive.by_index(index).map_err(|error| unreadable(&error))?;
        // Many archivers write UTF-8 without saying so, and some on Windows write `\`.
        let name = str::from_utf8(entry.name_raw()).unwrap_or(&listed).replace('\\', "/");
        let parts = parts(&name)?;
        if name.ends_with('/') || parts.iter().any(|part| CLUTTER.contains(part)) {
            continue;
        }
        if entry.is_symlink() {
            return Err(format!("{name:?} is a link; put a copy of its target there"));
        }
        if parts.is_empty() {
            return Err("has a file with no name".into());
        }
        if files.len() == MAX_FILES {
            return Err(format!("has more than the limit of {MAX_FILES} files"));
        }
        // The sizes that a zip states can be false, so only what is read counts.
        let mut data = Vec::new();
        entry.by_ref().take(room + 1).read_to_end(&mut data).map_err(|error| unreadable(&error))?;
        room = room.checked_sub(data.len() as u64).ok_or_else(|| {
            format!("unpacks to more than the limit of {} MiB, at {name:?}", MAX_BYTES >> 20)
        })?;
        let is_executable = entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0);
        if files.insert(parts.join("/"), File { data, is_executable }).is_some() {
            return Err(format!("has {name:?} twice"));
        }
    }
    let mut folders =
        files.keys().flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end]));
    match folders.find(|folder| files.contains_key(*folder)) {
        Some(path) => Err(format!("has {path:?} as both a file and a folder")),
        None => Ok(innermost(files)),
    }
}

fn parts(name: &str) -> Result<Vec<&str>, String> {
    let parts = Vec::from_iter(name.split('/').filter(|part| !["", "."].contains(part)));
    let has_drive =
        matches!(name.as_bytes(), [letter, b':', b'/', ..] if letter.is_ascii_alphabetic());
    if name.starts_with('/') || has_drive || parts.contains(&"..") {
        Err(format!("{name:?} leads out of the skill's folder; use relative paths with no `..`"))
    } else if name.contains(char::is_control) {
        Err(format!("{name:?} has a control character in its name"))
    } else if name.len() > MAX_PATH_BYTES || parts.iter().any(|part| part.len() > MAX_NAME_BYTES) {
        Err(format!(
            "{name:?} is over the limit of {MAX_PATH_BYTES} bytes a path, or {MAX_NAME_BYTES} a name"
        ))
    } else {
        Ok(parts)
    }
}

/// Takes off the folders that every file is in.
fn innermost(files: BTreeMap<String, File>) -> Folder {
    let first = files.keys().next().cloned().unwrap_or_default();
    let mut folders = first.rmatch_indices('/').map(|(end, _)| &first[..=end]);
    let shared = folders.find(|folder| files.keys().all(|path| path.starts_with(folder)));
    let shared = shared.unwrap_or_default();
    Folder {
        name: shared.rsplit('/').nth(1).map(Into::into),
        files: files.into_iter().map(|(path, file)| (path[shared.len()..].into(), file)).collect(),
    }
}
