//! The two sides of a comparison. Paths are relative to the work folder, and a folder's ends with `/`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use berth_api::sandbox::v1::SnapshotPart;
use berth_tree::Kind;

use super::content::{Reader, length};
use super::plan::MAX_TOTAL_BYTES;
use crate::snapshots::format::Item;
use crate::snapshots::listing::{State, join, state_in};
use crate::snapshots::{Result, Store};

/// The work folder in one snapshot.
#[derive(Clone, Default)]
pub struct Tree {
    pub files: BTreeMap<Vec<u8>, Arc<Item>>,
    pub folders: BTreeSet<Vec<u8>>,
}

/// Files from several snapshots.
#[derive(Default)]
pub struct Earlier {
    pub files: BTreeMap<Vec<u8>, Version>,
    pub folders: BTreeSet<Vec<u8>>,
    /// Folders whose files may have changed before their snapshot, and have no digests to tell.
    pub unverified: BTreeSet<Vec<u8>>,
}

#[derive(Clone)]
pub struct Version {
    /// `None` if the snapshot does not have the file as it was uploaded.
    pub item: Option<Arc<Item>>,
    /// What the upload reported. Empty if there is none.
    pub digest: String,
}

/// The folders that hold a path, from the work folder itself inwards. A folder holds itself.
pub fn folders_of(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    (0..=path.len()).filter(|end| *end == 0 || path[end - 1] == b'/').map(|end| &path[..end])
}

impl Tree {
    /// `image` supplies what the listing inherits.
    pub fn new(listing: Vec<Item>, workdir: &str, image: &Self) -> Self {
        let prefix = join(workdir.as_bytes(), b"");
        let is_inherited = |path: &[u8]| {
            let path = [&prefix, path.strip_suffix(b"/").unwrap_or(path)].concat();
            state_in(&listing, &path) == State::Inherited
        };
        let mut tree = image.clone();
        tree.files.retain(|path, _| is_inherited(path));
        tree.folders.retain(|path| is_inherited(path));

        let items = Vec::from_iter(listing.into_iter().map(Arc::new));
        for item in &items {
            let Some(path) = item.entry.path.strip_prefix(&prefix[..]) else { continue };
            match item.entry.kind() {
                Kind::Directory if !path.is_empty() => {
                    tree.folders.insert([path, b"/"].concat());
                    continue;
                }
                Kind::Directory | Kind::Inherited | Kind::Pipe => continue,
                Kind::File | Kind::Link => {}
            }
            // Only a file's first name has its content.
            let mut with_content = item;
            if item.is_hard_link()
                && let Ok(first) =
                    items.binary_search_by(|it| it.entry.path.cmp(&item.entry.target))
            {
                with_content = &items[first];
            }
            tree.files.insert(path.into(), with_content.clone());
        }
        tree
    }

    pub fn has_folder(&self, folder: &[u8]) -> bool {
        folder.is_empty() || self.folders.contains(folder)
    }

    pub fn is_empty_folder(&self, folder: &[u8]) -> bool {
        let file = self.files.range(folder.to_vec()..).next().map(|(path, _)| path);
        let subfolder = self.folders.range(folder.to_vec()..).nth(1);
        !file.into_iter().chain(subfolder).any(|path| path.starts_with(folder))
    }

    /// The files that `part` names. An upload reports a name that is not UTF-8 with replacement
    /// characters, and a folder in place of files that are too many to list.
    pub fn take(self, part: &SnapshotPart, workdir: &str) -> Earlier {
        let prefix = format!("{}/", workdir.trim_end_matches('/'));
        let mut taken = Earlier { folders: self.folders, ..Default::default() };
        let mut files = HashMap::new();
        let mut folders = HashSet::new();
        if part.files.is_empty() {
            folders.insert(Vec::new());
        }
        for file in &part.files {
            let as_folder = format!("{}/", file.path);
            let Some(folder) = as_folder.strip_prefix(&prefix) else { continue };
            if file.digest.is_empty() && taken.has_folder(folder.as_bytes()) {
                folders.insert(folder.as_bytes().to_vec());
            } else if let Some(path) = folder.strip_suffix('/') {
                files.insert(path.to_owned(), &file.digest);
            }
        }

        let mut absent = files.clone();
        for (path, item) in self.files {
            let name = String::from_utf8_lossy(&path).into_owned();
            absent.remove(&name);
            let digest = match files.get(&name) {
                // Such a name may stand for several files, so its digest says nothing.
                Some(_) if name.as_bytes() != path => String::new(),
                Some(digest) => digest.to_string(),
                None if folders_of(&path).any(|folder| folders.contains(folder)) => String::new(),
                None => continue,
            };
            if part.verify && digest.is_empty() && files.contains_key(&name) {
                taken.files.insert(path, Version { item: None, digest });
            } else {
                taken.files.insert(path, Version { item: Some(item), digest });
            }
        }
        for (name, digest) in absent {
            taken.files.insert(name.into(), Version { item: None, digest: digest.clone() });
        }
        if part.verify {
            taken.unverified.extend(folders);
        }
        taken
    }
}

impl Earlier {
    pub fn has_folder(&self, folder: &[u8]) -> bool {
        folder.is_empty() || self.folders.contains(folder)
    }

    pub fn extend(&mut self, later: Self) {
        self.files.extend(later.files);
        self.folders.extend(later.folders);
        self.unverified.extend(later.unverified);
    }

    /// Drops the content of each file that does not match its digest.
    pub async fn verify(&mut self, store: &Store, tenant: &str) -> Result<()> {
        let mut budget = MAX_TOTAL_BYTES;
        let mut checks = Vec::new();
        for version in self.files.values_mut() {
            if !version.digest.is_empty()
                && let Some(item) = version.item.take()
                && let Some(left) = budget.checked_sub(length(&item))
            {
                budget = left;
                checks.push((version, item));
            }
        }
        let items = Vec::from_iter(checks.iter().map(|(_, item)| &**item));
        let mut reader = Reader::new(store, tenant, &items);
        for (version, item) in checks {
            if reader.digest(&item).await? == version.digest {
                version.item = Some(item);
            }
        }
        Ok(())
    }
}
