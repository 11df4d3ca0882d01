//! Decides what one sync does: which edits go to the store, and what the folder gets back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::scan::{Found, Scan, Unstorable};
use crate::secrets::Mask;
use crate::store::memory_stores::rules::{self, MAX_FILE_BYTES, MAX_FILES};
use crate::store::memory_stores::{Edit, Merged, Version};

/// What a folder held after its last sync. The session can change this file, which gains it nothing
/// that it could not do by changing the folder.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub struct Manifest {
    /// The store's internal id.
    pub store: String,
    /// The position of the store's latest version.
    pub head: i64,
    pub sandbox_id: String,
    pub files: BTreeMap<String, Synced>,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Synced {
    /// The version's position.
    pub position: i64,
    /// The hash of the folder's copy. It differs from the version's if a secret was masked.
    pub sha256: String,
}

impl Manifest {
    /// `None` if no sync could have written it. Its paths go into queries, where a NUL would fail
    /// like an outage and be retried forever.
    pub fn parse(json: &[u8]) -> Option<Self> {
        let manifest: Self = serde_json::from_slice(json).ok()?;
        let is_valid = manifest.files.len() <= MAX_FILES as usize
            && manifest.files.keys().all(|path| rules::check_path(path).is_ok());
        is_valid.then_some(manifest)
    }
}

pub struct Plan<'a> {
    folder: &'a str,
    old: &'a Manifest,
    scan: Scan,
    problems: &'a mut Vec<String>,
    /// The folder's files that equal some version.
    synced: BTreeMap<String, Synced>,
    /// What could not be stored. The folder has the only copy, so nothing may replace it.
    kept: BTreeSet<String>,
    /// The changed files of a read-only store, with their hashes.
    forbidden: BTreeMap<String, String>,
}

/// How to bring the folder up to date.
#[derive(Default)]
pub struct Update {
    pub removed: Vec<String>,
    pub fetched: Vec<Version>,
    /// For the new manifest.
    pub files: BTreeMap<String, Synced>,
}

impl<'a> Plan<'a> {
    pub fn new(
        folder: &'a str,
        old: &'a Manifest,
        mut scan: Scan,
        problems: &'a mut Vec<String>,
    ) -> Self {
        problems.append(&mut scan.warnings);
        let (synced, kept, forbidden) = Default::default();
        Self { folder, old, scan, problems, synced, kept, forbidden }
    }

    /// The session's edits. Deletions come first, since they may make way for the rest.
    pub fn edits(&mut self, is_writable: bool, sandbox_id: &str, mask: &Mask) -> Vec<Edit> {
        let old = self.old;
        let mut writes = Vec::new();
        let mut files = std::mem::take(&mut self.scan.files);
        for (path, found) in &mut files {
            let base = old.files.get(path);
            match found {
                Found::Unchanged => self.synced.extend(base.map(|it| (path.clone(), it.clone()))),
                Found::Unstorable(reason) => self.keep(path, reason),
                Found::Changed(text) if !is_writable => {
                    self.forbidden.insert(path.clone(), rules::sha256(text));
                }
                Found::Changed(text) => writes.extend(self.write(path, std::mem::take(text), mask)),
            }
        }
        self.scan.files = files;

        let mut edits = Vec::new();
        for (path, base) in &old.files {
            if self.scan.files.contains_key(path) || self.is_under_kept(path) {
                continue;
            }
            // Only this sandbox's own commands can delete. One that starts from a checkpoint may
            // lack a file for other reasons.
            if !is_writable {
                self.report(path, "is put back: the store is read-only");
            } else if old.sandbox_id != sandbox_id {
                self.report(path, "was missing from the restored files, which deletes nothing");
            } else {
                let base = Some(base.position);
                let path = path.clone();
                edits.push(Edit { path, base, content: None, copy_sha256: String::new() });
            }
        }
        edits.extend(writes);
        edits
    }

    fn write(&mut self, path: &str, mut text: String, mask: &Mask) -> Option<Edit> {
        let mut masked_path = path.to_owned();
        mask.text(&mut masked_path);
        if masked_path != path {
            self.keep(path, "its path has a secret in it");
            return None;
        }
        let copy_sha256 = rules::sha256(&text);
        mask.text(&mut text);
        if text.len() > MAX_FILE_BYTES {
            self.keep(path, Unstorable::TooLarge);
            return None;
        }
        if rules::sha256(&text) != copy_sha256 {
            self.report(path, "has a secret in it, which is masked in the store");
        }
        let base = self.old.files.get(path).map(|it| it.position);
        Some(Edit { path: path.into(), base, content: Some(text), copy_sha256 })
    }

