//! Gathers new chunks into packs, and reads chunks back out of them.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;

use super::format::Chunk;
use super::store::{CONCURRENT_READS, pack_path};
use super::{Result, SnapshotError, Store};

pub const CHUNK_BYTES: usize = 1 << 20;
const PACK_BYTES: usize = 8 << 20;

/// The most that one read takes from a pack.
const READ_BYTES: u64 = 2 << 20;

pub struct PackWriter<'a> {
    store: &'a Store,
    tenant: &'a str,
    /// What need not be stored again, by hash.
    known: HashMap<Bytes, Chunk>,
    pack: u64,
    content: Vec<u8>,
    written: BTreeMap<u64, u64>,
}

impl<'a> PackWriter<'a> {
    pub fn new(store: &'a Store, tenant: &'a str, known: impl Iterator<Item = Chunk>) -> Self {
        let known = known.map(|chunk| (chunk.hash.clone(), chunk)).collect();
        Self { store, tenant, known, pack: mint(), content: Vec::new(), written: BTreeMap::new() }
    }

    pub async fn add(&mut self, data: &[u8]) -> Result<Chunk> {
        let hash = Bytes::copy_from_slice(blake3::hash(data).as_bytes());
        if let Some(chunk) = self.known.get(&hash) {
            return Ok(chunk.clone());
        }
        if self.content.len() + data.len() > PACK_BYTES {
            self.flush().await?;
        }
        let (offset, length) = (self.content.len() as u32, data.len() as u32);
        let chunk = Chunk { hash: hash.clone(), pack: self.pack, offset, length };
        self.content.extend_from_slice(data);
        self.known.insert(hash, chunk.clone());
        Ok(chunk)
    }

    /// Returns the length of each pack that was written.
    pub async fn finish(mut self) -> Result<BTreeMap<u64, u64>> {
        self.flush().await?;
        Ok(self.written)
    }

    async fn flush(&mut self) -> Result<()> {
        let content = std::mem::take(&mut self.content);
        if !content.is_empty() {
            self.written.insert(self.pack, content.len() as u64);
            self.store.objects.put(&pack_path(self.tenant, self.pack), content.into()).await?;
            self.pack = mint();
        }
        Ok(())
    }
}

/// A pack's name is random, not its hash: then none is ever written while it is being collected.
fn mint() -> u64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    high ^ low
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
    let reads = stream::iter(runs).map(move |run| read_run(store, tenant, run));
    let contents = reads.buffered(CONCURRENT_READS);
    contents.map_ok(|run| stream::iter(run.into_iter().map(Ok))).try_flatten()
}

/// Whether one read can take in `next` too. Skipping a small gap is cheaper than a second read.
fn continues(run: &[Chunk], next: &Chunk) -> bool {
    let (first, last) = (&run[0], &run[run.len() - 1]);
    next.pack == last.pack
        && u64::from(next.offset) >= last.end()
        && next.end() - u64::from(first.offset) <= READ_BYTES
}

async fn read_run(store: &Store, tenant: &str, run: Vec<Chunk>) -> Result<Vec<Bytes>> {
    let contents = try_read_run(store, tenant, &run).await;
    if let Err(SnapshotError::Damaged(_)) = contents {
        store.note_damage(tenant, run[0].pack).await;
    }
    contents
}

async fn try_read_run(store: &Store, tenant: &str, run: &[Chunk]) -> Result<Vec<Bytes>> {
    let (start, end) = (u64::from(run[0].offset), run[run.len() - 1].end());
    let path = pack_path(tenant, run[0].pack);
    let bytes = match store.objects.get_range(&path, start..end).await {
        Err(object_store::Error::NotFound { .. }) => {
            return Err(SnapshotError::Damaged(format!("{path} is missing")));
        }
        Err(_) if store.objects.head(&path).await.is_ok_and(|pack| pack.size < end) => {
            return Err(SnapshotError::Damaged(format!("{path} is cut short")));
        }
        bytes => bytes?,
    };
    let cut = |chunk: &Chunk| {
        let range = (u64::from(chunk.offset) - start) as usize..(chunk.end() - start) as usize;
        let data = bytes.get(range).filter(|data| blake3::hash(data) == chunk.hash[..])?;
        Some(bytes.slice_ref(data))
    };
    let contents = run.iter().map(cut).collect::<Option<_>>();
    contents.ok_or_else(|| SnapshotError::Damaged(format!("{path} does not match its hashes")))
}
