//! Where snapshots are kept. Any number of services may share a store.
//!
//! ```text
//! id                              identifies the store
//! tenants/TENANT/snapshots/ID     a snapshot's root
//! tenants/TENANT/packs/PACK       chunks, end to end; those that no root needs become zeros
//! tenants/TENANT/trash/NONCE      what a deleted snapshot used, until that has been freed
//! tenants/TENANT/pins/ID          what a copy in progress uses
//! tenants/TENANT/condemned/ID     what a collection in progress may erase
//! tenants/TENANT/damaged/PACK     empty; says that the pack is not to be reused
//! ```

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use tokio::sync::OnceCell;

use super::collect::KnownRoots;
use super::error::{Damage, Interruption};
use super::in_flight::InFlight;
use super::memory::MemoryBudget;
use super::notes::Notes;
use super::{Result, Root, SnapshotError};
use crate::ids::Key;

/// Begins the id of a snapshot that a service keeps for itself. No client can name or list one.
pub const PRIVATE: char = '.';

pub(super) const SNAPSHOTS: &str = "snapshots";
pub(super) const TRASH: &str = "trash";
pub(super) const DAMAGED: &str = "damaged";
pub(super) const PINS: &str = "pins";
pub(super) const CONDEMNED: &str = "condemned";
pub(super) const PACKS: &str = "packs";
pub(super) const CONCURRENT_READS: usize = 8;

/// The longest that saving or restoring may take.
pub(super) const MAX_COPY_TIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub enum Location {
    Directory(PathBuf),
    S3 { bucket: String, prefix: String },
}

#[derive(Debug, thiserror::Error)]
#[error("expected a directory or s3://BUCKET/PREFIX")]
pub struct InvalidLocation;

impl FromStr for Location {
    type Err = InvalidLocation;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        match text.split_once("://") {
            None if !text.is_empty() => Ok(Self::Directory(text.into())),
            Some(("s3", rest)) if !rest.is_empty() && !rest.starts_with('/') => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.into() })
            }
            _ => Err(InvalidLocation),
        }
    }
}

pub struct Store {
    pub(super) objects: Arc<dyn ObjectStore>,
    /// The store's directory, unless it is a bucket.
    pub(super) directory: Option<PathBuf>,
    id: OnceCell<String>,
    pub(super) memory: MemoryBudget,
    /// Comparisons go at a client's pace, so they must not hold the memory that saves wait for.
    pub(super) comparison_memory: MemoryBudget,
    pub(super) notes: Arc<Notes>,
    pub(super) known_roots: KnownRoots,
    pub in_flight: InFlight,
}

impl Store {
    /// `instance` lets the service recognise what it left in the store when it last crashed.
    pub fn open(location: &Location, instance: &str) -> anyhow::Result<Self> {
        let mut directory = None;
        let objects: Arc<dyn ObjectStore> = match location {
            Location::Directory(path) => {
                let unusable = || format!("cannot keep snapshots in {}", path.display());
                DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(path)
                    .with_context(unusable)?;
                directory = Some(path.clone());
                Arc::new(LocalFileSystem::new_with_prefix(path)?.with_fsync(true))
            }
            Location::S3 { bucket, prefix } => {
                let retry_timeout = Duration::from_secs(20);
                let s3 = AmazonS3Builder::from_env()
                    .with_bucket_name(bucket)
                    .with_retry(RetryConfig { max_retries: 4, retry_timeout, ..Default::default() })
                    .build()
                    .context("cannot use S3 for snapshots; check the AWS_* variables")?;
                Arc::new(PrefixStore::new(s3, prefix.as_str()))
            }
        };
        Ok(Self { directory, ..Self::new(objects, instance) })
    }

    pub(super) fn new(objects: Arc<dyn ObjectStore>, instance: &str) -> Self {
        Self {
            notes: Notes::new(objects.clone(), instance),
            objects,
            directory: None,
            id: OnceCell::new(),
            memory: MemoryBudget::new(),
            comparison_memory: MemoryBudget::new(),
            known_roots: KnownRoots::default(),
            in_flight: InFlight::default(),
        }
    }

    /// The store's id, which is the same for every service that shares it. The first to ask
    /// generates it.
    pub async fn id(&self) -> Result<&str> {
        let id = self.id.get_or_try_init(async || {
            let path = Path::from("id");
            if self.read(&path).await?.is_none() {
                self.create(&path, uuid::Uuid::new_v4().to_string().into()).await?;
            }
            let id = self.objects.get(&path).await?.bytes().await?;
            Result::Ok(String::from_utf8_lossy(&id).into_owned())
        });
        Ok(id.await?)
    }

