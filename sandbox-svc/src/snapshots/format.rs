//! The messages in the snapshot store. Their tags must never change.

use std::collections::BTreeMap;

use berth_api::sandbox::v1::Snapshot;
use berth_tree::{Entry, Kind, is_in_volumes};
use bytes::Bytes;
use prost::Message;

use super::Origin;
use super::extents::Extents;

/// The first page of a snapshot that has holes or hard links. It does not decode, so a release that
/// supports neither refuses the snapshot instead of restoring wrong content.
pub const MARKER_PAGE: &[u8] = b"\0holes and hard links";
/// The same for a snapshot with a layer, owners, pipes or extended attributes.
pub const LAYER_MARKER_PAGE: &[u8] = b"\0whole file system";

/// The protobuf header of field 15 with a length of 32. That field ends a stored root, and holds
/// the hash of everything before it.
const CHECKSUM_FIELD: [u8; 2] = [15 << 3 | 2, 32];

/// A snapshot's top-level object, stored under its id.
#[derive(Clone, PartialEq, Message)]
pub struct Root {
    #[prost(message, required, tag = "1")]
    pub snapshot: Snapshot,
    /// Distinguishes this snapshot from any other that has had the same id.
    #[prost(string, tag = "2")]
    pub nonce: String,
    /// Chunks that each hold a [`Page`], in order.
    #[prost(message, repeated, tag = "3")]
    pub pages: Vec<Chunk>,
    /// The length of every pack that the pages or the files lie in.
    #[prost(btree_map = "fixed64, uint64", tag = "4")]
    pub packs: BTreeMap<u64, u64>,
    /// The parts of those packs that it uses. Unset means all of them.
    #[prost(message, optional, tag = "5")]
    pub extents: Option<Extents>,
    /// The files' bytes without holes, each file counted once. Unset means `size_bytes`.
    #[prost(uint64, optional, tag = "6")]
    pub data_bytes: Option<u64>,
    /// Whether files were still being moved during the last pass, so that some may be missing.
    #[prost(bool, tag = "7")]
    pub missed_some: bool,
    /// The labels of its sandbox.
    #[prost(btree_map = "string, string", tag = "8")]
    pub labels: BTreeMap<String, String>,
    /// Unset by older releases, whose snapshots hold only the volumes.
    #[prost(message, optional, tag = "9")]
    pub origin: Option<Origin>,
}

impl Root {
    pub(super) fn needs(&self) -> Extents {
        self.extents.clone().unwrap_or_else(|| Extents::whole(self.packs.keys().copied()))
    }

    pub(super) fn listing_bytes(&self) -> u64 {
        self.pages.iter().map(|page| u64::from(page.length)).sum()
    }

    pub(super) fn to_bytes(&self) -> Bytes {
        let body = self.encode_to_vec();
        [&body[..], &checksum(&body)].concat().into()
    }

    /// Returns `None` if the root is damaged. Data outside `extents` gets erased, so a root that
    /// has them must also have a valid checksum.
    pub(super) fn from_bytes(bytes: Bytes) -> Option<Self> {
        let root = Self::decode(bytes.clone()).ok()?;
        let body = bytes.len().saturating_sub(CHECKSUM_FIELD.len() + blake3::OUT_LEN);
        let intact = root.extents.is_none() || bytes[body..] == checksum(&bytes[..body]);
        (intact && !root.packs.is_empty()).then_some(root)
    }
}

fn checksum(body: &[u8]) -> Vec<u8> {
    [&CHECKSUM_FIELD[..], blake3::hash(body).as_bytes()].concat()
}

/// Part of the listing, which is sorted by path.
#[derive(Clone, PartialEq, Message)]
pub struct Page {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Item>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Item {
    #[prost(message, required, tag = "1")]
    pub entry: Entry,
    /// A file's content without its holes. Only the first of a file's names has any.
    #[prost(message, repeated, tag = "2")]
    pub chunks: Vec<Chunk>,
    /// Sorted by offset.
    #[prost(message, repeated, tag = "3")]
    pub holes: Vec<Hole>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Hole {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(uint64, tag = "2")]
    pub length: u64,
}

impl Item {
    pub fn without_content(entry: Entry) -> Self {
        Self { entry, chunks: Vec::new(), holes: Vec::new() }
    }

    /// Whether it is another name of an earlier file.
    pub fn is_hard_link(&self) -> bool {
        self.entry.kind() == Kind::File && !self.entry.target.is_empty()
    }

    pub fn is_plain(&self) -> bool {
        self.holes.is_empty() && !self.is_hard_link()
    }

    /// Whether a release that saves only the volumes would restore it wrongly.
    pub fn needs_layer(&self) -> bool {
        let entry = &self.entry;
        !is_in_volumes(&entry.path)
            || entry.owner.is_some()
            || !entry.attributes.is_empty()
            || entry.is_partial
            || matches!(entry.kind(), Kind::Inherited | Kind::Pipe)
    }

    pub fn data_bytes(&self) -> u64 {
        self.chunks.iter().map(|chunk| u64::from(chunk.length)).sum()
    }

    /// Whether the two look the same to a user, ignoring a directory's modification time.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let hashes = self.chunks.iter().map(|chunk| &chunk.hash);
        looks_same(&self.entry, &other.entry)
            && self.entry.target == other.entry.target
            && self.entry.attributes == other.entry.attributes
            && self.holes == other.holes
            && hashes.eq(other.chunks.iter().map(|chunk| &chunk.hash))
    }
}

/// Compares everything but content, attributes and link targets. A directory's time is ignored,
/// since every temporary file in it changes that.
pub fn looks_same(a: &Entry, b: &Entry) -> bool {
    (&a.path, a.kind, a.mode, a.size, a.owner) == (&b.path, b.kind, b.mode, b.size, b.owner)
        && a.is_partial == b.is_partial
        && (a.modified == b.modified || a.kind() == Kind::Directory)
}

/// A piece of content, and its place in a pack.
#[derive(Clone, PartialEq, Message)]
pub struct Chunk {
    /// The BLAKE3 hash of the content.
    #[prost(bytes = "bytes", tag = "1")]
    pub hash: Bytes,
    #[prost(fixed64, tag = "2")]
    pub pack: u64,
    #[prost(uint32, tag = "3")]
    pub offset: u32,
    #[prost(uint32, tag = "4")]
    pub length: u32,
}

impl Chunk {
    pub fn end(&self) -> u64 {
        u64::from(self.offset) + u64::from(self.length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flipped_bit_makes_a_root_need_less() {
        let chunk = Chunk { pack: 7, offset: 10, length: 20, ..Default::default() };
        let extents = Extents::of_chunks([&chunk]);
        let root = Root { packs: [(7, 30)].into(), extents: Some(extents), ..Default::default() };
        let bytes = root.to_bytes();
        assert_eq!(Root::from_bytes(bytes.clone()), Some(root.clone()));
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            if let Some(read) = Root::from_bytes(flipped.into()) {
                assert!(root.needs().without(&read.needs()).is_empty(), "bit {bit}");
            }
        }
    }

    #[test]
    fn the_marker_is_not_a_page() {
        assert!(Page::decode(MARKER_PAGE).is_err() && Page::decode(LAYER_MARKER_PAGE).is_err());
    }
}
