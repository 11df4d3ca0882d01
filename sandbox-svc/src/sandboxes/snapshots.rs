//! Snapshot and restore, as they affect a sandbox's lifecycle.

use std::sync::Arc;
use std::time::Instant;

use berth_api::sandbox::v1::Lease;
use bytesize::ByteSize;
use tracing::Instrument;

use super::{Sandbox, Sandboxes, Turn};
use crate::error::{Error, Result};
use crate::ids::Key;
use crate::link::Link;
use crate::registry::{Record, Spec};
use crate::snapshots::{
    Contents, Order, Root, SaveOptions, SnapshotError, Ticket, refuse_left_out,
};

impl Sandboxes {
    /// It goes on if the caller hangs up. Only deleting the sandbox or the snapshot cancels it.
    pub async fn snapshot(
        self: &Arc<Self>,
        key: &Key,
        id: String,
        options: SaveOptions,
    ) -> Result<Root> {
        let ticket = self.parts.store.in_flight.register(key, Some(&id));
        let files_turn = ticket.unless_cancelled(self.turns.wait_for_files(key)).await?;
        let (this, key, snapshot) = (self.clone(), key.clone(), key.sibling(id));
        let work = async move {
            let (_files_turn, started) = (files_turn, Instant::now());
            let replaces = match ticket
                .unless_cancelled(this.taken_before(&key, &snapshot, options.verify))
                .await?
            {
                Ok(Some(existing)) => return Ok(existing),
                Ok(None) => false,
                Err(Error::Snapshot(SnapshotError::Damaged(_))) if options.verify => true,
                Err(error) => return Err(error),
            };
            let turn = ticket.unless_cancelled(this.turns.wait(&key)).await?;
            let sandbox = this.get(&key)?;
            let order = Order {
                snapshot: &snapshot,
                sandbox_id: &key.id,
                labels: &sandbox.record().labels,
                options: &options,
                replaces,
                ticket: &ticket,
                baseline: &this.parts.launcher.registry.baseline_path(sandbox.files),
                max_bytes: max_snapshot_bytes(&sandbox.record().spec),
            };
            let root = this.save(turn, &sandbox, &order).await?;
            metrics::histogram!("berth_sandbox_snapshot_seconds").record(started.elapsed());
            Ok(root)
        };
        self.changes.spawn(work.in_current_span()).await?
    }

    async fn taken_before(&self, key: &Key, snapshot: &Key, verify: bool) -> Result<Option<Root>> {
        let Some(existing) = self.parts.store.find(snapshot).await? else { return Ok(None) };
        if existing.snapshot.sandbox_id != key.id {
            return Err(Error::Taken { kind: "snapshot", id: snapshot.id.clone() });
        }
        if verify {
            if existing.missed_some {
                return Err(SnapshotError::Damaged("it may lack files that moved".into()).into());
            }
            self.parts.store.check(snapshot).await?;
            refuse_left_out(&existing.snapshot.left_out)?;
        }
        Ok(Some(existing))
    }

    async fn save(&self, turn: Turn, sandbox: &Arc<Sandbox>, order: &Order<'_>) -> Result<Root> {
        let record = sandbox.record();
        if !record.is_parked() {
            let link = self.make_ready(&turn).await?;
            // A command needs the turn to reconnect, and must not wait for the copy.
            drop(turn);
            return Ok(self.parts.store.save(&link, order).await?);
        }
        // A guest of its own reads the files, so the sandbox stays parked and takes no capacity.
        if record.files_lost || !self.parts.launcher.engine.has_volumes(sandbox.files).await? {
            return Err(Error::FilesLost);
        }
        let reader = self.new_guest(sandbox).await?;
        let saved = async {
            self.finish_restoring(sandbox, &reader.link).await?;
            Ok(self.parts.store.save(&reader.link, order).await?)
        };
        let saved = saved.await;
        self.parts.launcher.engine.remove_container(&reader.container).await?;
        saved
    }

    pub async fn restore(
        self: &Arc<Self>,
        key: &Key,
        id: String,
        lease: Option<Lease>,
    ) -> Result<Arc<Record>> {
        let ticket = self.parts.store.in_flight.register(key, None);
        let files_turn = ticket.unless_cancelled(self.turns.wait_for_files(key)).await?;
        self.in_turn(key, async move |this, turn| {
            let _files_turn = files_turn;
            let (sandbox, started) = (this.get(turn.key())?, Instant::now());
            sandbox.admit(lease.as_ref()).await?;
            // The live files are given up only for a snapshot that has been read to its end.
            let read = async {
                let contents =
                    this.contents_that_fit(&turn.key().sibling(id), &sandbox.record().spec).await?;
                this.parts.store.check_contents(&contents).await?;
                Ok::<_, Error>(contents)
            };
            let contents = ticket.unless_cancelled(read).await??;
            let link = this.connected(&sandbox).await?;
            set_restoring(&sandbox, Some(contents.id().into())).await?;
            link.kill_all().await?;
            this.put_files_back(&sandbox, &link, contents, &ticket).await?;
            metrics::histogram!("berth_sandbox_restore_seconds").record(started.elapsed());
            Ok(sandbox.record())
        })
        .await
    }

    pub(super) async fn contents_that_fit(&self, snapshot: &Key, spec: &Spec) -> Result<Contents> {
        let contents = self.parts.store.contents(snapshot).await?;
        if contents.size() > max_snapshot_bytes(spec) {
            let size = ByteSize(contents.size());
            let cause =
                format!("the snapshot holds {size}; use a sandbox with a larger disk_bytes");
            return Err(SnapshotError::Files(cause).into());
        }
        Ok(contents)
    }

    /// Carries on with the restore that the record names, if it names one.
    pub(super) async fn finish_restoring(&self, sandbox: &Arc<Sandbox>, link: &Link) -> Result<()> {
        let Some(id) = sandbox.record().restoring.clone() else { return Ok(()) };
        let ticket = self.parts.store.in_flight.register(&sandbox.key, None);
        match ticket.unless_cancelled(self.parts.store.contents(&sandbox.key.sibling(id))).await? {
            Ok(contents) => {
                link.kill_all().await?;
                self.put_files_back(sandbox, link, contents, &ticket).await
            }
            Err(error) => conclude(sandbox, Err(error)).await,
        }
    }

    pub(super) async fn put_files_back(
        &self,
        sandbox: &Arc<Sandbox>,
        link: &Link,
        contents: Contents,
        ticket: &Ticket,
    ) -> Result<()> {
        let baseline = self.parts.launcher.registry.baseline_path(sandbox.files);
        let restored = ticket.unless_cancelled(self.parts.store.restore(link, contents, &baseline));
        conclude(sandbox, restored.await?).await
    }
}

/// A restore that may yet succeed stays due. One that never will must not lock the sandbox for ever.
async fn conclude(sandbox: &Arc<Sandbox>, outcome: Result<(), SnapshotError>) -> Result<()> {
    if !outcome.as_ref().is_err_and(SnapshotError::is_passing) {
        set_restoring(sandbox, None).await?;
    }
    Ok(outcome?)
}

async fn set_restoring(sandbox: &Arc<Sandbox>, snapshot_id: Option<String>) -> Result<()> {
    let note = |record: &mut Record| {
        record.restoring = snapshot_id;
        Ok(())
    };
    sandbox.update(note).await
}

/// Roomy, since a sandbox that has just overrun its limit should still be able to move.
fn max_snapshot_bytes(spec: &Spec) -> u64 {
    spec.resources.disk_bytes.unsigned_abs().saturating_mul(2)
}
