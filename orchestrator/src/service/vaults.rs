//! Vaults as resources, and the check of what a new session wants from them.

use berth_api::v1::*;
use berth_shared::id::ClientId;
use berth_shared::page;
use berth_shared::status::invalid;

use super::{Api, Result, checks, errors, paginate};
use crate::clock;
use crate::ids::Tenant;
use crate::secrets::{Label, Secrets};
use crate::service::access::Caller;

const MAX_NAME_BYTES: usize = 64;
/// Masking a shorter value would garble ordinary text, and so give the value away.
const MIN_VALUE_BYTES: usize = 8;
const MAX_VALUE_BYTES: usize = 16 << 10;
const MAX_SESSION_VAULTS: usize = 8;
const MAX_URL_BYTES: usize = 2_048;
const MAX_REF_BYTES: usize = 256;

async fn find(api: &Api, tenant: &Tenant, field: &str, vault_id: &str) -> Result<Vault> {
    ClientId::parse(field, vault_id)?;
    api.store()
        .vault(tenant, vault_id)
        .await?
        .ok_or_else(|| errors::not_found("vault", field, vault_id))
}

pub async fn create(
    api: &Api,
    caller: Caller,
    request: CreateVaultRequest,
) -> Result<CreateVaultResponse> {
    let vault_id = ClientId::parse("vault_id", &request.vault_id)?;
    api.store().create_vault(&caller.tenant, &vault_id, clock::now()).await?;
    Ok(CreateVaultResponse { vault: Some(find(api, &caller.tenant, "vault_id", &vault_id).await?) })
}

pub async fn get(api: &Api, caller: Caller, request: GetVaultRequest) -> Result<GetVaultResponse> {
    Ok(GetVaultResponse {
        vault: Some(find(api, &caller.tenant, "vault_id", &request.vault_id).await?),
    })
}

pub async fn list(
    api: &Api,
    caller: Caller,
    request: ListVaultsRequest,
) -> Result<ListVaultsResponse> {
    let size = page::size(request.page_size)?;
    let after = page::cursor::<String>(&request.page_token)?.unwrap_or_default();
    ClientId::optional("page_token", &after)?;
    let vaults = api.store().list_vaults(&caller.tenant, &after, size + 1).await?;
    let (vaults, next_page_token) =
        paginate(vaults.into_iter().map(|vault| (vault.vault_id.clone(), vault)), size);
    Ok(ListVaultsResponse { vaults, next_page_token })
}

pub async fn delete(
    api: &Api,
    caller: Caller,
    request: DeleteVaultRequest,
) -> Result<DeleteVaultResponse> {
    let vault_id = ClientId::parse("vault_id", &request.vault_id)?;
    let existed = api.store().delete_vault(&caller.tenant, &vault_id).await?;
    existed
        .then_some(DeleteVaultResponse {})
        .ok_or_else(|| errors::not_found("vault", "vault_id", &vault_id))
}

pub async fn set_secret(
    api: &Api,
    caller: Caller,
    request: SetSecretRequest,
) -> Result<SetSecretResponse> {
    let SetSecretRequest { vault_id, name, value, variable, repository_host } = request;
    let repository_host = match repository_host.trim() {
        "" => String::new(),
        host => url::Host::parse(host)
            .map_err(|_| invalid("repository_host", "write a host alone, such as github.com"))?
            .to_string(),
    };
    ClientId::parse("vault_id", &vault_id)?;
    check_name("name", &name)?;
    let value = value.trim_start_matches('\u{feff}').trim();
    checks::size("value", value.len(), MAX_VALUE_BYTES)?;
    if value.len() < MIN_VALUE_BYTES {
        let problem = format!("has under {MIN_VALUE_BYTES} bytes, which is too short to mask");
        return Err(invalid("value", problem));
    }
    if value.contains('\0') {
        return Err(invalid("value", "contains a NUL; save it as UTF-8 text, or encode it"));
    }
    let update_time = clock::now();
    let label = Label {
        tenant: caller.tenant,
        vault: vault_id.clone(),
        name: name.clone(),
        variable,
        repository_host: repository_host.clone(),
        update_time,
    };
    if !api.store().set_secret(api.runtime.keyring.seal(label, value)?).await? {
        return Err(errors::not_found("vault", "vault_id", &vault_id));
    }
    Ok(SetSecretResponse {
        secret: Some(Secret {
            name,
            variable,
            repository_host,
            update_time: Some(update_time.into()),
        }),
    })
}

pub async fn delete_secret(
    api: &Api,
    caller: Caller,
    request: DeleteSecretRequest,
) -> Result<DeleteSecretResponse> {
    let DeleteSecretRequest { vault_id, name } = request;
    find(api, &caller.tenant, "vault_id", &vault_id).await?;
    check_name("name", &name)?;
    let existed = api.store().delete_secret(&caller.tenant, &vault_id, &name).await?;
    existed
        .then_some(DeleteSecretResponse {})
        .ok_or_else(|| errors::not_found("secret", "name", &name))
}

/// The refusal does not repeat the text, which may be a value put in the wrong field.
fn check_name(field: &str, name: &str) -> Result<()> {
    let is_name = (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && !name.starts_with(|first: char| first.is_ascii_digit());
    let advice = || {
        format!(
            "use up to {MAX_NAME_BYTES} letters, digits and _, not starting with a digit, such as API_TOKEN"
        )
    };
    if is_name { Ok(()) } else { Err(invalid(field, advice())) }
}

/// Returns the secrets that the session would start with.
pub async fn check_session(
    api: &Api,
    tenant: &Tenant,
    request: &CreateSessionRequest,
) -> Result<Secrets> {
    checks::each("vault_ids", &request.vault_ids, MAX_SESSION_VAULTS, |_, _| Ok(()))?;
    for (index, vault_id) in request.vault_ids.iter().enumerate() {
        find(api, tenant, &format!("vault_ids[{index}]"), vault_id).await?;
    }
    let secrets = Secrets::load(&api.runtime, tenant, &request.vault_ids, None).await?;
    request.repository.iter().try_for_each(|repository| check_repository(repository, &secrets))?;
    Ok(secrets)
}

fn check_repository(
    Repository { url, r#ref, token_secret }: &Repository,
    secrets: &Secrets,
) -> Result<()> {
    for (field, text) in [("repository.url", url), ("repository.token_secret", token_secret)] {
        let mut masked = text.clone();
        secrets.mask.text(&mut masked);
        if masked != *text {
            return Err(invalid(
                field,
                "has a secret in it; keep that in a vault, and put its name in token_secret",
            ));
        }
    }
    checks::line("repository.url", url, MAX_URL_BYTES)?;
    checks::http_url("repository.url", url)?;
    checks::line("repository.ref", r#ref, MAX_REF_BYTES)?;
    if r#ref.starts_with(['-', '+']) || r#ref.contains([':', ' ', '*']) {
        return Err(invalid(
            "repository.ref",
            format!("{:?} is not a branch, tag or commit", r#ref),
        ));
    }
    secrets
        .repository_token(url, token_secret)
        .map(drop)
        .map_err(|problem| invalid("repository.token_secret", problem))
}
