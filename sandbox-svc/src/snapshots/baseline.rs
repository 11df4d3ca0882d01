//! A sandbox's baseline: the listing of the snapshot that it last matched, kept in the data
//! directory.
//!
//! This is only a cache. Without it, the next snapshot or restore copies everything.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use berth_tree::Entry;
use bytes::Bytes;
use prost::Message;

use super::format::{Chunk, Item, looks_same};
use super::store::blocking;
use super::{Root, reserve};

/// A pack this small is never treated as sparse.
const SMALL_PACK_BYTES: u64 = 1 << 20;

#[derive(Message)]
pub struct Baseline {
    #[prost(message, required, tag = "1")]
    pub(super) root: Root,
    /// The snapshot's listing, sorted by path, with the version of each file in this sandbox.
    #[prost(message, repeated, tag = "2")]
    pub(super) items: Vec<Item>,
}

impl Baseline {
    pub(super) async fn stored_bytes(path: &Path) -> u64 {
        tokio::fs::metadata(path).await.map_or(0, |file| file.len())
    }

    pub(super) async fn load(path: &Path) -> Self {
        let stored = tokio::fs::read(path).await.map(Bytes::from).unwrap_or_default();
        // The file is written in place and not synced, so a crash can corrupt it. The hash detects
        // that.
        let body = stored.slice(stored.len().min(blake3::OUT_LEN)..);
        let intact = stored.starts_with(blake3::hash(&body).as_bytes());
        intact.then(|| Self::decode(body).ok()).flatten().unwrap_or_default()
    }

    /// The root at the start of a stored baseline, without the listing that follows it.
    pub fn peek(path: &Path) -> Option<Root> {
        let mut file = File::open(path).ok()?;
        let mut start = Vec::new();
        (&mut file).take(64).read_to_end(&mut start).ok()?;
        // Skip the hash and the field's key.
        let mut field = start.get(blake3::OUT_LEN + 1..)?.to_vec();
        let length = prost::decode_length_delimiter(&field[..]).ok()?;
        file.take(length as u64).read_to_end(&mut field).ok()?;
        Root::decode_length_delimited(&field[..]).ok()
    }

    pub(super) async fn save(&self, path: &Path) {
        let body = self.encode_to_vec();
        let path = path.to_owned();
        let write = move || {
            let _ = fs::remove_file(&path);
            reserve::check(path.parent().unwrap_or(&path), body.len() as u64, body.len() as u64)?;
            let written = fs::write(&path, [blake3::hash(&body).as_bytes(), &body[..]].concat());
            Ok(written.inspect_err(|_| drop(fs::remove_file(&path)))?)
        };
        if let Err(error) = blocking(write).await {
            tracing::warn!(%error, "cannot keep a baseline, so the next snapshot will be slower");
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.root.nonce.is_empty()
    }

    pub(super) fn has_same_files(&self, items: &[Item]) -> bool {
        self.items.len() == items.len()
            && self.items.iter().zip(items).all(|(a, b)| a.is_same_as(b))
    }

    /// Copies the version of each file that is the same in `others`. Returns whether any version
    /// changed.
    pub(super) fn update_versions(&mut self, others: &[Item]) -> bool {
        let mut changed = false;
        for item in &mut self.items {
            if let Some(other) =
                find(others, &item.entry.path).filter(|other| other.is_same_as(item))
            {
                changed |= item.entry.version != other.entry.version;
                item.entry.version = other.entry.version;
            }
        }
        changed
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.items.iter().flat_map(|item| &item.chunks).chain(&self.root.pages)
    }

    /// The packs that are mostly unused. The next snapshot stores their live chunks again, since
    /// otherwise one small file could keep megabytes from being collected.
    pub(super) fn sparse_packs(&self) -> BTreeSet<u64> {
        let mut live = HashMap::<u64, u64>::new();
        for chunk in self.chunks() {
            *live.entry(chunk.pack).or_default() += u64::from(chunk.length);
        }
        let is_sparse = |pack: &u64, length: u64| {
            length > SMALL_PACK_BYTES && live.get(pack).is_none_or(|live| live * 4 < length)
        };
        let packs = self.root.packs.iter();
        packs.filter(|(pack, length)| is_sparse(pack, **length)).map(|(pack, _)| *pack).collect()
    }
}

pub fn find<'a>(sorted: &'a [Item], path: &[u8]) -> Option<&'a Item> {
    sorted.binary_search_by(|item| item.entry.path[..].cmp(path)).ok().map(|found| &sorted[found])
}

/// The item for `file`, if the file has certainly not changed since that item was listed.
pub fn unchanged<'a>(sorted: &'a [Item], file: &Entry) -> Option<&'a Item> {
    find(sorted, &file.path).filter(|item| {
        file.version != 0
            && file.version == item.entry.version
            && looks_same(&item.entry, file)
            && !item.is_hard_link()
    })
}
