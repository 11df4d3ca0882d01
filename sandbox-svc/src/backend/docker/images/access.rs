//! Decides whether a tenant may use an image that the engine already has. All tenants share the
//! engine's cache, so an image's presence says nothing about who may run it.
//!
//! - An image that Berth built is only for the tenant whose setup made it.
//! - An image that a [`Grant`](crate::backend::Grant) covers is only for the tenants it is granted
//!   to. While there are no grants, the default tenant is the operator and may use any image.
//! - Any other image that may have come from a registry must be one that the registry serves
//!   without credentials.
//! - What remains is the operator's own local builds, which every tenant may use.

use super::Image;
use crate::backend::docker::Engine;
use crate::backend::docker::error::{EngineError, Result};
use crate::backend::grants::Right;
use crate::backend::image_name::{Repository, with_tag};

const MAX_KNOWN_PUBLIC: usize = 4096;

impl Engine {
    /// Whether the tenant may use `image`, which the engine found under `name`.
    pub(super) async fn may_use(&self, tenant: &str, name: &str, image: &Image) -> Result<bool> {
        if let Some(owner) = &image.built_for {
            return Ok(owner == tenant);
        }
        let policy = &self.settings.images;
        if name == policy.default_image || policy.is_operator(tenant) {
            return Ok(true);
        }
        let requested = Repository::of(name);
        if image.names.iter().any(|known| Repository::of(known) == requested) {
            return self.may_use_as(tenant, name, image).await;
        }
        // The caller gave the image's id, so permission for any one of its names is enough.
        for known in &image.names {
            if self.may_use_as(tenant, known, image).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn may_use_as(&self, tenant: &str, name: &str, image: &Image) -> Result<bool> {
        if !self.name_is_allowed(tenant, name, image).await? {
            return Ok(false);
        }
        // The engine downloads nothing for an image id that it already has. A hostile registry
        // could claim a private image's id, and so give that image a name of its choosing. Docker
        // Hub cannot be made to do that. For other registries, every name that the image was pulled
        // under must be allowed.
        let repository = Repository::of(name);
        let is_trusted = repository.is_on_docker_hub()
            || !was_pulled(image, &repository)
            || self.settings.images.right(tenant, name) == Right::Granted;
        if !is_trusted {
            for other in image.pulled_as.iter().filter(|other| Repository::of(other) != repository)
            {
                if !self.name_is_allowed(tenant, other, image).await? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    async fn name_is_allowed(&self, tenant: &str, name: &str, image: &Image) -> Result<bool> {
        match self.settings.images.right(tenant, name) {
            Right::Granted => return Ok(true),
            Right::Reserved => return Ok(false),
            Right::Ungranted => {}
        }
        let repository = Repository::of(name);
        if repository.is_official() || !self.may_be_private(name, image).await {
            return Ok(true);
        }
        let known = (with_tag(name), image.id.clone());
        if self.known_public.lock().contains(&known) {
            return Ok(true);
        }
        let is_public = self.is_public(&known.0).await?;
        if is_public {
            self.remember_public(name, image);
        }
        Ok(is_public)
    }

    async fn may_be_private(&self, name: &str, image: &Image) -> bool {
        let repository = Repository::of(name);
        if was_pulled(image, &repository) {
            return true;
        }
        if repository.is_on_docker_hub() {
            return false;
        }
        // It may have been loaded from an archive, so treat it as private if the operator has
        // credentials for its registry, or if the credentials file cannot be read.
        !matches!(self.credentials(name).await, Ok(None))
    }

    /// Whether the image's registry serves it to a caller with no credentials.
    async fn is_public(&self, name: &str) -> Result<bool> {
        match self.checked(self.client().await?.inspect_registry_image(name, None).await) {
            Ok(_) => Ok(true),
            Err(EngineError::Refused { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Caches that an image is public, so that not every cold start asks the registry.
    pub(super) fn remember_public(&self, name: &str, image: &Image) {
        let mut known = self.known_public.lock();
        if known.len() >= MAX_KNOWN_PUBLIC {
            known.clear();
        }
        known.insert((with_tag(name), image.id.clone()));
    }
}

fn was_pulled(image: &Image, repository: &Repository) -> bool {
    image.pulled_as.iter().any(|name| Repository::of(name) == *repository)
}
