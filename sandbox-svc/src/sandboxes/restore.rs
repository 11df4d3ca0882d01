//! Restores a snapshot into a sandbox, or only its layer into a new container.
//!
//! A restore is noted in the record before it changes any file. So one that is interrupted is
//! resumed before the sandbox serves another call.

use std::sync::Arc;
use std::time::Instant;

use berth_api::sandbox::v1::{BootCause, Lease, Setup};
use bytesize::ByteSize;

use super::error::{Error, Result};
use super::registry::{Record, Spec};
use super::snapshots::max_snapshot_bytes;
use super::{Sandbox, Sandboxes};
use crate::ids::Key;
use crate::link::Link;
use crate::snapshots::{
    Contents, CopyHandle, FilesProblem, Origin, RestoreOptions, Restored, SnapshotError,
};

impl Sandboxes {
    pub async fn restore(
        self: &Arc<Self>,
        key: &Key,
        id: String,
        lease: Option<Lease>,
    ) -> Result<Arc<Record>> {
        let copy = self.parts.store.in_flight.register(key, None);
        let files_guard = copy.unless_cancelled(self.locks.lock_files(key)).await?;
        self.with_lock(key, async move |this, guard| {
            let _files_guard = files_guard;
            let sandbox = this.get(guard.key())?;
            let started = Instant::now();
            sandbox.check_lease(lease.as_ref()).await?;
            // Read the whole snapshot first, so that the current files are never replaced by a
            // damaged one.
            let read = async {
                let record = sandbox.record();
                let contents =
                    this.contents_that_fit(&guard.key().sibling(id), &record.spec).await?;
                this.check_fits(contents.origin(), &record).await?;
                this.parts.store.check_contents(&contents).await?;
                Ok::<_, Error>(contents)
            };
            let contents = copy.unless_cancelled(read).await??;
            let link = this.connected(&sandbox).await?;
            let id = contents.id().to_owned();
            let begin = |record: &mut Record| {
                record.restoring = Some(id);
                record.is_new = false;
            };
            sandbox.change(begin).await?;
            this.restore_files(&sandbox, link, &contents, &copy).await?;
            metrics::histogram!("berth_sandbox_restore_seconds").record(started.elapsed());
            Ok(sandbox.record())
        })
        .await
    }

    pub(super) async fn contents_that_fit(&self, snapshot: &Key, spec: &Spec) -> Result<Contents> {
        let contents = self.parts.store.contents(snapshot).await?;
        if contents.size() > max_snapshot_bytes(spec) {
            let size = ByteSize(contents.size());
            return Err(SnapshotError::Files(FilesProblem::SnapshotTooLarge { size }).into());
        }
        Ok(contents)
    }

    /// Fails if a snapshot of this origin would mean something else in this sandbox.
    pub(super) async fn check_fits(
        &self,
        snapshot: Option<&Origin>,
        record: &Record,
    ) -> Result<()> {
        let Some(snapshot) = snapshot else { return Ok(()) };
        Ok(snapshot.check_fits(&self.origin_of(record).await?).map_err(SnapshotError::Files)?)
    }

    /// Restores whatever the record says is pending. Returns the link, which may be to a new boot.
    pub(super) async fn finish_restoring(
        &self,
        sandbox: &Arc<Sandbox>,
        mut link: Link,
    ) -> Result<Link> {
        while !self.try_restoring(sandbox, &link).await? {
            link = self.replace_container(sandbox).await?;
        }
        Ok(link)
    }

    /// Like [`Self::finish_restoring`], for a caller that already holds the record's snapshot.
    pub(super) async fn restore_files(
        &self,
        sandbox: &Arc<Sandbox>,
        mut link: Link,
        contents: &Contents,
        copy: &CopyHandle,
    ) -> Result<()> {
        while !self.restore_all(sandbox, &link, contents, copy).await? {
            link = self.replace_container(sandbox).await?;
        }
        Ok(())
    }

    async fn replace_container(&self, sandbox: &Arc<Sandbox>) -> Result<Link> {
        sandbox.disconnect();
        self.reboot(sandbox, BootCause::Restored).await
    }

    /// Returns `false` if it takes a new container.
    pub(super) async fn try_restoring(&self, sandbox: &Arc<Sandbox>, link: &Link) -> Result<bool> {
        let record = sandbox.record();
        if !record.is_restoring() {
            return Ok(true);
        }
        let copy = self.parts.store.in_flight.register(&sandbox.key, None);
        let Some(id) = &record.restoring else {
            return self.restore_layer(sandbox, link, &copy).await;
        };
        match copy.unless_cancelled(self.parts.store.contents(&sandbox.key.sibling(id))).await? {
            Ok(contents) => self.restore_all(sandbox, link, &contents, &copy).await,
            Err(error) => give_up_unless_transient(sandbox, error).await,
        }
    }

