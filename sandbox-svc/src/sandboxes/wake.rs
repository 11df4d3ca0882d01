//! Gets a connection to a sandbox's guest. In order of preference, it uses the open connection,
//! reconnects to the running guest, starts a new guest in the same container, or starts a new
//! container. A new guest is a new boot, which is recorded before any call uses it.

use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use berth_api::sandbox::v1::{BootCause, Lease};

use super::error::{Error, Result};
use super::registry::Record;
use super::{Changes, Sandbox, SandboxGuard, Sandboxes};
use crate::backend::{FilesStatus, Guest, ImageId, ReconnectError};
use crate::ids::Key;
use crate::link::{Link, LinkError, Settings};

/// The back-off between attempts to reconnect to a running guest whose connection breaks at once.
const RECONNECT_DELAYS: [Duration; 3] =
    [Duration::from_millis(20), Duration::from_millis(200), Duration::from_secs(2)];

impl Sandboxes {
    /// The connection for a call. If the call names a boot, a parked sandbox is left parked.
    pub async fn link(
        self: &Arc<Self>,
        key: &Key,
        lease: Option<&Lease>,
        boot_id: &str,
    ) -> Result<Link> {
        if let Ok(sandbox) = self.get(key) {
            sandbox.check_lease(lease).await?;
            if let Some(link) = sandbox.ready_link() {
                return Ok(link);
            }
        }
        let lease = lease.cloned();
        let boot_id = boot_id.to_owned();
        self.with_lock(key, async move |this, guard| {
            let sandbox = this.get(guard.key())?;
            sandbox.check_lease(lease.as_ref()).await?;
            if !boot_id.is_empty() && sandbox.record().is_parked() {
                return Err(Error::BootEnded(boot_id));
            }
            let link = this.make_ready(&guard).await?;
            // The lease may have passed to another caller while the sandbox was waking.
            sandbox.check_lease(lease.as_ref()).await?;
            Ok(link)
        })
        .await
    }

    pub async fn wake(self: &Arc<Self>, key: &Key) -> Result<Arc<Record>> {
        self.wake_with(key, Changes::default()).await
    }

    /// Wakes the sandbox, and applies `changes`.
    pub async fn wake_with(self: &Arc<Self>, key: &Key, changes: Changes) -> Result<Arc<Record>> {
        let link = self.link(key, None, "").await?;
        let sandbox = self.get(key)?;
        self.apply(&sandbox, &link, changes).await?;
        let record = sandbox.record();
        // Never report a later boot to the caller: it has not been given these secrets.
        if record.boot_id != link.boot_id() {
            return Err(LinkError::Closed.into());
        }
        Ok(record)
    }

    /// Connects, and finishes any restore that was interrupted.
    pub async fn make_ready(&self, guard: &SandboxGuard) -> Result<Link> {
        let sandbox = self.get(guard.key())?;
        let link = self.connected(&sandbox).await?;
        self.finish_restoring(&sandbox, link).await
    }

    pub(super) async fn connected(&self, sandbox: &Arc<Sandbox>) -> Result<Link> {
        if let Some(link) = sandbox.link() {
            return Ok(link);
        }
        sandbox.disconnect();
        let record = sandbox.record();
        if record.is_parked() {
            let reservation = self.parts.capacity.reserve(record.spec.memory())?;
            let link = self.reboot(sandbox, BootCause::Woken).await?;
            sandbox.set_reservation(Some(reservation));
            return Ok(link);
        }
        // Its container may be one that was about to be replaced, and so cannot count as new.
        if record.layer_pending {
            return self.reboot(sandbox, BootCause::Reset).await;
        }
        let sandbox_id = &sandbox.key.id;
        let network = self.parts.launcher.egress.named_network(&record.spec.network);
        // A guest that something else has started is not trusted, since root can replace its file.
        match self.reconnect(sandbox).await?.filter(|it| it.link.boot_id() == record.boot_id) {
            Some(guest) if guest.network.as_deref() == network => {
                tracing::info!(sandbox_id, "adopted a running sandbox");
                return Ok(self.install(sandbox, guest));
            }
            Some(guest) => {
                tracing::warn!(sandbox_id, "replacing a container on another network");
                if let Err(error) = self.save_layer(sandbox, &guest.link).await {
                    tracing::warn!(sandbox_id, %error, "cannot save a container's files");
                }
            }
            None => {}
        }
        self.reboot(sandbox, BootCause::Reset).await
    }

