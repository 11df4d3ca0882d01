//! The messages in the store. Their tags are permanent.

use std::collections::BTreeMap;

use berth_api::sandbox::v1::Snapshot;
use berth_tree::Entry;
use bytes::Bytes;
use prost::Message;

/// The one object that names a snapshot.
#[derive(Clone, PartialEq, Message)]
pub struct Root {
    #[prost(message, required, tag = "1")]
    pub snapshot: Snapshot,
    /// Tells this snapshot from any other that has had the same id.
    #[prost(string, tag = "2")]
    pub nonce: String,
    /// Chunks that each hold a [`Page`], in order.
    #[prost(message, repeated, tag = "3")]
    pub pages: Vec<Chunk>,
    /// The length of every pack that the pages or the files lie in.
    #[prost(btree_map = "fixed64, uint64", tag = "4")]
    pub packs: BTreeMap<u64, u64>,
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
    #[prost(message, repeated, tag = "2")]
    pub chunks: Vec<Chunk>,
}

/// Some bytes, and where they are.
#[derive(Clone, PartialEq, Message)]
pub struct Chunk {
    /// BLAKE3.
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
