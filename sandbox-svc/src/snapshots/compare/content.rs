//! Reads the content of a snapshot's files and links.

use berth_tree::Kind;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use sha2::{Digest, Sha256};

use super::patch::Mode;
use crate::snapshots::format::{Hole, Item};
use crate::snapshots::packs::{self, CHUNK_BYTES};
use crate::snapshots::{Result, Store};

pub fn mode(item: &Item) -> Mode {
    if item.entry.kind() == Kind::Link {
        Mode::Link
    } else if item.entry.mode & 0o100 != 0 {
        Mode::Executable
    } else {
        Mode::Plain
    }
}

/// The length of what [`Reader::pieces`] gives.
pub fn length(item: &Item) -> u64 {
    let stored = item.data_bytes() + link_target(item).len() as u64;
    item.holes.iter().fold(stored, |sum, hole| sum.saturating_add(hole.length))
}

/// Compares what git does: content, type and the permission to execute.
pub fn is_same(a: &Item, b: &Item) -> bool {
    let hashes = a.chunks.iter().map(|chunk| &chunk.hash);
    mode(a) == mode(b)
        && link_target(a) == link_target(b)
        && a.holes == b.holes
        && hashes.eq(b.chunks.iter().map(|chunk| &chunk.hash))
}

fn link_target(item: &Item) -> &[u8] {
    if mode(item) == Mode::Link { &item.entry.target } else { &[] }
}

/// Reads many items in one pass, so that small neighbours share a request to the store. Each must
/// be read whole, in the order given.
pub struct Reader<'a> {
    chunks: BoxStream<'a, Result<Bytes>>,
}

pub struct Pieces<'a, 'b> {
    reader: &'b mut Reader<'a>,
    holes: &'b [Hole],
    chunks_left: usize,
    /// Read from the store, and not yet returned.
    data: Bytes,
    position: u64,
    zeros_left: u64,
}

impl<'a> Reader<'a> {
    pub fn new(store: &'a Store, tenant: &'a str, items: &[&Item]) -> Self {
        let chunks = items.iter().flat_map(|item| &item.chunks).cloned().collect();
        Self { chunks: packs::read(store, tenant, chunks).boxed() }
    }

    /// A file's content with its holes filled, or a link's target.
    pub fn pieces<'b>(&'b mut self, item: &'b Item) -> Pieces<'a, 'b> {
        Pieces {
            reader: self,
            holes: &item.holes,
            chunks_left: item.chunks.len(),
            data: Bytes::copy_from_slice(link_target(item)),
            position: 0,
            zeros_left: 0,
        }
    }

    pub async fn bytes(&mut self, item: &Item) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length(item) as usize);
        let mut pieces = self.pieces(item);
        while let Some(piece) = pieces.next().await? {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }

    /// The digest that an upload reports.
    pub async fn digest(&mut self, item: &Item) -> Result<String> {
        let mut hasher = Sha256::new();
        let mut pieces = self.pieces(item);
        while let Some(piece) = pieces.next().await? {
            hasher.update(&piece);
            // A hole takes no I/O, so a large one would otherwise hold the thread.
            tokio::task::coop::consume_budget().await;
        }
        let prefix = if mode(item) == Mode::Link { "link:" } else { "" };
        Ok(format!("{prefix}{}", hex::encode(hasher.finalize())))
    }
}

impl Pieces<'_, '_> {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            if self.zeros_left > 0 {
                let length = self.zeros_left.min(CHUNK_BYTES as u64);
                self.zeros_left -= length;
                return Ok(Some(vec![0; length as usize].into()));
            }
            if let [hole, rest @ ..] = self.holes
                && hole.offset <= self.position
            {
                self.holes = rest;
                self.zeros_left = hole.length;
                self.position += hole.length;
            } else if !self.data.is_empty() {
                let before_hole =
                    self.holes.first().map_or(u64::MAX, |hole| hole.offset - self.position);
                let length = before_hole.min(self.data.len() as u64);
                self.position += length;
                return Ok(Some(self.data.split_to(length as usize)));
            } else if self.chunks_left > 0 {
                self.chunks_left -= 1;
                self.data = self.reader.chunks.try_next().await?.unwrap_or_default();
            } else {
                return Ok(None);
            }
        }
    }
}
