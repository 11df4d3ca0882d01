//! Pulls a missing image. The operator's credentials are sent only for an image that the tenant
//! has been granted, or for one of Docker's official images.

use std::collections::HashMap;

use bollard::auth::DockerCredentials;
use bollard::query_parameters::CreateImageOptions;
use futures::StreamExt;

use super::credentials::CredentialsError;
use super::{Image, ImageError};
use crate::backend::docker::Engine;
use crate::backend::docker::error::{EngineError, Result};
use crate::backend::grants::Right;
use crate::backend::image_name::{Repository, with_tag};
use crate::backend::{Progress, ProgressSender};

/// Why a missing image was not pulled. Each message tells the user what to do.
#[derive(Debug, thiserror::Error)]
pub enum PullError {
    #[error("make it with `berth-sandbox build-image`")]
    BaseImageNotBuilt,
    #[error("pull or build it there, since --pull is `never`")]
    Disabled,
    #[error("--registry-auth-file cannot be used: {0}")]
    Credentials(CredentialsError),
    #[error(
        "pulling it failed ({message}); check its name, and for a private registry \
         give the service --registry-auth-file{}",
        grant_advice(.ungranted_tenant.as_deref())
    )]
    Refused { message: String, ungranted_tenant: Option<String> },
    #[error("it was just removed")]
    RemovedMeanwhile,
}

fn grant_advice(tenant: Option<&str>) -> String {
    tenant.map(|tenant| format!(" and --grant-image {tenant}=PREFIX")).unwrap_or_default()
}

impl Engine {
    #[tracing::instrument(name = "pull image", skip(self, progress))]
    pub(super) async fn pull(
        &self,
        tenant: &str,
        image: &str,
        progress: &ProgressSender,
    ) -> Result<Image> {
        let policy = &self.settings.images;
        let missing = |cause| EngineError::from(ImageError::Missing { image: image.into(), cause });
        let right = policy.right(tenant, image);
        if right == Right::Reserved {
            return Err(ImageError::denied(tenant, image).into());
        }
        let reference = with_tag(image);
        if reference == "berth-base:latest" {
            return Err(missing(PullError::BaseImageNotBuilt));
        }
        if !policy.may_pull {
            return Err(missing(PullError::Disabled));
        }
        // Docker Hub limits anonymous pulls, and none of its official images is private.
        let may_log_in = right == Right::Granted || Repository::of(image).is_official();
        let credentials = if may_log_in { self.credentials(image).await } else { Ok(None) };
        let credentials = credentials.map_err(|error| missing(PullError::Credentials(error)))?;

        let _ = progress.send(Progress::Step("pull"));
        self.download(&reference, credentials, progress).await.map_err(|error| match error {
            EngineError::Refused { message, .. } => {
                let ungranted_tenant = (!may_log_in).then(|| tenant.into());
                missing(PullError::Refused { message, ungranted_tenant })
            }
            error => error,
        })?;
        let pulled = self.image(image).await?;
        let pulled = pulled.ok_or_else(|| missing(PullError::RemovedMeanwhile))?;
        if !may_log_in {
            self.remember_public(image, &pulled);
        }
        Ok(pulled)
    }

    /// `reference` must include a tag or a digest. Without one the engine pulls every tag.
    async fn download(
        &self,
        reference: &str,
        credentials: Option<DockerCredentials>,
        progress: &ProgressSender,
    ) -> Result<()> {
        let options =
            CreateImageOptions { from_image: Some(reference.into()), ..Default::default() };
        let mut updates = self.client().await?.create_image(Some(options), None, credentials);
        let mut statuses = HashMap::new();
        while let Some(update) = updates.next().await {
            let update = self.checked(update)?;
            let layer = update.id.unwrap_or_default();
            let status = update.status.unwrap_or_default();
            if statuses.insert(layer.clone(), status.clone()).as_ref() != Some(&status) {
                let line = format!("{layer} {status}\n");
                let _ = progress.send(Progress::Log(line.trim_start().into()));
            }
        }
        Ok(())
    }
}
