//! Parks and deletes sandboxes.
//!
//! The container is stopped before the record changes. So if the backend is down, the call fails
//! with nothing changed, and if the call succeeds, no process is left.

use std::sync::Arc;
use std::time::SystemTime;

use berth_api::sandbox::v1::Lease;

use super::error::{Error, Result};
use super::registry::Record;
use super::{Sandbox, SandboxGuard, Sandboxes};
use crate::ids::Key;

impl Sandboxes {
    pub async fn park(
        self: &Arc<Self>,
        key: &Key,
        lease: Option<Lease>,
        quarantine: bool,
    ) -> Result<Arc<Record>> {
        let files_guard = self.locks.lock_files(key).await;
        self.with_lock(key, async move |this, guard| {
            let _files_guard = files_guard;
            let sandbox = this.get(guard.key())?;
            sandbox.check_lease(lease.as_ref()).await?;
            if !sandbox.record().is_parked() {
                this.shut_down(&sandbox).await?;
            }
            let end = quarantine.then(|| (SystemTime::now() + this.parts.quarantine).into());
            let change = move |record: &mut Record| {
                record.boot_id.clear();
                // Repeating the call does not extend the quarantine.
                record.quarantine_end = record.quarantine_end.or(end);
                Ok(())
            };
            sandbox.update(change).await?;
            sandbox.set_reservation(None);
            tracing::info!(quarantine, "parked a sandbox");
            Ok(sandbox.record())
        })
        .await
    }

    pub async fn delete(self: &Arc<Self>, key: &Key) -> Result<()> {
        // Cancel copies first: a restore holds the lock, and so does a snapshot of a parked
        // sandbox.
        let deletion = self.parts.store.in_flight.cancel_sandbox(key);
        self.with_lock(key, async move |this, guard| {
            let deleted = match this.delete_locked(&guard).await {
                // A create whose restore is cancelled removes the sandbox itself.
                Err(Error::NoSandbox(_)) if deletion.has_cancelled() => Ok(()),
                deleted => deleted,
            };
            // Stop cancelling before the lock is released, since its next holder may create a new
            // sandbox of this name.
            drop(deletion);
            deleted
        })
        .await
    }

    pub async fn delete_locked(&self, guard: &SandboxGuard) -> Result<()> {
        let sandbox = self.get(guard.key())?;
        let _deletion = self.parts.store.in_flight.cancel_sandbox(&sandbox.key);
        sandbox.disconnect();
        self.parts.backend.remove_containers(sandbox.files).await?;
        self.remove(&sandbox).await?;
        self.delete_fork_snapshot(&sandbox);
        if sandbox.record().has_saved_layer() {
            self.delete_layers(&sandbox, Vec::new());
        }
        tracing::info!(sandbox_id = sandbox.key.id, "deleted a sandbox");
        Ok(())
    }

    pub(super) async fn remove(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        sandbox.delete_record().await?;
        self.table.write().remove(&sandbox.key);
        self.parts.launcher.purge_or_leave_to_sweep(sandbox.files).await;
        Ok(())
    }
}
