//! What agents and environments have in common. Saving one adds a version, old versions never
//! change, and every tenant has a built-in `default` until it saves its own.

pub mod agents;
mod controls;
pub mod environments;
mod lists;
mod rosters;
pub mod toolsets;

use std::collections::BTreeMap;

use prost_types::Timestamp;

use super::checks::{self, Checked, VersionedId};
use super::error::invalid;
use super::{Error, Resource, Result, Service};
use crate::clock;
use crate::ids::{self, Tenant};
use crate::store::{self, Definition, Save};

/// The largest agent, environment or pack.
pub const MAX_BYTES: usize = 512 << 10;
pub const MAX_DISPLAY_NAME_BYTES: usize = 1_024;

/// An agent or an environment.
pub trait Versioned: Definition {
    const RESOURCE: Resource;
    const ID_FIELD: &str;

    /// What `default` means until a tenant saves its own.
    fn built_in() -> Self;
    fn create_time(&self) -> Option<Timestamp>;
    fn check(&self, service: &Service) -> Checked;
    /// The error for creating one whose name is taken by a different one.
    fn name_taken(name: String) -> Error;
}

pub async fn find<D: Versioned>(
    service: &Service,
    tenant: &Tenant,
    wanted: VersionedId<'_>,
) -> Result<D> {
    match service.store.definitions().get(tenant, wanted.id, wanted.version).await? {
        Some(found) => Ok(found),
        None if wanted.id == ids::DEFAULT && wanted.version == 0 => Ok(D::built_in()),
        None => Err(Error::version_not_found(D::RESOURCE, D::ID_FIELD, &wanted)),
    }
}

/// How to save a definition that carries this version. With 0 it replaces whatever is there;
/// otherwise it replaces only that version.
pub fn save_over(version: i32) -> Save {
    if version == 0 { Save::OverAnything } else { Save::OverVersion(version) }
}

async fn create<D: Versioned>(service: &Service, tenant: &Tenant, sent: Option<D>) -> Result<D> {
    let definition = check(service, sent)?;
    let name = definition.name().to_owned();
    let saved = service.store.definitions::<D>();
    match saved.save(tenant, definition, Save::OverVersion(0), clock::now()).await {
        Err(store::Error::VersionConflict(_)) => Err(D::name_taken(name)),
        created => Ok(created?),
    }
}

async fn update<D: Versioned>(
    service: &Service,
    tenant: &Tenant,
    sent: Option<D>,
    allow_missing: bool,
) -> Result<D> {
    let definition = check(service, sent)?;
    if !allow_missing {
        find::<D>(service, tenant, VersionedId::latest(definition.name())).await?;
    }
    let save = save_over(definition.version());
    Ok(service.store.definitions().save(tenant, definition, save, clock::now()).await?)
}

async fn archive<D: Versioned>(service: &Service, tenant: &Tenant, name: &str) -> Result<D> {
    let name = checks::id(D::ID_FIELD, name)?;
    if name.as_str() == ids::DEFAULT {
        return Err(Error::DefaultNotArchivable(D::RESOURCE));
    }
    let archived = service.store.definitions().archive(tenant, &name, clock::now()).await?;
    archived.ok_or_else(|| Error::not_found(D::RESOURCE, D::ID_FIELD, name))
}

async fn delete<D: Versioned>(service: &Service, tenant: &Tenant, name: &str) -> Result<()> {
    let name = checks::id(D::ID_FIELD, name)?;
    let existed = service.store.definitions::<D>().delete(tenant, &name).await?;
    if !existed && name.as_str() != ids::DEFAULT {
        return Err(Error::not_found(D::RESOURCE, D::ID_FIELD, name));
    }
    Ok(())
}

fn check<D: Versioned>(service: &Service, sent: Option<D>) -> Checked<D> {
    let field = D::RESOURCE.to_string();
    let definition = sent.ok_or_else(|| invalid(&field, "is missing"))?;
    checks::id(&format!("{field}.{}", D::ID_FIELD), definition.name())?;
    checks::size(&field, definition.encoded_len(), MAX_BYTES)?;
    definition.check(service)?;
    Ok(definition)
}

/// Checks the display name and the labels of the definition in `field`.
fn check_description(
    field: &str,
    display_name: &str,
    labels: &BTreeMap<String, String>,
) -> Checked {
    checks::line(&format!("{field}.display_name"), display_name, MAX_DISPLAY_NAME_BYTES)?;
    checks::labels(labels)
        .map_err(|fault| invalid(format!("{field}.{}", fault.field), fault.problem))
}
