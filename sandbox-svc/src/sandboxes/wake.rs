//! Gets a sandbox's guest: the one that is connected, the one that is running, or a new one.

use std::sync::Arc;
use std::time::Duration;

use berth_api::sandbox::v1::{BootCause, Lease};

use super::{Sandbox, Sandboxes, Turn, Variables};
use crate::error::{Error, Result};
use crate::ids::Key;
use crate::launcher::Guest;
use crate::link::{Link, LinkError, Settings};
use crate::registry::Record;

/// The pauses before attaching again to a running container whose connection broke at once.
const REATTACH_PAUSES: [Duration; 3] =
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
            sandbox.admit(lease).await?;
            if let Some(link) = sandbox.ready_link() {
                return Ok(link);
            }
        }
        let (lease, boot_id) = (lease.cloned(), boot_id.to_owned());
        self.in_turn(key, async move |this, turn| {
            let sandbox = this.get(turn.key())?;
            sandbox.admit(lease.as_ref()).await?;
            if !boot_id.is_empty() && sandbox.record().is_parked() {
                return Err(Error::BootEnded(boot_id));
            }
            let link = this.make_ready(&turn).await?;
            // The caller may have been replaced in the time that waking took.
            sandbox.admit(lease.as_ref()).await?;
            Ok(link)
        })
        .await
    }

    pub async fn wake(self: &Arc<Self>, key: &Key) -> Result<Arc<Record>> {
        self.wake_with(key, None, None).await
    }

    /// Also replaces its variables and its secrets, where they are given.
    pub async fn wake_with(
        self: &Arc<Self>,
        key: &Key,
        variables: Option<Variables>,
        secrets: Option<Variables>,
    ) -> Result<Arc<Record>> {
        let link = self.link(key, None, "").await?;
        let sandbox = self.get(key)?;
        self.set_variables(&sandbox, &link, variables, secrets).await?;
        let record = sandbox.record();
        // The caller must not hear of a later boot, which has not been given these secrets.
        if record.boot_id != link.boot_id() {
            return Err(LinkError::Closed.into());
        }
        Ok(record)
    }

    /// Connects, and finishes a restore that was cut short.
    pub async fn make_ready(&self, turn: &Turn) -> Result<Link> {
        let sandbox = self.get(turn.key())?;
        let link = self.connected(&sandbox).await?;
        self.finish_restoring(&sandbox, &link).await?;
        Ok(link)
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
        match self.reattach(sandbox).await? {
            Some(guest) if guest.link.boot_id() == record.boot_id => {
                tracing::info!(sandbox_id = sandbox.key.id, "adopted a running sandbox");
                Ok(self.install(sandbox, guest))
            }
            Some(guest) => self.begin_boot(sandbox, guest, BootCause::Reset).await,
            None => self.reboot(sandbox, BootCause::Reset).await,
        }
    }

    /// `None` if there is no guest worth keeping. An engine that fails proves nothing of the kind.
    async fn reattach(&self, sandbox: &Sandbox) -> Result<Option<Guest>> {
        let (launcher, record) = (&self.parts.launcher, sandbox.record());
        let settings = Settings {
            restarted: record.boot_cause() != BootCause::Created,
            needs_secrets: record.needs_secrets,
            ..launcher.settings(&record.spec)
        };
        let mut pauses = REATTACH_PAUSES.into_iter();
        loop {
            let containers = launcher.engine.containers(Some(sandbox.files)).await?;
            let Some(container) = containers.into_iter().find(|container| container.running) else {
                return Ok(None);
            };
            if container.network.as_deref() != launcher.egress.docker_network(&record.spec.network)
            {
                tracing::warn!(
                    sandbox_id = sandbox.key.id,
                    "replacing a container on another network"
                );
                return Ok(None);
            }
            let error = match launcher.connect(container.id, settings.clone()).await {
                Ok(guest) => return Ok(Some(guest)),
                Err(Error::Engine(error)) if error.is_not_found() => return Ok(None),
                Err(Error::Link(error)) => error,
                Err(error) => return Err(error),
            };
            // A broken connection may be the network's fault, and not the guest's.
            match pauses.next().filter(|_| matches!(error, LinkError::Lost | LinkError::Closed)) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => {
                    tracing::warn!(sandbox_id = sandbox.key.id, %error, "replacing a guest");
                    return Ok(None);
                }
            }
        }
    }

    async fn reboot(&self, sandbox: &Arc<Sandbox>, cause: BootCause) -> Result<Link> {
        // A new container brings empty volumes, after which only the record knows of the loss.
        if !self.parts.launcher.engine.has_volumes(sandbox.files).await? {
            let note = |record: &mut Record| {
                record.files_lost = true;
                Ok(())
            };
            sandbox.update(note).await?;
        }
        let guest = self.new_guest(sandbox).await?;
        self.begin_boot(sandbox, guest, cause).await
    }

    pub(super) async fn new_guest(&self, sandbox: &Sandbox) -> Result<Guest> {
        let record = sandbox.record();
        let image_id = self.image_for(&record.tenant, &record.spec, Some(&record.image_id)).await?;
        self.parts.launcher.replace(sandbox.files, &record, &image_id).await
    }

    async fn begin_boot(
        &self,
        sandbox: &Arc<Sandbox>,
        guest: Guest,
        cause: BootCause,
    ) -> Result<Link> {
        let boot_id = guest.link.boot_id().to_owned();
        let cause = if sandbox.record().files_lost { BootCause::FilesLost } else { cause };
        let note = move |record: &mut Record| {
            (record.boot_id, record.boot_cause) = (boot_id, cause.into());
            (record.quarantine_end, record.files_lost) = (None, false);
            Ok(())
        };
        sandbox.update(note).await?;
        let cause = cause.as_str_name().trim_start_matches("BOOT_CAUSE_").to_lowercase();
        tracing::info!(sandbox_id = sandbox.key.id, cause, "a sandbox has a new boot");
        metrics::counter!("berth_sandbox_reboots_total", "cause" => cause).increment(1);
        Ok(self.install(sandbox, guest))
    }

    fn install(&self, sandbox: &Sandbox, guest: Guest) -> Link {
        let link = guest.link.clone();
        sandbox.connect(guest, &self.parts.launcher.egress);
        link
    }
}
