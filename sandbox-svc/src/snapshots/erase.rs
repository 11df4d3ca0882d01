//! Erases data from the store: whole packs, parts of packs, and writes that a crash interrupted.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use backon::{ConstantBuilder, Retryable};
use futures::{StreamExt, stream};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use object_store::{Error, ObjectMeta, ObjectStoreExt, PutMode, UpdateVersion};

use super::error::Interruption;
use super::extents::Extents;
use super::notes::{Note, is_abandoned};
use super::store::{
    CONCURRENT_READS, CONDEMNED, DAMAGED, PACKS, PINS, SNAPSHOTS, TRASH, blocking, numbered,
    pack_path,
};
use super::{Result, SnapshotError, Store};

/// Five attempts with no delay: a conflict means that the other writer has already finished.
const REWRITE_RETRIES: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::ZERO).with_max_times(4);

impl Store {
    /// Erases `dead`. A failure on one pack does not stop the others.
    pub(super) async fn erase(&self, tenant: &str, dead: &Extents) -> Result<()> {
        let damaged = &self.damaged_packs(tenant).await?;
        let erase = |pack| async move {
            let freed = if dead.has_all_of(pack) {
                self.remove_pack(tenant, pack, damaged.contains(&pack)).await?
            } else {
                self.blank(tenant, pack, dead.ranges(pack).collect()).await?
            };
            metrics::counter!("berth_sandbox_snapshot_collected_bytes_total").increment(freed);
            Ok(())
        };
        let erasures = stream::iter(Vec::from_iter(dead.packs())).map(erase);
        let results: Vec<_> = erasures.buffer_unordered(CONCURRENT_READS).collect().await;
        results.into_iter().collect()
    }

    async fn remove_pack(&self, tenant: &str, pack: u64, is_damaged: bool) -> Result<u64> {
        let path = pack_path(tenant, pack);
        let size = self.objects.head(&path).await.map_or(0, |pack| pack.size);
        self.remove(&path).await?;
        if is_damaged {
            self.remove(&numbered(tenant, DAMAGED, pack)).await?;
        }
        Ok(size)
    }

    /// Overwrites parts of a pack with zeros, and returns the bytes freed. The rest keeps its
    /// offsets, so no root has to change.
    async fn blank(&self, tenant: &str, pack: u64, ranges: Vec<Range<u32>>) -> Result<u64> {
        if let Some(directory) = &self.directory {
            let file =
                directory.join("tenants").join(tenant).join(PACKS).join(format!("{pack:016x}"));
            return blocking(move || Ok(punch_holes(&file, &ranges)?)).await;
        }
        // In a bucket the pack keeps its size, until later snapshots stop using it.
        let is_conflict = |error: &SnapshotError| {
            matches!(error, SnapshotError::Interrupted(Interruption::ConditionalWriteRefused))
        };
        let rewrite = || self.rewrite(tenant, pack, &ranges);
        rewrite.retry(REWRITE_RETRIES).when(is_conflict).await?;
        Ok(0)
    }

    /// Fails if another service changed the pack first, since overwriting would undo its erasure.
    async fn rewrite(&self, tenant: &str, pack: u64, ranges: &[Range<u32>]) -> Result<()> {
        let path = pack_path(tenant, pack);
        let stored = match self.objects.get(&path).await {
            Err(Error::NotFound { .. }) => return Ok(()),
            stored => stored?,
        };
        let ObjectMeta { e_tag, version, .. } = stored.meta.clone();
        let before = stored.bytes().await?;
        let mut content = before.to_vec();
        for range in clamp(ranges, content.len() as u64) {
            content[range.start as usize..range.end as usize].fill(0);
        }
        if content == before {
            return Ok(());
        }
        let unchanged = PutMode::Update(UpdateVersion { e_tag, version });
        match self.objects.put_opts(&path, content.into(), unchanged.into()).await {
            Err(Error::Precondition { .. }) => {
                Err(SnapshotError::Interrupted(Interruption::ConditionalWriteRefused))
            }
            written => Ok(written.map(drop)?),
        }
    }

    /// Removes the temporary files of writes that a crash interrupted. In a directory, an object is
    /// written as `NAME#N` and then renamed, and listings do not show such names.
    pub(super) async fn remove_partial_writes(
        &self,
        tenant: &str,
        dead_pins: Vec<Arc<Note>>,
        now: SystemTime,
    ) -> Result<()> {
        let Some(directory) = &self.directory else { return Ok(()) };
        let directory = directory.join("tenants").join(tenant);
        blocking(move || {
            let kinds = [PACKS, SNAPSHOTS, TRASH, PINS, CONDEMNED, DAMAGED];
            let folders = kinds.iter().filter_map(|kind| fs::read_dir(directory.join(kind)).ok());
            for file in folders.flatten().flatten() {
                let name = file.file_name();
                let Some((name, _)) = name.to_str().and_then(|name| name.split_once('#')) else {
                    continue;
                };
                let is_dead = u64::from_str_radix(name, 16)
                    .is_ok_and(|pack| dead_pins.iter().any(|pin| pin.may_write(pack)));
                let written = file.metadata().and_then(|file| file.modified());
                if is_dead || written.is_ok_and(|written| is_abandoned(written, now)) {
                    let _ = fs::remove_file(file.path());
                }
            }
            Ok(())
        })
        .await
    }
}

/// Returns the bytes of disk that were freed. This works on a full disk.
fn punch_holes(path: &Path, ranges: &[Range<u32>]) -> io::Result<u64> {
    let file = match File::options().write(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
        opened => opened?,
    };
    let before = file.metadata()?;
    let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    for range in clamp(ranges, before.len()) {
        let length = range.end - range.start;
        match fallocate(&file, punch, range.start as i64, length as i64) {
            Err(Errno::EOPNOTSUPP | Errno::ENOSYS) => {
                file.write_all_at(&vec![0; length as usize], range.start)?;
            }
            punched => punched?,
        }
    }
    file.sync_data()?;
    Ok(before.blocks().saturating_sub(file.metadata()?.blocks()) * 512)
}

fn clamp(ranges: &[Range<u32>], length: u64) -> impl Iterator<Item = Range<u64>> {
    let ranges =
        ranges.iter().map(move |range| u64::from(range.start)..length.min(range.end.into()));
    ranges.filter(|range| !range.is_empty())
}
