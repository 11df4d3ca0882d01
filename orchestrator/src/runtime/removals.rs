//! Deletes the sandboxes and snapshots that sessions no longer need. Anything that cannot be
//! deleted now stays pending in the store, and a later sweep retries it.

use std::sync::Arc;
use std::time::Duration;

use berth_api::sandbox::v1::{DeleteSandboxRequest, DeleteSnapshotRequest};
use futures::future::join_all;
use tokio::time::timeout;
use tonic::Code;

use super::{Runtime, step};
use crate::fleet::{self, Node};
use crate::store::{Removal, RemovalTarget};

/// How long a client waits for snapshots to be deleted, in case the snapshot store is slow.
const SNAPSHOT_WAIT: Duration = Duration::from_secs(2);

impl Runtime {
    pub(super) async fn remove(&self, removals: Vec<Removal>) {
        let (sandboxes, snapshots) = sandboxes_first(removals);
        self.remove_each(sandboxes).await;
        self.remove_each(snapshots).await;
    }

    /// Deletes on behalf of a waiting client. Snapshots that take long are finished in the
    /// background.
    pub async fn remove_now(self: &Arc<Self>, removals: Vec<Removal>) {
        let (sandboxes, snapshots) = sandboxes_first(removals);
        self.remove_each(sandboxes).await;
        let runtime = self.clone();
        let removed = tokio::spawn(async move { runtime.remove_each(snapshots).await });
        drop(timeout(SNAPSHOT_WAIT, removed).await);
    }

    pub(super) fn remove_in_background(self: &Arc<Self>, removals: Vec<Removal>) {
        if !removals.is_empty() {
            let runtime = self.clone();
            tokio::spawn(async move { runtime.remove(removals).await });
        }
    }

    async fn remove_each(&self, removals: Vec<Removal>) {
        let nodes = self.fleet.up();
        let remove = |removal| step::run_with_timeout(self.remove_one(removal, &nodes));
        join_all(removals.into_iter().map(remove)).await;
    }

    async fn remove_one(&self, removal: Removal, nodes: &[Node]) -> anyhow::Result<()> {
        let holds_it = |node: &&Node| match &removal.target {
            RemovalTarget::Sandbox { node: name } => node.status.instance == *name,
            RemovalTarget::Snapshot { store_id } => node.status.snapshot_store_id == *store_id,
        };
        let Some(mut client) = nodes.iter().find(holds_it).map(|node| node.client.clone()) else {
            return Ok(());
        };
        let (tenant, name) = (&removal.tenant, removal.name.clone());
        let deleted = match removal.target {
            RemovalTarget::Sandbox { .. } => client
                .delete_sandbox(fleet::request(tenant, DeleteSandboxRequest { sandbox_id: name }))
                .await
                .map(drop),
            RemovalTarget::Snapshot { .. } => client
                .delete_snapshot(fleet::request(
                    tenant,
                    DeleteSnapshotRequest { snapshot_id: name },
                ))
                .await
                .map(drop),
        };
        if let Err(status) = deleted
            && status.code() != Code::NotFound
        {
            return Err(status.into());
        }
        metrics::counter!("berth_sweep_actions_total", "action" => "remove").increment(1);
        Ok(self.store.cleanup().finish_removal(removal).await?)
    }
}

/// Sandboxes are deleted first, so that none can finish writing a snapshot after its deletion.
fn sandboxes_first(removals: Vec<Removal>) -> (Vec<Removal>, Vec<Removal>) {
    removals
        .into_iter()
        .partition(|removal| matches!(removal.target, RemovalTarget::Sandbox { .. }))
}