    /// `None` if the guest must be replaced. A backend failure is an error instead, since the guest
    /// may be fine.
    async fn reconnect(&self, sandbox: &Sandbox) -> Result<Option<Guest>> {
        let launcher = &self.parts.launcher;
        let record = sandbox.record();
        let settings = Settings {
            restarted: record.boot_cause() != BootCause::Created,
            ..launcher.later_settings(&record)
        };
        let reconnect = || self.parts.backend.reconnect(sandbox.files, settings.clone());
        // A broken connection may be the network's fault rather than the guest's.
        let connection_broke = |error: &ReconnectError| {
            matches!(error, ReconnectError::Guest(LinkError::Lost | LinkError::Closed))
        };
        let sandbox_id = &sandbox.key.id;
        match reconnect.retry(RECONNECT_DELAYS.into_iter()).when(connection_broke).await {
            Ok(guest) => return Ok(Some(guest)),
            Err(ReconnectError::Backend(error)) => return Err(error.into()),
            Err(ReconnectError::NotRunning) => {}
            Err(ReconnectError::Guest(error)) => {
                tracing::warn!(sandbox_id, %error, "replacing a guest");
            }
        }
        Ok(None)
    }

    pub(super) async fn reboot(&self, sandbox: &Arc<Sandbox>, cause: BootCause) -> Result<Link> {
        // A new container recreates missing volumes, so record the loss while it can still be seen.
        if self.parts.backend.files_status(sandbox.files).await? != FilesStatus::Intact {
            sandbox.change(|record| record.files_lost = true).await?;
        }
        let guest = self.new_guest(sandbox).await?;
        self.begin_boot(sandbox, guest, cause).await
    }

    /// If this takes a new container, the record says that its layer is still to be restored.
    pub(super) async fn new_guest(&self, sandbox: &Arc<Sandbox>) -> Result<Guest> {
        let launcher = &self.parts.launcher;
        if !sandbox.record().layer_pending {
            if let Some(guest) = launcher.resume(sandbox.files, &sandbox.record()).await? {
                let keep = |record: &mut Record| {
                    record.container_lost = false;
                    record.setup_rebuilt = false;
                };
                sandbox.change(keep).await?;
                return Ok(guest);
            }
            sandbox.change(Record::lose_layer).await?;
        }
        if !self.parts.backend.has_image(&sandbox.record().image()).await? {
            let image_id = self.image_for_layer(sandbox).await?.as_str().into();
            sandbox.change(|record| record.image_id = image_id).await?;
        }
        launcher.replace(sandbox.files, &sandbox.record()).await
    }

    /// The image that the layer to be restored was taken on, or else what the spec means now.
    async fn image_for_layer(&self, sandbox: &Sandbox) -> Result<ImageId> {
        let record = sandbox.record();
        let checkpoints = record.checkpoints.iter().map(|it| &it.snapshot_id);
        for id in record.restoring.iter().chain(checkpoints) {
            let Some(root) = self.parts.store.find_intact(&sandbox.key.sibling(id)).await? else {
                continue;
            };
            match root.origin {
                Some(origin) if !origin.is_portable => {
                    return self.image_of(&record.tenant, &origin).await;
                }
                _ => break,
            }
        }
        self.parts.images.resolve(&record.tenant, &record.spec.image, &record.spec.setup).await
    }

    async fn begin_boot(
        &self,
        sandbox: &Arc<Sandbox>,
        guest: Guest,
        cause: BootCause,
    ) -> Result<Link> {
        let boot_id = guest.link.boot_id().to_owned();
        let cause = if sandbox.record().files_lost { BootCause::FilesLost } else { cause };
        let change = move |record: &mut Record| {
            record.boot_id = boot_id;
            record.boot_cause = cause.into();
            record.quarantine_end = None;
            record.files_lost = false;
            Ok(())
        };
        sandbox.update(change).await?;
        let cause = cause.as_str_name().trim_start_matches("BOOT_CAUSE_").to_lowercase();
        tracing::info!(sandbox_id = sandbox.key.id, cause, "a sandbox has a new boot");
        metrics::counter!("berth_sandbox_reboots_total", "cause" => cause).increment(1);
        Ok(self.install(sandbox, guest))
    }

    fn install(&self, sandbox: &Arc<Sandbox>, guest: Guest) -> Link {
        let link = guest.link.clone();
        sandbox.connect(guest, &self.parts.launcher.egress);
        link
    }
}