    /// Returns whether the edit added a version.
    pub fn note_merged(&mut self, edit: &Edit, merged: Merged) -> bool {
        let path = &edit.path;
        match &merged {
            Merged::Stored(position) | Merged::Same(Some(position)) if edit.content.is_some() => {
                let synced = Synced { position: *position, sha256: edit.copy_sha256.clone() };
                self.synced.insert(path.clone(), synced);
            }
            Merged::Stored(_) | Merged::Same(_) => {}
            Merged::Outdated => {
                self.report(path, "held an earlier version, and is now as the store has it")
            }
            Merged::Conflict(None) => {
                self.report(path, "is not deleted: someone else has changed it. Read it again")
            }
            Merged::Conflict(Some(version_id)) => self.report(
                path,
                format!(
                    "was changed or deleted by someone else first, and is now as they left it. Your text is \
                     kept only in the history, as {version_id}. Look again, and redo your change if it still applies"
                ),
            ),
            Merged::Refused(refusal) => self.keep(path, refusal),
        }
        matches!(merged, Merged::Stored(_) | Merged::Conflict(Some(_)))
    }

    /// `current` is the store's files, after the merge.
    pub fn update(mut self, current: Vec<Version>) -> Update {
        for (path, sha256) in std::mem::take(&mut self.forbidden) {
            match current.iter().find(|file| file.record.path == path) {
                // A sync that was cut short has fetched it.
                Some(file) if file.record.sha256 == sha256 => {}
                Some(_) => self.report(&path, "is put back: the store is read-only"),
                None => self.report(&path, "is not stored, and is removed: the store is read-only"),
            }
        }
        let mut update = Update::default();
        let paths = BTreeSet::from_iter(current.iter().map(|file| &file.record.path));
        let is_gone = |path: &&String| !paths.contains(path) && !self.kept.contains(*path);
        update.removed.extend(self.scan.files.keys().filter(is_gone).cloned());
        for file in current {
            let path = file.record.path.clone();
            let synced = self.synced.get(&path).filter(|it| it.position == file.position);
            let entry = if synced.is_some() {
                synced.cloned()
            } else if self.is_under_kept(&path) || self.is_above_kept(&path) {
                self.old.files.get(&path).cloned()
            } else {
                if self.scan.folders.contains(&path) {
                    update.removed.push(path.clone());
                }
                let entry = Synced { position: file.position, sha256: file.record.sha256.clone() };
                update.fetched.push(file);
                Some(entry)
            };
            update.files.extend(entry.map(|entry| (path, entry)));
        }
        update
    }

    /// Whether the path, or a folder above it, is kept.
    fn is_under_kept(&self, path: &str) -> bool {
        let folders = path.match_indices('/').map(|(slash, _)| &path[..slash]);
        folders.chain([path]).any(|it| self.kept.contains(it))
    }

    fn is_above_kept(&self, path: &str) -> bool {
        let folder = format!("{path}/");
        self.kept.range(folder.clone()..).next().is_some_and(|it| it.starts_with(&folder))
    }

    fn keep(&mut self, path: &str, reason: impl Display) {
        self.report(path, format!("is not stored: {reason}"));
        self.kept.insert(path.into());
    }

    fn report(&mut self, path: &str, what: impl Display) {
        self.problems.push(format!("{}{} {what}", self.folder, path.escape_debug()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_accepted(paths: impl IntoIterator<Item = String>) -> bool {
        let synced = Synced { position: 1, sha256: String::new() };
        let files = paths.into_iter().map(|path| (path, synced.clone())).collect();
        let json = serde_json::to_vec(&Manifest { files, ..Default::default() }).unwrap();
        Manifest::parse(&json).is_some()
    }

    #[test]
    fn a_manifest_that_no_store_could_have_is_damaged() {
        let numbered = |count: i64| (0..count).map(|number| format!("/{number}.md"));
        assert!(is_accepted(numbered(MAX_FILES)));
        assert!(!is_accepted(numbered(MAX_FILES + 1)));
        assert!(!is_accepted(["/a\0.md".to_owned()]));
    }
}
