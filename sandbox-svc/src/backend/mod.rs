//! Runs sandboxes on a container platform. Docker is the only one so far.
//!
//! [`Backend`] is all that the rest of the service sees. It identifies a sandbox by its
//! [`FilesId`] and says nothing of how containers, files or images are stored. It guarantees that:
//!
//! - at most one container uses a sandbox's files at a time;
//! - a container starts only if its memory, CPU and process limits are enforced;
//! - removing a sandbox's container keeps its volumes, and stopping it keeps its layer too: the files
//!   outside them;
//! - stopping or deleting anything twice is not an error;
//! - [`Backend::list`] returns only what this instance of the service created.
//!
//! The interface assumes that the platform can confirm that a container has stopped, that it has a
//! store of images which it can list and build into, and that a network is chosen by name. The
//! service also assumes that all sandboxes of a node share one disk (`sandboxes/disk.rs`). A backend
//! must apply the tenants' [`Grant`]s in [`Backend::obtain_image`].

mod docker;
mod error;
mod grants;
mod image_name;
mod types;

use std::time::SystemTime;

use self::docker::Engine;
pub use self::error::{BackendError, ReconnectError};
pub use self::grants::Grant;
pub use self::types::{
    BackendSettings, BuildSpec, BuildStep, Container, ContainerId, FilesStatus, Guest,
    ImageDigests, ImageId, ImagePolicy, Inventory, Progress, ProgressSender, SandboxSpec, Variable,
};
use crate::ids::FilesId;
use crate::link::{Link, Settings};

type Result<T, E = BackendError> = std::result::Result<T, E>;

pub struct Backend {
    engine: Engine,
}

impl Backend {
    /// Does no I/O, so the service can start before the platform does.
    pub fn new(settings: BackendSettings) -> Self {
        Self { engine: Engine::new(settings) }
    }

    /// The name that marks what this service owns.
    pub fn instance(&self) -> &str {
        self.engine.instance()
    }

    /// Succeeds if the platform is reachable and can enforce limits.
    pub async fn check(&self) -> Result<()> {
        Ok(self.engine.check().await?)
    }

    /// Starts a spare: a guest on new files, as the image has them, that belong to no sandbox yet.
    ///
    /// After a failure the caller must [`delete`](Self::delete) the files.
    pub async fn start_spare(&self, spec: &SandboxSpec<'_>, settings: Settings) -> Result<Guest> {
        self.engine.start_spare(spec, settings).await
    }

    /// Records that a spare now belongs to a sandbox, so that its files may hold a user's data.
    pub async fn mark_used(&self, container: &ContainerId, files: FilesId) -> Result<()> {
        Ok(self.engine.mark_used(container, files).await?)
    }

    /// Starts a new container on a sandbox's volumes, in place of any that uses them now. Volumes
    /// that are missing are recreated.
    pub async fn replace(&self, spec: &SandboxSpec<'_>, settings: Settings) -> Result<Guest> {
        self.engine.replace(spec, settings).await
    }

    /// Starts a new guest in the container that a sandbox has, so that its layer is kept. `None` if
    /// it has none that can run again on this network.
    pub async fn resume(
        &self,
        spec: &SandboxSpec<'_>,
        settings: Settings,
    ) -> Result<Option<Guest>> {
        self.engine.resume(spec, settings).await
    }

    /// Connects to the guest that is already running on these files.
    pub async fn reconnect(
        &self,
        files: FilesId,
        settings: Settings,
    ) -> Result<Guest, ReconnectError> {
        self.engine.reconnect(files, settings).await
    }

    /// Stops a sandbox's container and keeps it. On success none of its processes is left.
    pub async fn stop(&self, files: FilesId) -> Result<()> {
        Ok(self.engine.stop_containers_of(files).await?)
    }

    /// Removes a sandbox's container and keeps its volumes. On success none of its processes is left.
    pub async fn remove_containers(&self, files: FilesId) -> Result<()> {
        Ok(self.engine.remove_containers_of(files).await?)
    }

    /// Like [`remove_containers`](Self::remove_containers), for one particular container.
    pub async fn remove_container(&self, container: &ContainerId) -> Result<()> {
        Ok(self.engine.remove_container(container).await?)
    }

    /// Stops a sandbox and deletes its files.
    pub async fn delete(&self, files: FilesId) -> Result<()> {
        self.engine.remove_containers_of(files).await?;
        Ok(self.engine.remove_volumes(files).await?)
    }

    pub async fn files_status(&self, files: FilesId) -> Result<FilesStatus> {
        Ok(self.engine.files_status(files).await?)
    }

    /// Everything that this instance owns. It fails rather than return part of it.
    pub async fn list(&self) -> Result<Inventory> {
        Ok(self.engine.inventory().await?)
    }

    /// Makes the named image available, if the tenant may use it.
    pub async fn obtain_image(
        &self,
        tenant: &str,
        name: &str,
        progress: &ProgressSender,
    ) -> Result<ImageId> {
        Ok(self.engine.obtain_image(tenant, name, progress).await?)
    }

    /// Whether a sandbox can still be started from an image that was obtained or built earlier.
    pub async fn has_image(&self, image: &ImageId) -> Result<bool> {
        Ok(self.engine.image(image.as_str()).await?.is_some())
    }

    /// The digests of the image, or for a built one, of the image that it was built on.
    pub async fn digests(&self, image: &ImageId) -> Result<ImageDigests> {
        Ok(self.engine.digests(image).await?)
    }

    /// The result of an earlier build with this [`BuildSpec::fingerprint`].
    pub async fn find_built_image(&self, fingerprint: &str) -> Result<Option<ImageId>> {
        Ok(self.engine.built_image(fingerprint).await?)
    }

    /// Runs a setup's steps on a base image, and returns an image of the result.
    ///
    /// With `serve_proxy`, the steps get an HTTP proxy. It is called with the link that carries
    /// their connections, and what it returns is dropped when the build ends.
    pub async fn build_image<G>(
        &self,
        spec: &BuildSpec<'_>,
        serve_proxy: Option<impl FnOnce(Link) -> G>,
        progress: &ProgressSender,
    ) -> Result<ImageId> {
        self.engine.build_image(spec, serve_proxy, progress).await
    }

    /// Deletes each image that this instance built, if `is_unused` accepts its id and creation
    /// time. An image that a container still uses is kept.
    pub async fn delete_built_images(
        &self,
        is_unused: impl Fn(&ImageId, SystemTime) -> bool,
    ) -> Result<()> {
        Ok(self.engine.remove_built_images(is_unused).await?)
    }
}
