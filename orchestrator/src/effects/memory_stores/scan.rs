//! Finds what a memory store's folder holds, from a tar archive of it. The sandbox makes the
//! archive, so nothing about it is trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

use tar::{Archive, Entry, EntryType};

use super::plan::Manifest;
use crate::store::memory_stores::rules::{self, BadPath, MAX_FILE_BYTES, MAX_STORE_BYTES};

const MAX_ENTRIES: usize = 10_000;
/// No file system gives a longer path.
const MAX_NAME_BYTES: usize = 4_096;

#[derive(Default)]
pub struct Scan {
    /// By path in the store. The folder itself has the empty path.
    pub files: BTreeMap<String, Found>,
    pub folders: BTreeSet<String>,
    /// What the sandbox says about files that it left out, or that were being written.
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Found {
    Unchanged,
    /// It is new, or differs from the manifest.
    Changed(String),
    Unstorable(Unstorable),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unstorable {
    #[error("it is a link")]
    Link,
    #[error("it cannot be read")]
    Unreadable,
    #[error("it is larger than {MAX_FILE_BYTES} bytes")]
    TooLarge,
    #[error("it is not UTF-8 text")]
    Binary,
    #[error("its name is not UTF-8")]
    BinaryName,
    #[error("its path {0}")]
    Path(#[from] BadPath),
    #[error("the changed files are larger than a whole store may be")]
    TooMuch,
}

impl Scan {
    pub fn read(archive: impl Read, manifest: &Manifest) -> io::Result<Self> {
        let mut scan = Self::default();
        let mut changed_bytes = 0;
        for (index, entry) in Archive::new(archive).entries()?.enumerate() {
            let mut entry = entry?;
            let name = entry.path_bytes().into_owned();
            if index >= MAX_ENTRIES || name.len() > MAX_NAME_BYTES {
                let problem = format!("it has over {MAX_ENTRIES} entries, or too long a path");
                return Err(io::Error::other(problem));
            }
            let lossy = String::from_utf8_lossy(&name);
            let path = lossy.find('/').map_or("", |slash| lossy[slash..].trim_end_matches('/'));
            let is_readable = entry.header().mode()? & 0o400 != 0;
            let text = match entry.header().entry_type() {
                _ if !is_readable => Err(Unstorable::Unreadable),
                EntryType::Directory => {
                    scan.folders.insert(path.into());
                    continue;
                }
                _ if str::from_utf8(&name).is_err() => Err(Unstorable::BinaryName),
                EntryType::Regular => read_text(&mut entry, path)?,
                _ => Err(Unstorable::Link),
            };
            let known = manifest.files.get(path);
            let found = match text {
                Err(reason) => Found::Unstorable(reason),
                Ok(text) if known.is_some_and(|it| it.sha256 == rules::sha256(&text)) => {
                    Found::Unchanged
                }
                Ok(text) if changed_bytes + text.len() > MAX_STORE_BYTES as usize => {
                    Found::Unstorable(Unstorable::TooMuch)
                }
                Ok(text) => {
                    changed_bytes += text.len();
                    Found::Changed(text)
                }
            };
            scan.files.insert(path.into(), found);
        }
        Ok(scan)
    }
}

fn read_text(entry: &mut Entry<impl Read>, path: &str) -> io::Result<Result<String, Unstorable>> {
    if let Err(problem) = rules::check_path(path) {
        return Ok(Err(problem.into()));
    }
    if entry.size() > MAX_FILE_BYTES as u64 {
        return Ok(Err(Unstorable::TooLarge));
    }
    let mut bytes = Vec::new();
    entry.read_to_end(&mut bytes)?;
    Ok(String::from_utf8(bytes).ok().filter(|it| !it.contains('\0')).ok_or(Unstorable::Binary))
}
