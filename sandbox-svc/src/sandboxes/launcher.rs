//! Translates a sandbox's spec into calls to the backend, and deletes files in a way that
//! survives a crash.

use std::sync::Arc;

use super::error::Result;
use super::holds::{Hold, Holds};
use super::registry::{Record, Registry, Spec};
use crate::backend::{Backend, Guest, ImageId, SandboxSpec};
use crate::egress::Egress;
use crate::ids::FilesId;
use crate::link::{Settings, Start};

pub struct Launcher {
    pub backend: Arc<Backend>,
    pub registry: Arc<Registry>,
    pub holds: Holds,
    pub egress: Arc<Egress>,
    pub refuse_root: bool,
}

/// A running guest with new files, which belongs to no sandbox yet.
pub struct Spare {
    pub hold: Hold,
    pub image_id: ImageId,
    pub guest: Guest,
}

impl Launcher {
    /// The part of a spec that is fixed when a container starts. The rest is sent to the guest,
    /// and only once the container belongs to a sandbox.
    pub fn fixed_part(&self, spec: &Spec) -> Spec {
        let joins_network = self.egress.named_network(&spec.network).is_some();
        Spec {
            image: spec.image.clone(),
            setup: spec.setup.clone(),
            resources: spec.resources,
            network: if joins_network { spec.network.clone() } else { Default::default() },
            variables: Default::default(),
            user: spec.user.clone(),
            workdir: spec.workdir.clone(),
            broker: None,
        }
    }

    /// The guest's settings for this spec, without secrets.
    pub fn settings(&self, spec: &Spec) -> Settings {
        let proxy = self.egress.uses_proxy(&spec.network);
        let mut env = self.egress.mirror_variables(&spec.network);
        env.extend(spec.variables.clone());
        Settings {
            env,
            proxy,
            user: spec.user.clone(),
            workdir: spec.workdir.clone(),
            refuse_root: self.refuse_root,
            interception: spec.broker.as_ref().map(|broker| self.egress.interception(broker)),
            ..Default::default()
        }
    }

    /// The settings for any boot of a sandbox but its first.
    pub fn later_settings(&self, record: &Record) -> Settings {
        Settings {
            restarted: true,
            needs_secrets: record.needs_secrets,
            ..self.settings(&record.spec)
        }
    }

    /// The settings that the spares in this spec's warm pool have.
    pub fn spare_settings(&self, spec: &Spec) -> Settings {
        self.settings(&self.fixed_part(spec))
    }

    /// Starts a spare, and leaves nothing behind if that fails. Not cancel safe.
    pub async fn start_spare(
        &self,
        spec: &Spec,
        image_id: ImageId,
        settings: Settings,
    ) -> Result<Spare> {
        let hold = self.holds.hold_new();
        let spec = self.backend_spec(hold.files, spec, &image_id);
        match self.backend.start_spare(&spec, settings).await {
            Ok(guest) => Ok(Spare { hold, image_id, guest }),
            Err(error) => {
                self.purge_or_leave_to_sweep(hold.files).await;
                Err(error.into())
            }
        }
    }

    pub async fn discard(&self, spare: Spare) {
        self.purge_or_leave_to_sweep(spare.hold.files).await;
    }

    /// Starts a new container on a sandbox's volumes, in place of any that uses them now.
    pub async fn replace(&self, files: FilesId, record: &Record) -> Result<Guest> {
        let start = if record.files_lost { Start::NewFiles } else { Start::NewContainer };
        let settings = Settings { start: start.into(), ..self.later_settings(record) };
        let image = record.image();
        Ok(self.backend.replace(&self.backend_spec(files, &record.spec, &image), settings).await?)
    }

    /// Starts a new guest in the container that a sandbox has, if it has one.
    pub async fn resume(&self, files: FilesId, record: &Record) -> Result<Option<Guest>> {
        let image = record.image();
        let spec = self.backend_spec(files, &record.spec, &image);
        Ok(self.backend.resume(&spec, self.later_settings(record)).await?)
    }

    fn backend_spec<'a>(
        &'a self,
        files: FilesId,
        spec: &'a Spec,
        image: &'a ImageId,
    ) -> SandboxSpec<'a> {
        SandboxSpec {
            files,
            image,
            image_name: &spec.image,
            resources: spec.resources,
            network: self.egress.named_network(&spec.network),
        }
    }

    /// Deletes files and their container. If this is interrupted, a sweep finishes it.
    pub async fn purge(&self, files: FilesId) -> Result<()> {
        // On a full disk the marker may not fit, and that is when deleting matters most.
        let marked = self.registry.with(move |registry| registry.mark_pending_delete(files)).await;
        if let Err(error) = marked {
            tracing::warn!(%files, %error, "cannot note a removal in the data directory");
        }
        self.backend.delete(files).await?;
        Ok(self.registry.with(move |registry| registry.forget(files)).await?)
    }

    pub async fn purge_or_leave_to_sweep(&self, files: FilesId) {
        if let Err(error) = self.purge(files).await {
            tracing::warn!(%files, %error, "a removal is left to the next sweep");
        }
    }
}
