//! Images on the Docker engine: finding, pulling, building and removing them.

mod access;
mod build;
mod credentials;
mod pull;

use std::time::{Duration, SystemTime};

use bollard::query_parameters::{ListImagesOptions, RemoveImageOptions};

use self::pull::PullError;
use super::error::Result;
use super::{Engine, labelled};
use crate::backend::{ImageId, ProgressSender};

/// The repository of built images. Each one's tag is the fingerprint of its build.
const BUILT_REPOSITORY: &str = "berth-env";
/// The label on a built image that names the instance which owns it.
const BUILT_BY: &str = "berth.built-by";
/// The label on a built image that names the tenant which may use it.
const BUILT_FOR: &str = "berth.built-for";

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
    /// Every name that it has, by tag or by digest.
    names: Vec<String>,
    /// The names under which it was pulled from a registry, or all if the engine cannot tell.
    pulled_as: Vec<String>,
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
            let mut labels = image.config.and_then(|config| config.labels).unwrap_or_default();
            let digests = image.repo_digests.unwrap_or_default();
            let names = [image.repo_tags.unwrap_or_default(), digests.clone()].concat();
            // The containerd image store, the only one with descriptors, also gives local builds a
            // digest.
            let pulled_as = if image.descriptor.is_none() { digests } else { names.clone() };
            let built_for = labels.remove(BUILT_FOR);
            Some(Image { id: image.id?.into(), built_for, names, pulled_as })
        }))
    }

    pub async fn built_image(&self, fingerprint: &str) -> Result<Option<ImageId>> {
        let image = self.image(&format!("{BUILT_REPOSITORY}:{fingerprint}")).await?;
        Ok(image.map(|image| image.id))
    }

    pub async fn remove_built_images(
        &self,
        is_unused: impl Fn(&ImageId, SystemTime) -> bool,
    ) -> Result<()> {
        let docker = self.client().await?;
        let filters = labelled(vec![format!("{BUILT_BY}={}", self.instance())]);
        let options = ListImagesOptions { filters, ..Default::default() };
        for image in self.checked(docker.list_images(Some(options)).await)? {
            let is_ours = |name: &&String| name.split(':').next() == Some(BUILT_REPOSITORY);
            let Some(name) = image.repo_tags.iter().find(is_ours) else { continue };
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
