//! Snapshot, restore and fork, as they affect a sandbox's lifecycle.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_api::sandbox::v1::Lease;
use berth_shared::id::ClientId;
use bytesize::ByteSize;

use super::{NewSandbox, Sandbox, Sandboxes, Turn};
use crate::error::{Error, Result};
use crate::ids::Key;
use crate::link::Link;
use crate::registry::{Record, Spec};
use crate::snapshots::{Contents, Order, Root, SaveOptions, SnapshotError};

/// The snapshot that carries a fork is kept this long, as the baseline of both sandboxes.
const FORK_SNAPSHOT_LIFETIME: Duration = Duration::from_secs(24 * 3600);

impl Sandboxes {
    pub async fn snapshot(
        self: &Arc<Self>,
        key: &Key,
        id: String,
        options: SaveOptions,
    ) -> Result<Root> {
        self.in_turn(key, async move |this, turn| {
            let (snapshot, started) = (turn.key().sibling(id), Instant::now());
            if let Some(existing) = this.parts.store.find(&snapshot).await? {
                if existing.snapshot.sandbox_id != turn.key().id {
                    return Err(Error::Taken { kind: "snapshot", id: snapshot.id });
                }
                if !options.verify {
                    return Ok(existing);
                }
                match this.parts.store.check(&snapshot).await {
                    Err(SnapshotError::Damaged(_)) => {
                        this.parts.store.delete(&snapshot.tenant, &existing).await?;
                    }
                    checked => return Ok(checked?),
                }
            }
            let root = this.save(&turn, &snapshot, &options).await?;
            metrics::histogram!("berth_sandbox_snapshot_seconds").record(started.elapsed());
            Ok(root)
        })
        .await
    }

    async fn save(&self, turn: &Turn, snapshot: &Key, options: &SaveOptions) -> Result<Root> {
        let sandbox = self.get(turn.key())?;
        let record = sandbox.record();
        let order = Order {
            snapshot,
            sandbox_id: &record.sandbox_id,
            options,
            baseline: &self.parts.launcher.registry.baseline_path(sandbox.files),
            max_bytes: max_snapshot_bytes(&record.spec),
        };
        if !record.is_parked() {
            return Ok(self.parts.store.save(&self.make_ready(turn).await?, &order).await?);
        }
        // A guest of its own reads the files, so the sandbox stays parked and takes no capacity.
        if record.files_lost || !self.parts.launcher.engine.has_volumes(sandbox.files).await? {
            return Err(Error::FilesLost);
        }
        let reader = self.new_guest(&sandbox).await?;
        let saved = async {
            self.finish_restoring(&sandbox, &reader.link).await?;
            Ok(self.parts.store.save(&reader.link, &order).await?)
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
        self.in_turn(key, async move |this, turn| {
            let (sandbox, started) = (this.get(turn.key())?, Instant::now());
            sandbox.admit(lease.as_ref()).await?;
            let contents =
                this.contents_that_fit(&turn.key().sibling(id), &sandbox.record().spec).await?;
            this.parts.store.check(&turn.key().sibling(contents.id())).await?;
            let link = this.connected(&sandbox).await?;
            set_restoring(&sandbox, Some(contents.id().into())).await?;
            link.kill_all().await?;
            this.put_files_back(&sandbox, &link, contents).await?;
            metrics::histogram!("berth_sandbox_restore_seconds").record(started.elapsed());
            Ok(sandbox.record())
        })
        .await
    }

    pub async fn fork(self: &Arc<Self>, source: &Key, copy: &Key) -> Result<Arc<Record>> {
        let record = self.get(source)?.record();
        if self.get(copy).is_err() {
            self.check_room()?;
            let id = format!("fork-{}", ClientId::mint());
            let options =
                SaveOptions { lifetime: Some(FORK_SNAPSHOT_LIFETIME), ..Default::default() };
            self.snapshot(source, id.clone(), options).await?;
            let new = NewSandbox {
                spec: record.spec.clone(),
                image_id: Some(record.image_id.clone()),
                labels: record.labels.clone(),
                lifetime_end: record.lifetime_end.and_then(|end| end.try_into().ok()),
                snapshot_id: Some(id),
                forked_from: Some(source.id.clone()),
            };
            self.create(copy, new).await?;
        }
        if self.get(copy)?.record().forked_from.as_ref() != Some(&source.id) {
            return Err(Error::Taken { kind: "sandbox", id: copy.id.clone() });
        }
        self.wake(copy).await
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
        match self.parts.store.contents(&sandbox.key.sibling(id)).await {
            Ok(contents) => {
                link.kill_all().await?;
                self.put_files_back(sandbox, link, contents).await
            }
            Err(error) => conclude(sandbox, Err(error)).await,
        }
    }

    pub(super) async fn put_files_back(
        &self,
        sandbox: &Arc<Sandbox>,
        link: &Link,
        contents: Contents,
    ) -> Result<()> {
        let baseline = self.parts.launcher.registry.baseline_path(sandbox.files);
        conclude(sandbox, self.parts.store.restore(link, contents, &baseline).await).await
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
