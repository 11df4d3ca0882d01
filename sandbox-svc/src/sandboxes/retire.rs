//! Parks and deletes sandboxes.
//!
//! The container goes before the record changes, so that if the engine is down the call fails with
//! nothing changed, and success means that no process is left.

use std::sync::Arc;
use std::time::SystemTime;

use berth_api::sandbox::v1::Lease;

use super::{Sandbox, Sandboxes, Turn};
use crate::error::{Error, Result};
use crate::ids::Key;
use crate::registry::Record;

impl Sandboxes {
    pub async fn park(
        self: &Arc<Self>,
        key: &Key,
        lease: Option<Lease>,
        quarantine: bool,
    ) -> Result<Arc<Record>> {
        let files_turn = self.turns.wait_for_files(key).await;
        self.in_turn(key, async move |this, turn| {
            let _files_turn = files_turn;
            let sandbox = this.get(turn.key())?;
            sandbox.admit(lease.as_ref()).await?;
            this.stop(&sandbox).await?;
            let end = quarantine.then(|| (SystemTime::now() + this.parts.quarantine).into());
            let note = move |record: &mut Record| {
                record.boot_id.clear();
                // Repeating the call does not put the end off.
                record.quarantine_end = record.quarantine_end.or(end);
                Ok(())
            };
            sandbox.update(note).await?;
            sandbox.set_reservation(None);
            tracing::info!(quarantine, "parked a sandbox");
            Ok(sandbox.record())
        })
        .await
    }

    pub async fn delete(self: &Arc<Self>, key: &Key) -> Result<()> {
        // A restore has the turn, and so has a snapshot of a parked sandbox.
        let deletion = self.parts.store.in_flight.cancel_sandbox(key);
        self.in_turn(key, async move |this, turn| {
            let deleted = match this.delete_in(&turn).await {
                // A create whose restore is cancelled removes the sandbox itself.
                Err(Error::NoSandbox(_)) if deletion.has_cancelled() => Ok(()),
                deleted => deleted,
            };
            // The next to have the turn may create another sandbox of this name.
            drop(deletion);
            deleted
        })
        .await
    }

    pub async fn delete_in(&self, turn: &Turn) -> Result<()> {
        let sandbox = self.get(turn.key())?;
        let _deletion = self.parts.store.in_flight.cancel_sandbox(&sandbox.key);
        self.stop(&sandbox).await?;
        self.remove(&sandbox).await?;
        self.delete_fork_snapshot(&sandbox);
        tracing::info!(sandbox_id = sandbox.key.id, "deleted a sandbox");
        Ok(())
    }

    pub async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        sandbox.disconnect();
        Ok(self.parts.launcher.engine.remove_containers_of(sandbox.files).await?)
    }

    pub(super) async fn remove(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        sandbox.doom().await?;
        self.table.write().remove(&sandbox.key);
        self.parts.launcher.purge_or_leave_to_sweep(sandbox.files).await;
        Ok(())
    }
}
