//! Which tenant may use which image. The engine has one cache for all, so having an image proves
//! nothing about who may run it.
//!
//! 1. An image that Berth built is for the tenant whose set-up made it.
//! 2. What a grant covers is for the tenants that it is granted to, with the operator's credentials.
//!    While there are no grants, the default tenant is the operator and may use everything.
//! 3. Otherwise an image that may have come from a registry must be one that the registry serves
//!    without credentials, and any other is the operator's own build, for every tenant.

use std::str::FromStr;

use berth_shared::id::ClientId;

use super::names::{Repository, with_tag};
use super::{ImageError, Images};
use crate::api::DEFAULT_TENANT;
use crate::engine::Image;

const EVERY_TENANT: &str = "*";
const MAX_KNOWN_PUBLIC: usize = 4096;

/// `TENANT=PREFIX`.
#[derive(Clone)]
pub struct Grant {
    tenant: String,
    prefix: Repository,
}

impl FromStr for Grant {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let expected = "expected TENANT=PREFIX with no tag, such as acme=registry.example.com/acme";
        let (tenant, prefix) = text.trim().split_once('=').ok_or(expected)?;
        let prefix = prefix.trim_end_matches('/');
        let is_tenant = tenant == EVERY_TENANT || ClientId::parse("tenant", tenant).is_ok();
        let is_name = berth_shared::spec::image(prefix).is_ok_and(|name| !name.is_empty());
        let has_tag = match prefix.split_once('/') {
            Some((_, path)) => path.contains([':', '@']),
            None => prefix.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err()),
        };
        if !is_tenant || !is_name || has_tag {
            return Err(expected);
        }
        Ok(Self { tenant: tenant.into(), prefix: Repository::of_prefix(prefix) })
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Right {
    /// The tenant may use it, and pull it with the operator's credentials.
    Granted,
    /// It is granted to others only.
    Reserved,
    /// The tenant may use it if it is public.
    Ungranted,
}

fn is_operator(grants: &[Grant], tenant: &str) -> bool {
    grants.is_empty() && tenant == DEFAULT_TENANT
}

fn right(grants: &[Grant], tenant: &str, repository: &Repository) -> Right {
    if is_operator(grants, tenant) {
        return Right::Granted;
    }
    let covering = || grants.iter().filter(|grant| grant.prefix.covers(repository));
    // The narrowest prefix decides, so part of a shared registry can be kept for one tenant.
    let is_narrowest = |grant: &&Grant| covering().all(|other| other.prefix.covers(&grant.prefix));
    let is_own = |grant: &Grant| grant.tenant == tenant || grant.tenant == EVERY_TENANT;
    match covering().next() {
        None => Right::Ungranted,
        Some(_) if covering().filter(is_narrowest).any(is_own) => Right::Granted,
        Some(_) => Right::Reserved,
    }
}

impl Images {
    pub(super) fn right(&self, tenant: &str, name: &str) -> Right {
        if with_tag(name) == with_tag(&self.settings.default_image) {
            return Right::Granted;
        }
        right(&self.settings.grants, tenant, &Repository::of(name))
    }

    /// Whether the tenant may use `image`, which the engine found under `name`.
    pub(super) async fn may_use(
        &self,
        tenant: &str,
        name: &str,
        image: &Image,
    ) -> Result<bool, ImageError> {
        if let Some(owner) = &image.built_for {
            return Ok(owner == tenant);
        }
        if name == self.settings.default_image || is_operator(&self.settings.grants, tenant) {
            return Ok(true);
        }
        let asked = Repository::of(name);
        if image.names.iter().any(|known| Repository::of(known) == asked) {
            return self.may_use_as(tenant, name, image).await;
        }
        // It was named by its id, so it counts as any of its names.
        for known in &image.names {
            if self.may_use_as(tenant, known, image).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn may_use_as(
        &self,
        tenant: &str,
        name: &str,
        image: &Image,
    ) -> Result<bool, ImageError> {
        if !self.name_is_open(tenant, name, image).await? {
            return Ok(false);
        }
        // The engine downloads nothing for an id that it has. So a registry that only claims a
        // private image's id gets that image under a name of its own. Docker Hub cannot be made to.
        let repository = Repository::of(name);
        let is_vouched_for = repository.is_on_docker_hub()
            || !was_pulled(image, &repository)
            || self.right(tenant, name) == Right::Granted;
        if !is_vouched_for {
            for other in image.pulled_as.iter().filter(|other| Repository::of(other) != repository)
            {
                if !self.name_is_open(tenant, other, image).await? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    async fn name_is_open(
        &self,
        tenant: &str,
        name: &str,
        image: &Image,
    ) -> Result<bool, ImageError> {
        match self.right(tenant, name) {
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
        let is_public = self.engine.is_public(&known.0).await?;
        if is_public {
            self.note_public(name, image);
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
        // It may have been loaded from an archive. A file that cannot be read may hold anything.
        !matches!(self.credentials(name).await, Ok(None))
    }

    /// Saves asking the registry at every cold start.
    pub(super) fn note_public(&self, name: &str, image: &Image) {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn right_of(grants: &[&str], tenant: &str, image: &str) -> Right {
        let grants = Vec::from_iter(grants.iter().map(|grant| grant.parse().unwrap()));
        right(&grants, tenant, &Repository::of(image))
    }

    #[test]
    fn the_default_tenant_has_everything_until_there_is_a_grant() {
        assert_eq!(right_of(&[], "default", "r.test/a"), Right::Granted);
        assert_eq!(right_of(&[], "acme", "r.test/a"), Right::Ungranted);
        assert_eq!(right_of(&["acme=r.test/b"], "default", "r.test/a"), Right::Ungranted);
    }

    #[test]
    fn the_narrowest_prefix_decides() {
        let grants = ["*=r.test", "acme=r.test/acme", "partner=r.test/acme/"];
        assert_eq!(right_of(&grants, "other", "r.test/tool"), Right::Granted);
        assert_eq!(right_of(&grants, "other", "r.test/acme/tool"), Right::Reserved);
        assert_eq!(right_of(&grants, "acme", "r.test/acme/tool"), Right::Granted);
        assert_eq!(right_of(&grants, "partner", "r.test/acme/tool"), Right::Granted);
    }

    #[test]
    fn what_is_not_a_grant_is_refused() {
        for text in
            ["acme", "acme=", "=r.test", "a b=r.test", "a=r.test/*", "a=r.test/b:1", "a=b:v1"]
        {
            assert!(text.parse::<Grant>().is_err(), "{text}");
        }
    }
}
