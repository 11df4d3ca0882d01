//! Gets a guest running in a container, and removes containers and files for good.

use std::sync::Arc;

use crate::egress::Egress;
use crate::engine::{Blueprint, Engine, Role};
use crate::error::{Error, Result};
use crate::holds::{Hold, Holds};
use crate::ids::FilesId;
use crate::link::{Link, LinkError, Settings};
use crate::registry::{Record, Registry, Spec};

pub struct Launcher {
    pub engine: Arc<Engine>,
    pub registry: Arc<Registry>,
    pub holds: Holds,
    pub runtime: Option<String>,
    pub egress: Arc<Egress>,
}

/// A running container and the connection to it.
pub struct Guest {
    pub container: String,
    pub link: Link,
}

/// A guest with new, empty volumes, which no user has had.
pub struct Spare {
    pub hold: Hold,
    pub image_id: String,
    pub guest: Guest,
}

impl Launcher {
    /// The part of a spec that is fixed when a container starts. The rest goes to its guest, and
    /// only once the container belongs to a sandbox.
    pub fn container_spec(&self, spec: &Spec) -> Spec {
        let joins_network = self.egress.docker_network(&spec.network).is_some();
        Spec {
            image: spec.image.clone(),
            setup: spec.setup.clone(),
            resources: spec.resources,
            network: if joins_network { spec.network.clone() } else { Default::default() },
            variables: Default::default(),
        }
    }

    /// What the guest of such a sandbox is told, secrets aside.
    pub fn settings(&self, spec: &Spec) -> Settings {
        let proxy = self.egress.uses_proxy(&spec.network);
        Settings { env: spec.variables.clone(), proxy, ..Default::default() }
    }

    /// Leaves nothing behind if it fails. It must not be dropped halfway.
    pub async fn spare(&self, spec: &Spec, image_id: String, settings: Settings) -> Result<Spare> {
        let hold = self.holds.mint();
        match self.boot(Role::Spare, hold.files, spec, &image_id, settings).await {
            Ok(guest) => Ok(Spare { hold, image_id, guest }),
            Err(error) => {
                self.purge_or_leave_to_sweep(hold.files).await;
                Err(error)
            }
        }
    }

    pub async fn discard(&self, spare: Spare) {
        self.purge_or_leave_to_sweep(spare.hold.files).await;
    }

    /// Starts a new container on files that exist, in place of any that has them now.
    pub async fn replace(&self, files: FilesId, record: &Record, image_id: &str) -> Result<Guest> {
        let settings = Settings {
            restarted: true,
            needs_secrets: record.needs_secrets,
            ..self.settings(&record.spec)
        };
        let mut attempts = 1..5;
        loop {
            self.engine.remove_containers_of(files).await?;
            match self.boot(Role::Sandbox, files, &record.spec, image_id, settings.clone()).await {
                Ok(guest) => return Ok(guest),
                // The engine is still creating the container that a killed run asked for.
                Err(Error::Engine(error)) if error.is_conflict() && attempts.next().is_some() => {
                    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
                }
                Err(error) => {
                    let _ = self.engine.remove_containers_of(files).await;
                    return Err(error);
                }
            }
        }
    }

    async fn boot(
        &self,
        role: Role,
        files: FilesId,
        spec: &Spec,
        image_id: &str,
        settings: Settings,
    ) -> Result<Guest> {
        let blueprint = Blueprint {
            role,
            files,
            image_id,
            resources: spec.resources,
            network: self.egress.network_to_join(&self.engine, &spec.network).await?,
            runtime: self.runtime.as_deref(),
        };
        let container = self.engine.start(&blueprint).await?;
        self.connect(container, settings).await.map_err(|error| match error {
            Error::Link(cause) => Error::GuestDidNotStart { image: spec.image.clone(), cause },
            error => error,
        })
    }

    #[tracing::instrument(name = "connect to guest", skip_all)]
    pub async fn connect(&self, container: String, settings: Settings) -> Result<Guest> {
        let attachment = self.engine.attach(&container).await?;
        // The engine attaches to a container that has just stopped, and then says nothing.
        let link = tokio::select! {
            biased;
            link = Link::connect(attachment.output, attachment.input, settings) => link?,
            () = self.engine.stopped(&container) => return Err(LinkError::Lost.into()),
        };
        Ok(Guest { container, link })
    }

    /// Removes files and their container. Once this has begun, a sweep will finish it.
    pub async fn purge(&self, files: FilesId) -> Result<()> {
        // On a full disk the note may not fit, and that is when removing matters most.
        if let Err(error) = self.registry.with(move |registry| registry.doom(files)).await {
            tracing::warn!(%files, %error, "cannot note a removal in the data directory");
        }
        self.engine.remove_containers_of(files).await?;
        self.engine.remove_volumes(files).await?;
        Ok(self.registry.with(move |registry| registry.forget(files)).await?)
    }

    pub async fn purge_or_leave_to_sweep(&self, files: FilesId) {
        if let Err(error) = self.purge(files).await {
            tracing::warn!(%files, %error, "a removal is left to the next sweep");
        }
    }
}
