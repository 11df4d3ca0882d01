//! What agents and environments have in common. Saving one adds a version, old versions never
//! change, and every tenant has a built-in `default` until it saves its own.

pub mod agents;
mod controls;
pub mod environments;
pub mod toolsets;

use super::checks::{self, Checked, VersionedId};
use super::error::invalid;
use super::page::Page;
use super::{Error, Resource, Result, Service};
use crate::clock;
use crate::ids::{self, Tenant};
use crate::store::{self, Definition, Save};

/// The largest agent, environment or pack.
pub const MAX_BYTES: usize = 512 << 10;

/// An agent or an environment.
pub trait Versioned: Definition {
    const RESOURCE: Resource;
    const ID_FIELD: &str;

    /// What `default` means until a tenant saves its own.
    fn built_in() -> Self;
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

/// `default` comes first, whether it is built in or saved. The rest are in order of name.
async fn list<D: Versioned>(
    service: &Service,
    tenant: &Tenant,
    page: Page<String>,
) -> Result<(Vec<D>, String)> {
    let mut all = Vec::new();
    if page.after.is_none() {
        all.push(find::<D>(service, tenant, VersionedId::latest(ids::DEFAULT)).await?);
    }
    let after = if page.after_name() == ids::DEFAULT { "" } else { page.after_name() };
    checks::optional_id("page_token", after)?;
    // One more, in case a saved `default` is among them.
    let saved =
        service.store.definitions::<D>().list(tenant, after, page.fetch_count() + 1).await?;
    all.extend(saved.into_iter().filter(|definition| definition.name() != ids::DEFAULT));
    Ok(page.fill(all.into_iter().map(|definition| (definition.name().to_owned(), definition))))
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
