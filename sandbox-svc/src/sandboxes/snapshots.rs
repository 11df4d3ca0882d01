//! Takes and restores a sandbox's snapshots under the right locks.
//!
//! A restore is noted in the record before it changes any file. So one that is interrupted is
//! resumed before the sandbox serves another call.

use std::sync::Arc;
use std::time::Instant;

use berth_api::sandbox::v1::Lease;
use bytesize::ByteSize;
use tracing::Instrument;

use super::error::{Error, Result};
use super::registry::{Record, Spec};
use super::{Sandbox, SandboxGuard, Sandboxes};
use crate::backend::FilesStatus;
use crate::ids::Key;
use crate::link::Link;
use crate::snapshots::{
    Contents, CopyHandle, Damage, FilesProblem, Root, SaveOptions, SaveRequest, SnapshotError,
    fail_if_left_out,
};

impl Sandboxes {
    /// Takes a snapshot. This continues if the caller disconnects, and only deleting the sandbox or
    /// the snapshot cancels it.
    pub async fn snapshot(
        self: &Arc<Self>,
        key: &Key,
        id: String,
        options: SaveOptions,
    ) -> Result<Root> {
        let copy = self.parts.store.in_flight.register(key, Some(&id));
        let files_guard = copy.unless_cancelled(self.locks.lock_files(key)).await?;
        let this = self.clone();
        let key = key.clone();
        let snapshot = key.sibling(id);
        let work = async move {
            let _files_guard = files_guard;
            let started = Instant::now();
            let replaces = match copy
                .unless_cancelled(this.existing_snapshot(&key, &snapshot, options.verify))
                .await?
            {
                Ok(Some(existing)) => return Ok(existing),
                Ok(None) => false,
                Err(Error::Snapshot(SnapshotError::Damaged(_))) if options.verify => true,
                Err(error) => return Err(error),
            };
            let guard = copy.unless_cancelled(this.locks.lock(&key)).await?;
            let sandbox = this.get(&key)?;
            let request = SaveRequest {
                snapshot: &snapshot,
                sandbox_id: &key.id,
                labels: &sandbox.record().labels,
                options: &options,
                replaces,
                copy: &copy,
                baseline: &this.parts.registry.baseline_path(sandbox.files),
                max_bytes: max_snapshot_bytes(&sandbox.record().spec),
            };
            let root = this.save(guard, &sandbox, &request).await?;
            metrics::histogram!("berth_sandbox_snapshot_seconds").record(started.elapsed());
            Ok(root)
        };
        self.changes.spawn(work.in_current_span()).await?
    }

    async fn existing_snapshot(
        &self,
        key: &Key,
        snapshot: &Key,
        verify: bool,
    ) -> Result<Option<Root>> {
        let Some(existing) = self.parts.store.find(snapshot).await? else { return Ok(None) };
        if existing.snapshot.sandbox_id != key.id {
            return Err(Error::Taken { kind: "snapshot", id: snapshot.id.clone() });
        }
        if verify {
            if existing.missed_some {
                return Err(SnapshotError::Damaged(Damage::MayBeIncomplete).into());
            }
            self.parts.store.check(snapshot).await?;
            fail_if_left_out(&existing.snapshot.left_out)?;
        }
        Ok(Some(existing))
    }

    async fn save(
        &self,
        guard: SandboxGuard,
        sandbox: &Arc<Sandbox>,
        request: &SaveRequest<'_>,
    ) -> Result<Root> {
        let record = sandbox.record();
        if !record.is_parked() {
            let link = self.make_ready(&guard).await?;
            // A command needs the lock to reconnect, and must not wait for the copy.
            drop(guard);
            return Ok(self.parts.store.save(&link, request).await?);
        }
        // A temporary guest reads the files, so the sandbox stays parked and uses no capacity.
        if record.files_lost
            || self.parts.backend.files_status(sandbox.files).await? != FilesStatus::Intact
        {
            return Err(Error::FilesLost);
        }
        let reader = self.new_guest(sandbox).await?;
        let saved = async {
            self.finish_restoring(sandbox, &reader.link).await?;
            Ok(self.parts.store.save(&reader.link, request).await?)
        };
        let saved = saved.await;
        self.parts.backend.stop_container(&reader.container).await?;
        saved
    }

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
                let contents = this
                    .contents_that_fit(&guard.key().sibling(id), &sandbox.record().spec)
                    .await?;
                this.parts.store.check_contents(&contents).await?;
                Ok::<_, Error>(contents)
            };
            let contents = copy.unless_cancelled(read).await??;
            let link = this.connected(&sandbox).await?;
            set_restoring(&sandbox, Some(contents.id().into())).await?;
            link.kill_all().await?;
            this.restore_files(&sandbox, &link, contents, &copy).await?;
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

    /// Resumes the restore that the record names, if there is one.
    pub(super) async fn finish_restoring(&self, sandbox: &Arc<Sandbox>, link: &Link) -> Result<()> {
        let Some(id) = sandbox.record().restoring.clone() else { return Ok(()) };
        let copy = self.parts.store.in_flight.register(&sandbox.key, None);
        match copy.unless_cancelled(self.parts.store.contents(&sandbox.key.sibling(id))).await? {
            Ok(contents) => {
                link.kill_all().await?;
                self.restore_files(sandbox, link, contents, &copy).await
            }
            Err(error) => end_restore(sandbox, Err(error)).await,
        }
    }

    pub(super) async fn restore_files(
        &self,
        sandbox: &Arc<Sandbox>,
        link: &Link,
        contents: Contents,
        copy: &CopyHandle,
    ) -> Result<()> {
        let baseline = self.parts.registry.baseline_path(sandbox.files);
        let restored = copy.unless_cancelled(self.parts.store.restore(link, contents, &baseline));
        end_restore(sandbox, restored.await?).await
    }
}

/// Clears the pending restore, unless it failed in a way that a retry may fix. A restore that can
/// never succeed must not block the sandbox forever.
async fn end_restore(sandbox: &Arc<Sandbox>, result: Result<(), SnapshotError>) -> Result<()> {
    if !result.as_ref().is_err_and(SnapshotError::is_transient) {
        set_restoring(sandbox, None).await?;
    }
    Ok(result?)
}

async fn set_restoring(sandbox: &Arc<Sandbox>, snapshot_id: Option<String>) -> Result<()> {
    let change = |record: &mut Record| {
        record.restoring = snapshot_id;
        Ok(())
    };
    sandbox.update(change).await
}

/// Twice the disk limit, so that a sandbox which has just exceeded it can still be moved.
fn max_snapshot_bytes(spec: &Spec) -> u64 {
    spec.resources.disk_bytes.unsigned_abs().saturating_mul(2)
}
