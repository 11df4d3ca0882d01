//! Images on the Docker engine: finding, pulling, building and removing them.

mod access;
mod build;
mod credentials;
mod pull;
mod volumes;

use std::time::{Duration, SystemTime};

use bollard::query_parameters::{ListImagesOptions, RemoveImageOptions};

use self::pull::PullError;
use super::error::Result;
use super::{Engine, labelled};
use crate::backend::{ImageDigests, ImageId, ProgressSender};

/// The repository of built images. Each one's tag is the fingerprint of its build.
const BUILT_REPOSITORY: &str = "berth-env";
/// The label on a built image that names the instance which owns it.
const BUILT_BY: &str = "berth.built-by";
/// The label on a built image that names the tenant which may use it.
const BUILT_FOR: &str = "berth.built-for";
/// The label on a built image that holds the id of its base.
const BUILT_ON: &str = "berth.built-on";

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("the image '{image}' is not on the Docker engine: {cause}")]
    Missing { image: String, cause: PullError },
    #[error(
        "the tenant '{tenant}' may not use the image '{image}'; check its name, or ask the \
         operator for --grant-image {tenant}=PREFIX"
    )]
    Denied { tenant: String, image: String },
}

impl ImageError {
    fn denied(tenant: &str, image: &str) -> Self {
        Self::Denied { tenant: tenant.into(), image: image.into() }
    }
}

pub struct Image {
    id: ImageId,
    /// For a built image, the tenant whose setup made it.
    built_for: Option<String>,
    /// For a built image, the id of its base.
    built_on: Option<String>,
    /// Every name that it has, by tag or by digest.
    names: Vec<String>,
    /// The names under which it was pulled from a registry, or all if the engine cannot tell.
    pulled_as: Vec<String>,
    /// The paths that it declares with `VOLUME`.
    volumes: Vec<String>,
}

fn is_built_name(name: &str) -> bool {
    name.split(':').next() == Some(BUILT_REPOSITORY)
}

impl Engine {
    pub async fn obtain_image(
        &self,
        tenant: &str,
        name: &str,
        progress: &ProgressSender,
    ) -> Result<ImageId> {
        let image = match self.image(name).await? {
            Some(image) => image,
            None => self.pull(tenant, name, progress).await?,
        };
        if !self.may_use(tenant, name, &image).await? {
            return Err(ImageError::denied(tenant, name).into());
        }
        Ok(image.id)
    }

    /// Looks up an image by name or id, without pulling it.
    pub async fn image(&self, name: &str) -> Result<Option<Image>> {
        let inspected = self.found(self.client().await?.inspect_image(name).await)?;
        Ok(inspected.and_then(|image| {
            let config = image.config.unwrap_or_default();
            let mut labels = config.labels.unwrap_or_default();
            let volumes = config.volumes.unwrap_or_default();
            let digests = image.repo_digests.unwrap_or_default();
            let names = [image.repo_tags.unwrap_or_default(), digests.clone()].concat();
            // The containerd image store, the only one with descriptors, also gives local builds a
            // digest.
            let pulled_as = if image.descriptor.is_none() { digests } else { names.clone() };
            let built_for = labels.remove(BUILT_FOR);
            // Any image can have this label.
            let is_built = names.iter().any(|name| is_built_name(name));
            let built_on = if is_built { labels.remove(BUILT_ON) } else { None };
            Some(Image { id: image.id?.into(), built_for, built_on, names, pulled_as, volumes })
        }))
    }

    pub async fn digests(&self, id: &ImageId) -> Result<ImageDigests> {
        let mut id = id.as_str().to_owned();
        let mut image = self.image(&id).await?;
        if let Some(base) = image.as_mut().and_then(|image| image.built_on.take()) {
            image = self.image(&base).await?;
            id = base;
        }
        let mut pullable = image.map(|image| image.pulled_as).unwrap_or_default();
        pullable.retain(|name| name.contains('@'));
        Ok(ImageDigests { id, pullable })
    }

    pub async fn built_image(&self, fingerprint: &str) -> Result<Option<ImageId>> {
        let image = self.image(&format!("{BUILT_REPOSITORY}:{fingerprint}")).await?;
        // One that an older release built does not name its base, so no snapshot could.
        Ok(image.filter(|image| image.built_on.is_some()).map(|image| image.id))
    }

    pub async fn remove_built_images(
        &self,
        is_unused: impl Fn(&ImageId, SystemTime) -> bool,
    ) -> Result<()> {
        let docker = self.client().await?;
        let filters = labelled(vec![format!("{BUILT_BY}={}", self.instance())]);
        let options = ListImagesOptions { filters, ..Default::default() };
        for image in self.checked(docker.list_images(Some(options)).await)? {
            let Some(name) = image.repo_tags.iter().find(|name| is_built_name(name)) else {
                continue;
            };
            let created =
                SystemTime::UNIX_EPOCH + Duration::from_secs(image.created.unsigned_abs());
            if !is_unused(&image.id.into(), created) {
                continue;
            }
            // Without `noprune` the engine could also remove the image that this one was built on.
            let options = RemoveImageOptions { noprune: true, ..Default::default() };
            match self.found(docker.remove_image(name, Some(options), None).await) {
                Ok(_) => tracing::info!(image = name, "removed an unused built image"),
                // A container still uses it.
                Err(error) if error.is_conflict() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
