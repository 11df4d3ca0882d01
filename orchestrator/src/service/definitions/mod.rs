//! What agents and environments have in common: versions, and a built-in `default`.

pub mod agents;
mod controls;
pub mod environments;
pub mod toolsets;

use berth_shared::id::ClientId;
use berth_shared::page;
use berth_shared::status::{invalid, with_reason};
use tonic::Code;

use super::{Api, Result, checks, errors, paginate};
use crate::clock;
use crate::ids::{self, Tenant};
use crate::store::{self, Definition, Save};

const MAX_BYTES: usize = 512 << 10;

pub trait Resource: Definition {
    /// What `default` means until a tenant saves its own.
    fn built_in() -> Self;
    fn check(&self, api: &Api) -> Result<()>;
}

fn id_field<R: Resource>() -> String {
    format!("{}_id", R::KIND)
}

/// Version 0 means the latest.
pub async fn find<R: Resource>(api: &Api, tenant: &Tenant, name: &str, version: i32) -> Result<R> {
    ClientId::parse(&id_field::<R>(), name)?;
    checks::within("version", Some(version), 0..=i32::MAX)?;
    match api.store().definition(tenant, name, version).await? {
        Some(found) => Ok(found),
        None if version > 0 => Err(errors::not_found(
            R::KIND,
            &id_field::<R>(),
            &format!("{name} (version {version})"),
        )),
        None if name == ids::DEFAULT => Ok(R::built_in()),
        None => Err(errors::not_found(R::KIND, &id_field::<R>(), name)),
    }
}

async fn create<R: Resource>(api: &Api, tenant: &Tenant, resource: Option<R>) -> Result<Option<R>> {
    let resource = check(api, resource)?;
    let taken = format!(
        "{}: there is already a different {} {:?}; update it instead",
        id_field::<R>(),
        R::KIND,
        resource.name()
    );
    match api.store().save_definition(tenant, resource, Save::OverVersion(0), clock::now()).await {
        Err(store::Error::VersionConflict(_)) => Err(with_reason(
            Code::AlreadyExists,
            &format!("{}_EXISTS", R::KIND.to_uppercase()),
            taken,
        )),
        saved => Ok(Some(saved?)),
    }
}

async fn update<R: Resource>(
    api: &Api,
    tenant: &Tenant,
    resource: Option<R>,
    allow_missing: bool,
) -> Result<Option<R>> {
    let resource = check(api, resource)?;
    if !allow_missing {
        find::<R>(api, tenant, resource.name(), 0).await?;
    }
    let save = if resource.version() == 0 {
        Save::OverAnything
    } else {
        Save::OverVersion(resource.version())
    };
    Ok(Some(api.store().save_definition(tenant, resource, save, clock::now()).await?))
}

/// `default` comes first, whether built in or saved.
async fn list<R: Resource>(
    api: &Api,
    tenant: &Tenant,
    page_size: i32,
    page_token: &str,
) -> Result<(Vec<R>, String)> {
    let size = page::size(page_size)?;
    let cursor = page::cursor::<String>(page_token)?;
    let default =
        if cursor.is_none() { Some(find::<R>(api, tenant, ids::DEFAULT, 0).await?) } else { None };
    let after = cursor.filter(|name| name != ids::DEFAULT).unwrap_or_default();
    ClientId::optional("page_token", &after)?;
    let saved = api.store().list_definitions::<R>(tenant, &after, size + 2).await?;
    let all = default
        .into_iter()
        .chain(saved.into_iter().filter(|resource| resource.name() != ids::DEFAULT));
    Ok(paginate(all.map(|resource| (resource.name().to_owned(), resource)), size))
}

async fn delete<R: Resource>(api: &Api, tenant: &Tenant, name: &str) -> Result<()> {
    ClientId::parse(&id_field::<R>(), name)?;
    let existed = api.store().delete_definition::<R>(tenant, name).await? || name == ids::DEFAULT;
    if existed { Ok(()) } else { Err(errors::not_found(R::KIND, &id_field::<R>(), name)) }
}

fn check<R: Resource>(api: &Api, resource: Option<R>) -> Result<R> {
    let resource = resource.ok_or_else(|| invalid(R::KIND, "is missing"))?;
    ClientId::parse(&format!("{}.{}", R::KIND, id_field::<R>()), resource.name())?;
    checks::size(R::KIND, resource.encoded_len(), MAX_BYTES)?;
    resource.check(api)?;
    Ok(resource)
}
