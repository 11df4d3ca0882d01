//! Operations on vaults.

mod secrets;

use berth_api::v1::*;
use berth_machine::Time;

pub(super) use self::secrets::seal_secret;
pub use self::secrets::{delete_secret, set_secret};
use super::checks::{self, Checked};
use super::error::invalid;
use super::page::Page;
use super::{Caller, Error, Resource, Result, Role, Service, credentials};
use crate::clock;
use crate::ids::Tenant;
use crate::store::{CreationCursor, VaultOrder};

const MAX_DISPLAY_NAME_CHARACTERS: usize = 255;
const MAX_UPDATE_ATTEMPTS: usize = 100;

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateVaultRequest,
) -> Result<CreateVaultResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let CreateVaultRequest { vault_id, display_name, labels } = request;
    checks::id("vault_id", &vault_id)?;
    check_display_name(&display_name)?;
    checks::labels(&labels)?;
    let vault = Vault { vault_id: vault_id.clone(), display_name, labels, ..Default::default() };
    service.store.vaults().create(&tenant, vault, clock::now()).await?;
    Ok(CreateVaultResponse { vault: Some(find(service, &tenant, "vault_id", &vault_id).await?) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetVaultRequest,
) -> Result<GetVaultResponse> {
    let tenant = caller.authorize(Role::Read)?;
    Ok(GetVaultResponse {
        vault: Some(find_even_if_archived(service, &tenant, "vault_id", &request.vault_id).await?),
    })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListVaultsRequest,
) -> Result<ListVaultsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let ListVaultsRequest { page_size, page_token, include_archived, newest_first } = request;
    let stored = service.store.vaults();
    let (vaults, next_page_token) = if newest_first {
        let page = Page::<CreationCursor>::parse(page_size, &page_token)?;
        let order = VaultOrder::NewestFirst(page.after.as_ref());
        let vaults = stored.list(&tenant, order, include_archived, page.fetch_count()).await?;
        page.fill(
            vaults.into_iter().map(|it| (CreationCursor::new(it.create_time, &it.vault_id), it)),
        )
    } else {
        let page = Page::parse(page_size, &page_token)?;
        checks::optional_id("page_token", page.after_name())?;
        let order = VaultOrder::ByName(page.after_name());
        let vaults = stored.list(&tenant, order, include_archived, page.fetch_count()).await?;
        page.fill(vaults.into_iter().map(|it| (it.vault_id.clone(), it)))
    };
    Ok(ListVaultsResponse { vaults, next_page_token })
}

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateVaultRequest,
) -> Result<UpdateVaultResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    for _ in 0..MAX_UPDATE_ATTEMPTS {
        let mut vault = find(service, &tenant, "vault_id", &request.vault_id).await?;
        if let Some(display_name) = &request.display_name {
            check_display_name(display_name)?;
            vault.display_name.clone_from(display_name);
        }
        checks::patch_labels(&mut vault.labels, &request.labels, &request.remove_labels)?;
        let read_update_time = vault.update_time.unwrap_or_default().into();
        vault.update_time = Some(next_update_time(read_update_time).into());
        if service.store.vaults().update(&tenant, &vault, read_update_time).await? {
            return Ok(UpdateVaultResponse { vault: Some(vault) });
        }
    }
    Err(Error::VaultChanging)
}

pub async fn archive(
    service: &Service,
    caller: Caller,
    request: ArchiveVaultRequest,
) -> Result<ArchiveVaultResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let vault_id = checks::id("vault_id", &request.vault_id)?;
    let described = credentials::active(service, &tenant, &vault_id).await?;
    service.store.vaults().archive(&tenant, &vault_id, described, clock::now()).await?;
    let vault = find_even_if_archived(service, &tenant, "vault_id", &vault_id).await?;
    Ok(ArchiveVaultResponse { vault: Some(vault) })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteVaultRequest,
) -> Result<DeleteVaultResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let vault_id = checks::id("vault_id", &request.vault_id)?;
    let existed = service.store.vaults().delete(&tenant, &vault_id).await?;
    if !existed {
        return Err(Error::not_found(Resource::Vault, "vault_id", &vault_id));
    }
    Ok(DeleteVaultResponse {})
}

/// A vault that can be used and changed. `field` is the request's name for the id.
pub(super) async fn find(
    service: &Service,
    tenant: &Tenant,
    field: &str,
    vault_id: &str,
) -> Result<Vault> {
    let vault = find_even_if_archived(service, tenant, field, vault_id).await?;
    if vault.archive_time.is_some() {
        return Err(Error::VaultArchived { field: field.into(), name: vault.vault_id });
    }
    Ok(vault)
}

pub(super) async fn find_even_if_archived(
    service: &Service,
    tenant: &Tenant,
    field: &str,
    vault_id: &str,
) -> Result<Vault> {
    let vault_id = checks::id(field, vault_id)?;
    let vault = service.store.vaults().get(tenant, &vault_id).await?;
    vault.ok_or_else(|| Error::not_found(Resource::Vault, field, vault_id))
}

/// Always later than the last, since a write tells by this time that another has come first.
pub(super) fn next_update_time(last: Time) -> Time {
    clock::now().max(Time(last.0 + 1))
}

pub(super) fn check_display_name(name: &str) -> Checked {
    let (count, max) = (name.chars().count(), MAX_DISPLAY_NAME_CHARACTERS);
    if count > max {
        return Err(invalid(
            "display_name",
            format!("has {count} characters, and the limit is {max}"),
        ));
    }
    checks::line("display_name", name, usize::MAX)
}
