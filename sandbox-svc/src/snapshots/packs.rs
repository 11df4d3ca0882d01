//! Gathers new chunks into packs, and reads chunks back out of them. Every chunk that is read is
//! checked against its hash.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use tokio::sync::SemaphorePermit;

use super::error::Damage;
use super::format::Chunk;
use super::notes::NoteGuard;
use super::store::{CONCURRENT_READS, pack_path};
use super::{Result, SnapshotError, Store, reserve};

pub const CHUNK_BYTES: usize = 1 << 20;
const PACK_BYTES: usize = 8 << 20;

/// The most that one read takes from a pack.
const READ_BYTES: u64 = 2 << 20;

pub struct PackWriter<'a> {
    store: &'a Store,
    pin: &'a Arc<NoteGuard>,
    /// The chunks that are already stored, by hash.
    known: HashMap<Bytes, Chunk>,
    content: Vec<u8>,
    /// The memory that lets `content` grow to a full pack. If none is free, smaller packs are
    /// written instead of waiting.
    buffer: Option<SemaphorePermit<'a>>,
    written: BTreeMap<u64, u64>,
}

impl<'a> PackWriter<'a> {
    pub fn new(
        store: &'a Store,
        pin: &'a Arc<NoteGuard>,
        known: impl Iterator<Item = Chunk>,
    ) -> Self {
        let known = known.map(|chunk| (chunk.hash.clone(), chunk)).collect();
        Self { store, pin, known, content: Vec::new(), buffer: None, written: BTreeMap::new() }
    }

    pub async fn add(&mut self, data: &[u8]) -> Result<Chunk> {
        let hash = Bytes::copy_from_slice(blake3::hash(data).as_bytes());
        if let Some(chunk) = self.known.get(&hash) {
            return Ok(chunk.clone());
        }
        if !self.make_space(self.content.len() + data.len()) {
            self.flush().await?;
        }
        let offset = self.content.len() as u32;
        let length = data.len() as u32;
        let chunk = Chunk { hash: hash.clone(), pack: self.pack(), offset, length };
        self.content.extend_from_slice(data);
        self.known.insert(hash, chunk.clone());
        Ok(chunk)
    }

    /// Returns the length of each pack that was written.
    pub async fn finish(mut self) -> Result<BTreeMap<u64, u64>> {
        self.flush().await?;
        Ok(self.written)
    }

    fn pack(&self) -> u64 {
        self.pin.id.wrapping_add(self.written.len() as u64)
    }

    fn make_space(&mut self, length: usize) -> bool {
        if (CHUNK_BYTES + 1..=PACK_BYTES).contains(&length) && self.buffer.is_none() {
            self.buffer = self.store.memory.try_buffer(PACK_BYTES);
        }
        if self.buffer.is_none() {
            return length <= CHUNK_BYTES;
        }
        self.content.reserve_exact(PACK_BYTES.saturating_sub(self.content.len()));
        length <= PACK_BYTES
    }

    async fn flush(&mut self) -> Result<()> {
        let pack = self.pack();
        let content = std::mem::take(&mut self.content);
        if content.is_empty() {
            return Ok(());
        }
        let length = content.len() as u64;
        self.written.insert(pack, length);
        let _claim = match self.store.directory.clone() {
            Some(directory) => {
                Some(reserve::claim(directory, length, self.written.values().sum()).await?)
            }
            None => None,
        };
        self.pin.put_pack(pack, content.into()).await?;
        self.buffer = None;
        Ok(())
    }
}

/// The content of each chunk, in order and checked against its hash.
pub fn read<'a>(
    store: &'a Store,
    tenant: &'a str,
    chunks: Vec<Chunk>,
) -> impl Stream<Item = Result<Bytes>> + Send + 'a {
    let mut runs: Vec<Vec<Chunk>> = Vec::new();
    for chunk in chunks {
        match runs.last_mut() {
            Some(run) if continues(run, &chunk) => run.push(chunk),
            _ => runs.push(vec![chunk]),
        }
    }
    // Reading ahead takes memory. If none is free, read one run at a time.
    let longest = runs.iter().map(|run| run[run.len() - 1].end() - u64::from(run[0].offset)).max();
    let ahead = CONCURRENT_READS.min(runs.len()) * longest.unwrap_or(0) as usize;
    let buffer = store.memory.try_buffer(ahead);
    let concurrency = if buffer.is_some() { CONCURRENT_READS } else { 1 };
    let reads = stream::iter(runs).map(move |run| {
        let _held = &buffer;
        read_run(store, tenant, run)
    });
    let contents = reads.buffered(concurrency);
    contents.map_ok(|run| stream::iter(run.into_iter().map(Ok))).try_flatten()
}

/// Whether `next` can be added to the same read. Skipping a small gap is cheaper than a second
/// read.
fn continues(run: &[Chunk], next: &Chunk) -> bool {
    let first = &run[0];
    let last = &run[run.len() - 1];
    next.pack == last.pack
        && u64::from(next.offset) >= last.end()
        && next.end() - u64::from(first.offset) <= READ_BYTES
}

async fn read_run(store: &Store, tenant: &str, run: Vec<Chunk>) -> Result<Vec<Bytes>> {
    let contents = try_read_run(store, tenant, &run).await;
    if let Err(SnapshotError::Damaged(_)) = contents {
        store.mark_damaged(tenant, run[0].pack).await;
    }
    contents
}

async fn try_read_run(store: &Store, tenant: &str, run: &[Chunk]) -> Result<Vec<Bytes>> {
    let start = u64::from(run[0].offset);
    let end = run[run.len() - 1].end();
    let path = pack_path(tenant, run[0].pack);
    let bytes = match store.objects.get_range(&path, start..end).await {
        Err(object_store::Error::NotFound { .. }) => {
            return Err(SnapshotError::Damaged(Damage::PackMissing(path)));
        }
        Err(_) if store.objects.head(&path).await.is_ok_and(|pack| pack.size < end) => {
            return Err(SnapshotError::Damaged(Damage::PackTruncated(path)));
        }
        bytes => bytes?,
    };
    let cut = |chunk: &Chunk| {
        let range = (u64::from(chunk.offset) - start) as usize..(chunk.end() - start) as usize;
        let data = bytes.get(range).filter(|data| blake3::hash(data) == chunk.hash[..])?;
        Some(bytes.slice_ref(data))
    };
    let contents = run.iter().map(cut).collect::<Option<_>>();
    contents.ok_or(SnapshotError::Damaged(Damage::HashMismatch(path)))
}
