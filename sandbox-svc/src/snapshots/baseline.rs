//! What a sandbox's files were when it last matched a snapshot.
//!
//! This is only a cache: without it the next snapshot or restore copies everything.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use berth_tree::{Entry, Kind};
use bytes::Bytes;
use prost::Message;

use super::format::{Chunk, Item};
use super::{Room, Root};

/// A pack this small is not worth moving out of.
const SMALL_PACK_BYTES: u64 = 1 << 20;

#[derive(Message)]
pub struct Baseline {
    #[prost(message, required, tag = "1")]
    pub root: Root,
    /// The snapshot's listing, sorted by path, with the version of each file in this sandbox.
    #[prost(message, repeated, tag = "2")]
    pub items: Vec<Item>,
}

impl Baseline {
    pub async fn load(path: &Path, room: &mut Room<'_>) -> Self {
        room.fit(0, tokio::fs::metadata(path).await.map_or(0, |file| file.len() as usize)).await;
        let stored = tokio::fs::read(path).await.map(Bytes::from).unwrap_or_default();
        // It is written in place and not synced, so a crash can leave any mixture.
        let body = stored.slice(stored.len().min(blake3::OUT_LEN)..);
        let intact = stored.starts_with(blake3::hash(&body).as_bytes());
        intact.then(|| Self::decode(body).ok()).flatten().unwrap_or_default()
    }

    pub async fn save(&self, path: &Path) {
        let body = self.encode_to_vec();
        if let Err(error) =
            tokio::fs::write(path, [blake3::hash(&body).as_bytes(), &body[..]].concat()).await
        {
            tracing::warn!(%error, "cannot keep a baseline, so the next snapshot will be slower");
        }
    }

    /// The content of a file that has certainly not changed since.
    pub fn content_of(&self, file: &Entry) -> Option<&[Chunk]> {
        let found = self.items.binary_search_by(|item| item.entry.path.cmp(&file.path)).ok()?;
        let item = &self.items[found];
        (file.version != 0 && item.entry == *file).then_some(&item.chunks)
    }

    /// Whether these are the same files. A folder's time changes with every temporary file in it.
    pub fn has_same_files(&self, items: &[Item]) -> bool {
        let same = |(a, b): (&Item, &Item)| {
            let modified = if a.entry.kind() == Kind::Directory { a } else { b }.entry.modified;
            a.entry == Entry { version: a.entry.version, modified, ..b.entry.clone() }
                && a.chunks
                    .iter()
                    .map(|chunk| &chunk.hash)
                    .eq(b.chunks.iter().map(|chunk| &chunk.hash))
        };
        self.items.len() == items.len() && self.items.iter().zip(items).all(same)
    }

    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.items.iter().flat_map(|item| &item.chunks).chain(&self.root.pages)
    }

    /// The packs that are mostly dead. The next snapshot stores their live chunks afresh, or one
    /// small file would keep megabytes from ever being collected.
    pub fn sparse_packs(&self) -> BTreeSet<u64> {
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
