//! Starts a guest in a new or a stopped container, or connects to one that is running. The link to a
//! guest runs over the container's attached standard input and output.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};

use super::Engine;
use super::container_spec::{ContainerSpec, Role};
use super::containers::Listed;
use super::error::{EngineError, Result};
use crate::backend::{BackendError, Container, ContainerId, Guest, ReconnectError, SandboxSpec};
use crate::ids::FilesId;
use crate::link::{Link, LinkError, Settings, Start};

/// The back-off while another container has the name that a new one needs.
const NAME_CONFLICT_BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(500)).with_max_times(4);
const RESUME_BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(500)).with_max_times(2);
/// How long the engine may take to notice that a guest has exited.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) enum ConnectError {
    Engine(EngineError),
    Guest(LinkError),
}

enum ReplaceError {
    RemovingOld(EngineError),
    StartingNew(ConnectError),
}

impl Engine {
    pub async fn start_spare(
        &self,
        spec: &SandboxSpec<'_>,
        settings: Settings,
    ) -> Result<Guest, BackendError> {
        let settings = Settings { start: Start::NewFiles.into(), ..settings };
        self.start_guest(Role::Spare, spec, settings).await.map_err(|error| error.at_start(spec))
    }

    pub async fn replace(
        &self,
        spec: &SandboxSpec<'_>,
        settings: Settings,
    ) -> Result<Guest, BackendError> {
        let attempt = || async {
            self.remove_containers_of(spec.files).await.map_err(ReplaceError::RemovingOld)?;
            let started = self.start_guest(Role::Sandbox, spec, settings.clone()).await;
            started.map_err(ReplaceError::StartingNew)
        };
        // The engine may still be creating a container that a killed run of the service asked for.
        let name_is_taken = |error: &ReplaceError| match error {
            ReplaceError::StartingNew(ConnectError::Engine(error)) => error.is_conflict(),
            _ => false,
        };
        match attempt.retry(NAME_CONFLICT_BACKOFF).when(name_is_taken).await {
            Ok(guest) => Ok(guest),
            Err(ReplaceError::RemovingOld(error)) => Err(error.into()),
            Err(ReplaceError::StartingNew(error)) => {
                let _ = self.remove_containers_of(spec.files).await;
                Err(error.at_start(spec))
            }
        }
    }

    pub async fn resume(
        &self,
        spec: &SandboxSpec<'_>,
        settings: Settings,
    ) -> Result<Option<Guest>, BackendError> {
        let fits = |it: &Listed| it.is_resumable && it.network.as_deref() == spec.network;
        let found = self.containers(Some(spec.files)).await?.into_iter().find(fits);
        let Some(Listed { container: Container { id: container, .. }, network, .. }) = found else {
            return Ok(None);
        };
        if let Some(network) = &network {
            self.check_network(network).await?;
        }
        let start = || async {
            self.restart_container(&container).await.map_err(ConnectError::Engine)?;
            self.connect(&container, settings.clone()).await
        };
        let connection_broke = |error: &ConnectError| {
            matches!(error, ConnectError::Guest(LinkError::Lost | LinkError::Closed))
        };
        match start.retry(RESUME_BACKOFF).when(connection_broke).await {
            Ok(link) => Ok(Some(Guest { container, link, network })),
            // It is gone, or someone is removing it.
            Err(ConnectError::Engine(error)) if error.is_not_found() || error.is_conflict() => {
                Ok(None)
            }
            Err(error) if connection_broke(&error) && self.has_exited(&container).await => {
                tracing::warn!(?container, "a guest keeps exiting in its old container");
                Ok(None)
            }
            // The machine may only be slow, and the container has the only copy of the layer.
            Err(error) => {
                let _ = self.stop_containers_of(spec.files).await;
                Err(error.at_start(spec))
            }
        }
    }

    async fn has_exited(&self, container: &ContainerId) -> bool {
        tokio::time::timeout(EXIT_TIMEOUT, self.stopped(container)).await.is_ok()
    }

    pub async fn reconnect(
        &self,
        files: FilesId,
        settings: Settings,
    ) -> Result<Guest, ReconnectError> {
        let containers = self.containers(Some(files)).await?;
        let running = containers.into_iter().find(|listed| listed.container.running);
        let Listed { container, network, .. } = running.ok_or(ReconnectError::NotRunning)?;
        let container = container.id;
        match self.connect(&container, settings).await {
            Ok(link) => Ok(Guest { container, link, network }),
            Err(ConnectError::Guest(error)) => Err(ReconnectError::Guest(error)),
            Err(ConnectError::Engine(error)) if error.is_not_found() => {
                Err(ReconnectError::NotRunning)
            }
            Err(ConnectError::Engine(error)) => Err(error.into()),
        }
    }

    async fn start_guest(
        &self,
        role: Role,
        spec: &SandboxSpec<'_>,
        settings: Settings,
    ) -> Result<Guest, ConnectError> {
        let SandboxSpec { files, image, resources, network, .. } = *spec;
        let has_new_volumes = settings.start() == Start::NewFiles;
        let spec = ContainerSpec { role, files, image, resources, network, has_new_volumes };
        let container = self.start_container(&spec).await.map_err(ConnectError::Engine)?;
        let link = self.connect(&container, settings).await?;
        Ok(Guest { container, link, network: network.map(String::from) })
    }

    #[tracing::instrument(name = "connect to guest", skip_all)]
    pub(super) async fn connect(
        &self,
        container: &ContainerId,
        settings: Settings,
    ) -> Result<Link, ConnectError> {
        let attachment = self.attach(container).await.map_err(ConnectError::Engine)?;
        // Attaching to a container that has just stopped succeeds, and then no output ever comes.
        let link = tokio::select! {
            biased;
            link = Link::connect(attachment.output, attachment.input, settings) => link,
            () = self.stopped(container) => Err(LinkError::Lost),
        };
        link.map_err(ConnectError::Guest)
    }
}

impl ConnectError {
    /// The error for a container that was just started, where a failed handshake is most likely
    /// the image's fault.
    fn at_start(self, spec: &SandboxSpec<'_>) -> BackendError {
        match self {
            Self::Engine(error) => error.into(),
            Self::Guest(LinkError::Refused(fault)) => BackendError::GuestRefused(fault),
            Self::Guest(cause) => {
                BackendError::GuestDidNotStart { image: spec.image_name.into(), cause }
            }
        }
    }
}
