//! Keeps a sandbox's layer, the files outside its volumes, while it has no container.
//!
//! The layer is saved as a private snapshot, and the record says so before the container is removed.
//! If it cannot be saved, the container is only stopped. So parking never loses a file, and never
//! fails for want of a snapshot store.

use std::sync::Arc;
use std::time::SystemTime;

use berth_api::sandbox::v1::Snapshot;
use berth_shared::id::ClientId;

use super::error::Result;
use super::registry::Record;
use super::snapshots::max_snapshot_bytes;
use super::{Sandbox, Sandboxes};
use crate::backend::ReconnectError;
use crate::ids::FilesId;
use crate::link::Link;
use crate::link::tree::Tree;
use crate::snapshots::{Extent, PRIVATE, SaveOptions, SaveRequest, Selector, SnapshotError};

impl Sandboxes {
    /// Ends the sandbox's processes and keeps all of its files.
    pub(super) async fn shut_down(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        // This ends every call, so that nothing is acknowledged after the layer has been read.
        sandbox.disconnect();
        if !sandbox.record().layer_pending {
            match self.link_to_layer(sandbox).await {
                Ok(Some(link)) => return self.shut_down_through(sandbox, &link).await,
                Ok(None) => sandbox.change(Record::lose_layer).await?,
                Err(error) => tracing::warn!(%error, "a parked sandbox keeps its container"),
            }
        }
        self.stop_parked(sandbox).await
    }

    /// Like [`Self::shut_down`], for a guest that serves no calls.
    pub(super) async fn shut_down_through(
        &self,
        sandbox: &Arc<Sandbox>,
        link: &Link,
    ) -> Result<()> {
        if let Err(error) = self.save_layer(sandbox, link).await {
            tracing::warn!(%error, "a parked sandbox keeps its container");
        }
        self.stop_parked(sandbox).await
    }

    /// Stops the container, and removes it unless it has the only copy of the layer.
    pub(super) async fn stop_parked(&self, sandbox: &Sandbox) -> Result<()> {
        let backend = &self.parts.backend;
        if sandbox.record().layer_pending {
            Ok(backend.remove_containers(sandbox.files).await?)
        } else {
            Ok(backend.stop(sandbox.files).await?)
        }
    }

    /// `None` if the container is gone.
    async fn link_to_layer(&self, sandbox: &Sandbox) -> Result<Option<Link>> {
        let record = sandbox.record();
        let launcher = &self.parts.launcher;
        match self.parts.backend.reconnect(sandbox.files, launcher.later_settings(&record)).await {
            Ok(guest) if guest.link.boot_id() == record.boot_id => Ok(Some(guest.link)),
            Err(ReconnectError::Backend(error)) => Err(error.into()),
            _ => Ok(launcher.resume(sandbox.files, &record).await?.map(|guest| guest.link)),
        }
    }

    /// Kills the user's processes and saves the layer. On success the container may be removed.
    pub(super) async fn save_layer(&self, sandbox: &Arc<Sandbox>, link: &Link) -> Result<()> {
        let record = sandbox.record();
        if record.layer_pending {
            return Ok(());
        }
        // A pending restore replaces the layer, and an older guest cannot read it.
        if record.restoring.is_some() || !link.has_layer() {
            return sandbox.change(Record::give_up_container).await;
        }
        link.kill_all().await?;
        let mut tree = Tree::open(link).await.map_err(SnapshotError::from)?;
        let mut saved = None;
        if !tree.is_layer_empty().await.map_err(SnapshotError::from)? {
            saved = Some(self.snapshot_layer(sandbox, link).await?);
        }
        let kept = Vec::from_iter(saved.iter().map(|snapshot| snapshot.snapshot_id.clone()));
        sandbox.change(move |record| record.set_saved_layer(saved.as_ref())).await?;
        if record.has_saved_layer() {
            self.delete_layers(sandbox, kept);
        }
        Ok(())
    }

    async fn snapshot_layer(&self, sandbox: &Sandbox, link: &Link) -> Result<Snapshot> {
        let record = sandbox.record();
        let id = format!("{}{}", self.layer_prefix(sandbox.files), ClientId::generate());
        // A client may delete any other snapshot, so only a private one can stand in for this.
        let latest = record.checkpoints.first().map(|it| it.snapshot_id.clone());
        let unless_same_as = latest.filter(|id| id.starts_with(PRIVATE));
        let request = SaveRequest {
            snapshot: &sandbox.key.sibling(&id),
            sandbox_id: &sandbox.key.id,
            labels: &Default::default(),
            // The container is about to go, so damage to reused data must be found now.
            options: &SaveOptions { unless_same_as, verify: true, lifetime: None },
            replaces: false,
            copy: &self.parts.store.in_flight.register(&sandbox.key, Some(&id)),
            baseline: &self.parts.registry.baseline_path(sandbox.files),
            max_bytes: max_snapshot_bytes(&record.spec),
            origin: self.origin_of(&record).await?,
            extent: Extent::Layer,
        };
        Ok(self.parts.store.save(link, &request).await?.snapshot)
    }

    pub(super) fn delete_layers(&self, sandbox: &Sandbox, except: Vec<String>) {
        let selector =
            Selector { except, ..Selector::starting_with(self.layer_prefix(sandbox.files)) };
        self.parts.store.delete_later(&sandbox.key.tenant, selector);
    }

    /// Deletes the saved layers that a crash left, or whose volumes have left quarantine.
    pub async fn delete_leftover_layers(&self, tenants: &[String]) {
        let begun_before = SystemTime::now();
        let Ok(inventory) = self.parts.backend.list().await else { return };
        let claimed = self.all().into_iter().map(|sandbox| sandbox.files);
        let except = Vec::from_iter(claimed.chain(inventory.files).map(|it| self.layer_prefix(it)));
        for tenant in tenants {
            let selector =
                Selector { prefix: self.layers_prefix(), except: except.clone(), begun_before };
            self.parts.store.delete_later(tenant, selector);
        }
    }

    fn layers_prefix(&self) -> String {
        format!("{PRIVATE}layer-{}-", self.instance_hash())
    }

    fn layer_prefix(&self, files: FilesId) -> String {
        format!("{}{files}-", self.layers_prefix())
    }
}