    /// The id, if the store has answered before.
    pub fn known_id(&self) -> Option<&str> {
        self.id.get().map(String::as_str)
    }

    pub async fn find(&self, key: &Key) -> Result<Option<Root>> {
        self.read_root(&path(&key.tenant, SNAPSHOTS, &key.id)).await
    }

    pub async fn get(&self, key: &Key) -> Result<Root> {
        self.find(key).await?.ok_or_else(|| SnapshotError::NotFound(key.id.clone()))
    }

    /// Up to `limit` snapshots whose ids follow `after`, and the last id if more follow that.
    pub async fn list(&self, after: &Key, limit: usize) -> Result<(Vec<Root>, Option<String>)> {
        let listed = self.list_objects(&after.tenant, SNAPSHOTS).await?;
        let ids = listed.iter().filter_map(|object| object.location.filename());
        let ids = ids.filter(|id| **id > *after.id && !id.starts_with(PRIVATE));
        let mut ids: Vec<_> = ids.map(String::from).collect();
        ids.sort_unstable();
        let more = (ids.len() > limit).then(|| ids[limit - 1].clone());
        let roots =
            stream::iter(ids).take(limit).map(async |id| self.find(&after.sibling(id)).await);
        let roots: Vec<_> = roots.buffered(CONCURRENT_READS).try_collect().await?;
        Ok((roots.into_iter().flatten().collect(), more))
    }

    /// The root, unless it is missing or damaged.
    pub async fn find_intact(&self, key: &Key) -> Result<Option<Root>> {
        match self.find(key).await {
            Err(SnapshotError::Damaged(_)) => Ok(None),
            found => found,
        }
    }

    /// Whether this exact snapshot still exists, rather than another with the same id.
    pub async fn still_has(&self, tenant: &str, root: &Root) -> Result<bool> {
        let key = Key { tenant: tenant.into(), id: root.snapshot.snapshot_id.clone() };
        Ok(self.find_intact(&key).await?.is_some_and(|found| found.nonce == root.nonce))
    }

    /// Runs a save or a restore, and fails it after [`MAX_COPY_TIME`].
    pub(super) async fn with_copy_timeout<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let timed_out = |_| SnapshotError::Interrupted(Interruption::TimedOut);
        tokio::time::timeout(MAX_COPY_TIME, work).await.map_err(timed_out)?
    }

    pub(super) async fn list_objects(&self, tenant: &str, kind: &str) -> Result<Vec<ObjectMeta>> {
        let prefix = Path::from_iter(["tenants", tenant, kind]);
        Ok(self.objects.list(Some(&prefix)).try_collect().await?)
    }

    pub(super) async fn read_root(&self, path: &Path) -> Result<Option<Root>> {
        let Some(bytes) = self.read(path).await? else { return Ok(None) };
        let root = Root::from_bytes(bytes);
        root.map(Some).ok_or_else(|| SnapshotError::Damaged(Damage::RootUnreadable(path.clone())))
    }

    pub(super) async fn read(&self, path: &Path) -> Result<Option<Bytes>> {
        match self.objects.get(path).await {
            Err(Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.bytes().await?)),
        }
    }

    /// Writes an object unless it exists, and returns whether it was written.
    pub(super) async fn create(&self, path: &Path, content: Bytes) -> Result<bool> {
        match self.objects.put_opts(path, content.into(), PutMode::Create.into()).await {
            Err(Error::AlreadyExists { .. }) => Ok(false),
            written => Ok(written.map(|_| true)?),
        }
    }

    pub(super) async fn remove(&self, path: &Path) -> Result<()> {
        match self.objects.delete(path).await {
            Err(Error::NotFound { .. }) => Ok(()),
            removed => Ok(removed?),
        }
    }
}

pub(super) fn path(tenant: &str, kind: &str, name: &str) -> Path {
    Path::from_iter(["tenants", tenant, kind, name])
}

pub(super) fn pack_path(tenant: &str, pack: u64) -> Path {
    numbered(tenant, PACKS, pack)
}

pub(super) fn numbered(tenant: &str, kind: &str, number: u64) -> Path {
    path(tenant, kind, &format!("{number:016x}"))
}

pub(super) fn number_of(object: &ObjectMeta) -> Option<u64> {
    u64::from_str_radix(object.location.filename()?, 16).ok()
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::from)?
}
