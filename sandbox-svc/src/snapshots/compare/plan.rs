//! Finds what changed from the listings alone, and decides what is sent and what is only named.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_api::sandbox::v1::{CompareSnapshotsRequest, LeftOut, LeftOutReason};
use berth_tree::{MAX_LEFT_OUT, is_within};

use super::content::{is_same, length};
use super::filter::Filter;
use super::tree::{Earlier, Tree, Version};
use crate::snapshots::format::Item;

/// The most that one comparison reads. Holes count, since they are sent as zeros.
pub const MAX_TOTAL_BYTES: u64 = 4 << 30;
/// Both versions of a file are in memory while its patch is made.
const MAX_PATCHED_BYTES: u64 = 64 << 20;
/// An ignored folder with no more changes than this is named by its files, which may be results.
const MAX_NAMED_IN_FOLDER: usize = 5;

pub struct Change {
    pub path: Vec<u8>,
    pub original: Option<Version>,
    pub before: Option<Version>,
    pub after: Option<Arc<Item>>,
}

pub struct Plan {
    /// Their paths are relative to the folder that is compared.
    pub changes: Vec<Change>,
    pub left_out: Vec<LeftOut>,
}

/// Every file in `folder` that differs, by path. Unlike git, `sees_readability` also compares
/// whether the owner may read it.
pub fn changes(
    folder: &[u8],
    original: &Earlier,
    before: &Earlier,
    now: &Tree,
    sees_readability: bool,
) -> Vec<Change> {
    let is_same = |a: &Item, b: &Item| {
        is_same(a, b) && !(sees_readability && (a.entry.mode ^ b.entry.mode) & 0o400 != 0)
    };
    let added = now.files.keys().filter(|path| !before.files.contains_key(*path));
    let mut changes = Vec::new();
    for path in before.files.keys().chain(added).filter(|path| path.starts_with(folder)) {
        let before = before.files.get(path);
        let after = now.files.get(path);
        let item = before.and_then(|version| version.item.as_ref());
        if !item.zip(after).is_some_and(|(before, after)| is_same(before, after)) {
            changes.push(Change {
                path: path.clone(),
                original: original.files.get(path).cloned(),
                before: before.cloned(),
                after: after.cloned(),
            });
        }
    }
    changes.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    changes
}

impl Change {
    pub fn before_item(&self) -> Option<&Item> {
        self.before.as_ref()?.item.as_deref()
    }

    pub fn patch_bytes(&self) -> u64 {
        total(self.before_item().into_iter().chain(self.after.as_deref()))
    }

    /// The earlier versions' digests that an upload has reported.
    pub fn known_digests(&self) -> Vec<String> {
        let mut digests = Vec::from_iter(self.replaced().map(|version| version.digest.clone()));
        digests.retain(|digest| !digest.is_empty());
        digests.dedup();
        digests
    }

    /// The earlier versions that must be read to get their digests.
    pub fn to_hash(&self) -> Vec<&Item> {
        let unknown = self.replaced().filter(|version| version.digest.is_empty());
        let mut items = Vec::from_iter(unknown.filter_map(|version| version.item.as_deref()));
        items.dedup_by(|a, b| is_same(a, b));
        items
    }

    fn replaced(&self) -> impl Iterator<Item = &Version> {
        let versions = self.original.iter().chain(&self.before);
        versions.take(if self.after.is_some() { 2 } else { 0 })
    }

    /// How many bytes it takes to send this.
    fn cost(&self, request: &CompareSnapshotsRequest) -> Result<u64, LeftOutReason> {
        if request.names_only {
            return Ok(0);
        }
        if !request.patch {
            return Ok(total(self.to_hash().into_iter().chain(self.after.as_deref())));
        }
        if self.before.is_some() && self.before_item().is_none() {
            return Err(LeftOutReason::OriginalMissing);
        }
        let mut sides = self.before_item().into_iter().chain(self.after.as_deref());
        if sides.any(|item| length(item) > MAX_PATCHED_BYTES) {
            return Err(LeftOutReason::TooLarge);
        }
        Ok(self.patch_bytes())
    }
}

fn total<'a>(items: impl Iterator<Item = &'a Item>) -> u64 {
    items.map(length).fold(0, u64::saturating_add)
}

impl Plan {
    /// `unreadable` is the snapshot's `left_out`.
    pub fn new(
        all: Vec<Change>,
        filter: &Filter,
        workdir: &str,
        unreadable: Vec<String>,
        request: &CompareSnapshotsRequest,
    ) -> Self {
        let Filter { folder, before, now, .. } = *filter;
        // Each path that is left out, with the first changes in it.
        let mut named = BTreeMap::<(Vec<u8>, LeftOutReason), Vec<Vec<u8>>>::new();
        let mut changes = Vec::new();
        let mut budget = MAX_TOTAL_BYTES;
        for mut change in all {
            if let Some((path, reason)) = filter.excludes(&change.path, change.original.is_some()) {
                let files = named.entry((path.to_vec(), reason)).or_default();
                if files.len() <= MAX_NAMED_IN_FOLDER {
                    files.push(change.path);
                }
                continue;
            }
            if change.after.is_none() && is_among(&unreadable, workdir, &change.path) {
                continue;
            }
            // Once that list is full, any missing file may be one that could not be read.
            if change.after.is_none() && unreadable.len() >= MAX_LEFT_OUT {
                named.insert((change.path, LeftOutReason::Unreadable), Vec::new());
                continue;
            }
            let fit = |cost| budget.checked_sub(cost).ok_or(LeftOutReason::TooLarge);
            match change.cost(request).and_then(fit) {
                Ok(left) => {
                    budget = left;
                    change.path.drain(..folder.len());
                    changes.push(change);
                }
                Err(reason) => _ = named.insert((change.path, reason), Vec::new()),
            }
        }
        let empty = now.folders.difference(&before.folders).filter(|it| now.is_empty_folder(it));
        let empty = empty.map(|path| (path, LeftOutReason::EmptyFolder));
        let unverified = before.unverified.iter().map(|it| (it, LeftOutReason::OriginalMissing));
        for (path, reason) in empty.chain(unverified) {
            let path = if folder.starts_with(path) { folder } else { path };
            if path.starts_with(folder) {
                let (path, reason) = filter.excludes(path, false).unwrap_or((path, reason));
                named.entry((path.to_vec(), reason)).or_default();
            }
        }

        let mut left_out = Vec::new();
        for ((path, reason), files) in named {
            let names_files = reason == LeftOutReason::Ignored
                && (1..=MAX_NAMED_IN_FOLDER).contains(&files.len());
            for path in if names_files { files } else { vec![path] } {
                let path = match &path[folder.len()..] {
                    [] => "./".into(),
                    path => String::from_utf8_lossy(path).into_owned(),
                };
                left_out.push(LeftOut { path, reason: reason.into() });
            }
        }
        let unreadable =
            unreadable.into_iter().filter(|path| is_within(path.as_bytes(), workdir.as_bytes()));
        let reason = LeftOutReason::Unreadable.into();
        left_out.extend(unreadable.map(|path| LeftOut { path, reason }));
        Self { changes, left_out }
    }
}

/// Whether the snapshot lacks the path only because it could not read it, or a folder above it.
fn is_among(unreadable: &[String], workdir: &str, path: &[u8]) -> bool {
    let path = format!("{}/{}/", workdir.trim_end_matches('/'), String::from_utf8_lossy(path));
    let mut names = unreadable.iter().filter_map(|line| line.rsplit_once(": "));
    names.any(|(name, _)| path.starts_with(&format!("{name}/")))
}
