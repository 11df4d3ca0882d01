//! Takes a sandbox's snapshots under the right locks.

use std::sync::Arc;
use std::time::Instant;

use tracing::Instrument;

use super::error::{Error, Result};
use super::registry::Spec;
use super::{Sandbox, SandboxGuard, Sandboxes};
use crate::backend::FilesStatus;
use crate::ids::Key;
use crate::link::Link;
use crate::snapshots::{
    CopyHandle, Damage, Extent, Root, SaveOptions, SaveRequest, SnapshotError, fail_if_left_out,
};

/// One snapshot that is being taken.
struct Order<'a> {
    snapshot: &'a Key,
    options: &'a SaveOptions,
    replaces: bool,
    copy: &'a CopyHandle,
}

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
            let order = Order { snapshot: &snapshot, options: &options, replaces, copy: &copy };
            let root = this.save(guard, &sandbox, &order).await?;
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
        if let Ok(sandbox) = self.get(key)
            && sandbox.record().has_missed(&existing.snapshot)
        {
            record_snapshot(&sandbox, &existing).await;
        }
        Ok(Some(existing))
    }

    async fn save(
        &self,
        guard: SandboxGuard,
        sandbox: &Arc<Sandbox>,
        order: &Order<'_>,
    ) -> Result<Root> {
        let record = sandbox.record();
        if !record.is_parked() {
            let link = self.make_ready(&guard).await?;
            // A command needs the lock to reconnect, and must not wait for the copy.
            drop(guard);
            return self.save_through(sandbox, &link, order).await;
        }
        // A temporary guest reads the files, so the sandbox stays parked and uses no capacity.
        if record.files_lost
            || self.parts.backend.files_status(sandbox.files).await? != FilesStatus::Intact
        {
            return Err(Error::FilesLost);
        }
        let saved = async {
            let mut reader = self.new_guest(sandbox).await?.link;
            while !self.try_restoring(sandbox, &reader).await? {
                reader = self.new_guest(sandbox).await?.link;
            }
            Ok((self.save_through(sandbox, &reader, order).await, reader))
        };
        match saved.await {
            Ok((saved, reader)) => {
                // The next boot must still report an earlier loss.
                let was_lost = sandbox.record().container_lost;
                self.shut_down_through(sandbox, &reader).await?;
                sandbox.change(move |record| record.container_lost = was_lost).await?;
                saved
            }
            Err(error) => self.stop_parked(sandbox).await.and(Err(error)),
        }
    }

    async fn save_through(
        &self,
        sandbox: &Arc<Sandbox>,
        link: &Link,
        order: &Order<'_>,
    ) -> Result<Root> {
        let record = sandbox.record();
        let request = SaveRequest {
            snapshot: order.snapshot,
            sandbox_id: &sandbox.key.id,
            labels: &record.labels,
            options: order.options,
            replaces: order.replaces,
            copy: order.copy,
            baseline: &self.parts.registry.baseline_path(sandbox.files),
            max_bytes: max_snapshot_bytes(&record.spec),
            origin: self.origin_of(&record).await?,
            extent: Extent::All,
        };
        let root = self.parts.store.save(link, &request).await?;
        record_snapshot(sandbox, &root).await;
        Ok(root)
    }
}

/// The snapshot is stored even if this fails. A lost container would fall back on an earlier one.
async fn record_snapshot(sandbox: &Arc<Sandbox>, root: &Root) {
    let snapshot = root.snapshot.clone();
    if let Err(error) = sandbox.change(move |record| record.add_checkpoint(&snapshot)).await {
        tracing::warn!(%error, "cannot record a sandbox's latest snapshot");
    }
}

/// Twice the disk limit, so that a sandbox which has just exceeded it can still be moved.
pub(super) fn max_snapshot_bytes(spec: &Spec) -> u64 {
    spec.resources.disk_bytes.unsigned_abs().saturating_mul(2)
}
