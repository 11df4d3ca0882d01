//! Finds, pulls, commits and removes images.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use bollard::auth::DockerCredentials;
use bollard::models::ContainerConfig;
use bollard::query_parameters::{
    CommitContainerOptions, CreateImageOptions, ListImagesOptions, RemoveImageOptions,
};
use futures::StreamExt;

use super::{Engine, EngineError, FILES, INSTANCE, Result, labelled, strings};

/// The repository of built images. Their tags are hashes of what went into them.
const BUILT: &str = "berth-env";
/// On a built image: the instance that owns it.
const BUILT_BY: &str = "berth.built-by";
/// On a built image: the tenant that may use it.
const BUILT_FOR: &str = "berth.built-for";

pub struct Image {
    pub id: String,
    /// The tenant whose set-up made it, if it is a built one.
    pub built_for: Option<String>,
    /// Every name that it has, by tag or by digest.
    pub names: Vec<String>,
    /// Those of its names that came from a registry, or all if the engine cannot tell.
    pub pulled_as: Vec<String>,
}

impl Engine {
    pub async fn image(&self, name: &str) -> Result<Option<Image>> {
        let inspected = self.found(self.client().await?.inspect_image(name).await)?;
        Ok(inspected.and_then(|image| {
            let mut labels = image.config.and_then(|config| config.labels).unwrap_or_default();
            let digests = image.repo_digests.unwrap_or_default();
            let names = [image.repo_tags.unwrap_or_default(), digests.clone()].concat();
            // The containerd store, which alone has descriptors, gives local builds a digest too.
            let pulled_as = if image.descriptor.is_none() { digests } else { names.clone() };
            Some(Image { id: image.id?, built_for: labels.remove(BUILT_FOR), names, pulled_as })
        }))
    }

    /// Whether the image's registry serves it to a caller with no credentials.
    pub async fn is_public(&self, name: &str) -> Result<bool> {
        match self.checked(self.client().await?.inspect_registry_image(name, None).await) {
            Ok(_) => Ok(true),
            Err(EngineError::Refused { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub async fn built_image(&self, tag: &str) -> Result<Option<Image>> {
        self.image(&format!("{BUILT}:{tag}")).await
    }

    /// Pulls an image whose name includes a tag or a digest; without one the engine pulls them all.
    pub async fn pull(
        &self,
        name: &str,
        credentials: Option<DockerCredentials>,
        mut on_status: impl FnMut(String),
    ) -> Result<()> {
        let options = CreateImageOptions { from_image: Some(name.into()), ..Default::default() };
        let mut updates = self.client().await?.create_image(Some(options), None, credentials);
        let mut statuses = HashMap::new();
        while let Some(update) = updates.next().await {
            let update = self.checked(update)?;
            let (layer, status) =
                (update.id.unwrap_or_default(), update.status.unwrap_or_default());
            if statuses.insert(layer.clone(), status.clone()).as_ref() != Some(&status) {
                on_status(format!("{layer} {status}\n").trim_start().into());
            }
        }
        Ok(())
    }

    /// Saves a container's file system as a built image, and returns the image's id.
    pub async fn commit(&self, container: &str, tag: &str, tenant: &str) -> Result<String> {
        let options = CommitContainerOptions {
            container: Some(container.into()),
            repo: Some(BUILT.into()),
            tag: Some(tag.into()),
            pause: true,
            ..Default::default()
        };
        // A commit copies the container's labels. Left in, they would pass to any container that
        // somebody starts from the image, and a sweep would take that for an orphan of ours.
        let labels = [(INSTANCE, ""), (FILES, ""), (BUILT_BY, &self.instance), (BUILT_FOR, tenant)];
        let labels = labels.map(|(name, value)| (name.into(), value.into())).into();
        // The container's own entry point, the guest, is no longer among its files.
        let entrypoint = strings(["sh"]);
        let config = ContainerConfig { labels: Some(labels), entrypoint, ..Default::default() };
        // The engine says nothing until it has copied every file.
        let patient = self.client().await?.clone().with_timeout(Duration::from_secs(3600));
        Ok(self.checked(patient.commit_container(options, config).await)?.id)
    }

    /// The id, name and age of each image that this instance built.
    pub async fn built_images(&self) -> Result<Vec<(String, String, SystemTime)>> {
        let filters = labelled(vec![format!("{BUILT_BY}={}", self.instance)]);
        let options = ListImagesOptions { filters, ..Default::default() };
        let listed = self.checked(self.client().await?.list_images(Some(options)).await)?;
        let built = listed.into_iter().filter_map(|image| {
            let name =
                image.repo_tags.into_iter().find(|name| name.split(':').next() == Some(BUILT))?;
            let created =
                SystemTime::UNIX_EPOCH + Duration::from_secs(image.created.unsigned_abs());
            Some((image.id, name, created))
        });
        Ok(built.collect())
    }

    /// Removes an image unless a container uses it. The image that it was built on stays.
    pub async fn remove_image(&self, name: &str) -> Result<()> {
        let options = RemoveImageOptions { noprune: true, ..Default::default() };
        self.found(self.client().await?.remove_image(name, Some(options), None).await).map(drop)
    }
}
