//! The operator's grants (`--grant-image`): which tenant may use the images under which prefix.
//! These rules look only at names, so they are the same on every platform.

use std::str::FromStr;

use berth_shared::id::ClientId;

use super::ImagePolicy;
use super::image_name::{Repository, with_tag};
use crate::ids::DEFAULT_TENANT;

const EVERY_TENANT: &str = "*";

/// Reserves the images under a prefix for a tenant. Written `TENANT=PREFIX`.
#[derive(Clone)]
pub struct Grant {
    tenant: String,
    prefix: Repository,
}

#[derive(Debug, thiserror::Error)]
#[error("expected TENANT=PREFIX with no tag, such as acme=registry.example.com/acme")]
pub struct InvalidGrant;

impl FromStr for Grant {
    type Err = InvalidGrant;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (tenant, prefix) = text.trim().split_once('=').ok_or(InvalidGrant)?;
        let prefix = prefix.trim_end_matches('/');
        let is_tenant = tenant == EVERY_TENANT || ClientId::parse("tenant", tenant).is_ok();
        let is_name = berth_shared::spec::image(prefix).is_ok_and(|name| !name.is_empty());
        let has_tag = match prefix.split_once('/') {
            Some((_, path)) => path.contains([':', '@']),
            None => prefix.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err()),
        };
        if !is_tenant || !is_name || has_tag {
            return Err(InvalidGrant);
        }
        Ok(Self { tenant: tenant.into(), prefix: Repository::of_prefix(prefix) })
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Right {
    /// The tenant may use it, and pull it with the operator's credentials.
    Granted,
    /// It is granted only to other tenants.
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
    // The longest matching prefix decides, so part of a shared registry can be reserved for one
    // tenant.
    let is_narrowest = |grant: &&Grant| covering().all(|other| other.prefix.covers(&grant.prefix));
    let is_own = |grant: &Grant| grant.tenant == tenant || grant.tenant == EVERY_TENANT;
    match covering().next() {
        None => Right::Ungranted,
        Some(_) if covering().filter(is_narrowest).any(is_own) => Right::Granted,
        Some(_) => Right::Reserved,
    }
}

impl ImagePolicy {
    /// While there are no grants, the default tenant is the operator and may use any image.
    pub(super) fn is_operator(&self, tenant: &str) -> bool {
        is_operator(&self.grants, tenant)
    }

    pub(super) fn right(&self, tenant: &str, name: &str) -> Right {
        if with_tag(name) == with_tag(&self.default_image) {
            return Right::Granted;
        }
        right(&self.grants, tenant, &Repository::of(name))
    }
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
    fn malformed_grants_are_rejected() {
        for text in
            ["acme", "acme=", "=r.test", "a b=r.test", "a=r.test/*", "a=r.test/b:1", "a=b:v1"]
        {
            assert!(text.parse::<Grant>().is_err(), "{text}");
        }
    }
}