    async fn restore_all(
        &self,
        sandbox: &Arc<Sandbox>,
        link: &Link,
        contents: &Contents,
        copy: &CopyHandle,
    ) -> Result<bool> {
        match self.write(sandbox, link, contents, copy).await? {
            Ok(Restored::Done) => {
                let snapshot = contents.snapshot().clone();
                let is_rebuilt = is_setup_rebuilt(contents, &sandbox.record());
                let end = move |record: &mut Record| {
                    record.restoring = None;
                    record.end_restore(is_rebuilt);
                    record.is_new = false;
                    record.add_checkpoint(&snapshot);
                };
                sandbox.change(end).await.map(|()| true)
            }
            Ok(Restored::NeedsNewContainer) => {
                sandbox.change(Record::give_up_container).await.map(|()| false)
            }
            Err(error) => give_up_unless_transient(sandbox, error).await,
        }
    }

    /// Uses the newest checkpoint that is intact. Any other failure leaves the layer pending, since
    /// that checkpoint may be its only copy.
    async fn restore_layer(
        &self,
        sandbox: &Arc<Sandbox>,
        link: &Link,
        copy: &CopyHandle,
    ) -> Result<bool> {
        let (mut has_skipped, mut is_rebuilt) = (false, false);
        for checkpoint in sandbox.record().checkpoints.clone() {
            let key = sandbox.key.sibling(&checkpoint.snapshot_id);
            let contents = match copy.unless_cancelled(self.parts.store.contents(&key)).await? {
                Ok(contents) => contents,
                Err(error) => {
                    skip_if_lost(error)?;
                    has_skipped = true;
                    continue;
                }
            };
            match self.write(sandbox, link, &contents, copy).await? {
                Ok(Restored::Done) => {
                    is_rebuilt = is_setup_rebuilt(&contents, &sandbox.record());
                    break;
                }
                Ok(Restored::NeedsNewContainer) => return Ok(false),
                // Part of it has been written, so an older one needs a new container.
                Err(error) => {
                    skip_if_lost(error)?;
                    let forget = move |record: &mut Record| {
                        record.checkpoints.retain(|known| *known != checkpoint);
                        record.container_lost = true;
                    };
                    return sandbox.change(forget).await.map(|()| false);
                }
            }
        }
        let end = move |record: &mut Record| {
            record.end_restore(is_rebuilt);
            record.container_lost |= has_skipped;
        };
        sandbox.change(end).await.map(|()| true)
    }

    /// The inner result is the store's own.
    async fn write(
        &self,
        sandbox: &Sandbox,
        link: &Link,
        contents: &Contents,
        copy: &CopyHandle,
    ) -> Result<Result<Restored, SnapshotError>> {
        let record = sandbox.record();
        let options = RestoreOptions {
            sandbox: &self.origin_of(&record).await?,
            baseline: &self.parts.registry.baseline_path(sandbox.files),
            is_new_sandbox: record.is_new,
            is_new_container: record.layer_pending,
            only_layer: record.restoring.is_none(),
        };
        link.kill_all().await?;
        Ok(copy.unless_cancelled(self.parts.store.restore(link, contents, &options)).await?)
    }
}

/// A portable snapshot has changed nothing that a setup made.
fn is_setup_rebuilt(contents: &Contents, record: &Record) -> bool {
    contents.origin().is_some_and(|origin| {
        !origin.is_portable
            && origin.setup != Setup::default()
            && origin.image_id != record.image_id
    })
}

fn skip_if_lost(error: SnapshotError) -> Result<()> {
    if !matches!(error, SnapshotError::NotFound(_) | SnapshotError::Damaged(_)) {
        return Err(error.into());
    }
    tracing::warn!(%error, "a sandbox's files outside its volumes are out of date");
    Ok(())
}

/// Clears the pending restore, unless a retry may succeed. One that never can must not block the
/// sandbox forever.
async fn give_up_unless_transient(sandbox: &Arc<Sandbox>, error: SnapshotError) -> Result<bool> {
    if !error.is_transient() {
        sandbox.change(|record| record.restoring = None).await?;
    }
    Err(error.into())
}
