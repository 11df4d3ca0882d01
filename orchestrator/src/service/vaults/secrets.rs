//! Operations on the secrets in vaults. None returns a secret's value, and no error quotes one.

use berth_api::v1::*;
use berth_shared::egress::BoundHost;

use super::find;
use crate::clock;
use crate::ids::Tenant;
use crate::secrets::provider_of;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;
use crate::service::{Caller, Error, Resource, Result, Role, Service, provider_keys};
use crate::store::{Label, Sealed};

const MAX_HOSTS: usize = 16;
const MAX_NAME_BYTES: usize = 64;
/// Masking a shorter value would garble ordinary text, and so give the value away.
const MIN_VALUE_BYTES: usize = 8;
const MAX_VALUE_BYTES: usize = 16 << 10;

pub async fn set_secret(
    service: &Service,
    caller: Caller,
    request: SetSecretRequest,
) -> Result<SetSecretResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let sealed = seal_secret(service, &tenant, request)?;
    let Label { vault, name, variable, repository_host, hosts, update_time, .. } =
        sealed.label.clone();
    if !service.store.vaults().set_secret(sealed).await? {
        return Err(Error::not_found(Resource::Vault, "vault_id", vault));
    }
    let update_time = Some(update_time.into());
    Ok(SetSecretResponse {
        secret: Some(Secret { name, variable, repository_host, hosts, update_time }),
    })
}

/// Checks a secret, and encrypts it.
pub fn seal_secret(
    service: &Service,
    tenant: &Tenant,
    request: SetSecretRequest,
) -> Result<Sealed> {
    let SetSecretRequest { vault_id, name, value, variable, repository_host, hosts } = request;
    let repository_host = parse_repository_host(&repository_host)?;
    checks::id("vault_id", &vault_id)?;
    check_name(&name)?;
    let value = parse_value(&value)?;
    let hosts = parse_hosts(&hosts, &value, variable)?;
    let (tenant, update_time) = (tenant.clone(), clock::now());
    let label =
        Label { tenant, vault: vault_id, name, variable, repository_host, hosts, update_time };
    if let Some(provider) = provider_of(&label.name) {
        provider_keys::check(&service.providers, provider, &value, &label)?;
    }
    Ok(service.keyring.seal(label, &value)?)
}

pub async fn delete_secret(
    service: &Service,
    caller: Caller,
    request: DeleteSecretRequest,
) -> Result<DeleteSecretResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let DeleteSecretRequest { vault_id, name } = request;
    find(service, &tenant, "vault_id", &vault_id).await?;
    check_name(&name)?;
    let existed = service.store.vaults().delete_secret(&tenant, &vault_id, &name).await?;
    if !existed {
        return Err(Error::not_found(Resource::Secret, "name", &name));
    }
    Ok(DeleteSecretResponse {})
}

/// The error does not quote the name, which may be a value that was put in the wrong field.
fn check_name(name: &str) -> Checked {
    if let Some(provider) = provider_of(name) {
        if provider.len() > MAX_NAME_BYTES || provider.contains(char::is_control) {
            return Err(invalid("name", "must end in a provider's name, as provider:openai does"));
        }
        return Ok(());
    }
    let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && !name.starts_with(|first: char| first.is_ascii_digit());
    if !is_valid {
        let advice = format!(
            "use up to {MAX_NAME_BYTES} letters, digits and _, not starting with a digit, such as API_TOKEN"
        );
        return Err(invalid("name", advice));
    }
    Ok(())
}

/// Normalises a value that may have come from a file.
fn parse_value(value: &str) -> Checked<String> {
    let value = berth_shared::text::without_bom(value).trim();
    checks::size("value", value.len(), MAX_VALUE_BYTES)?;
    if value.len() < MIN_VALUE_BYTES {
        let problem = format!("has under {MIN_VALUE_BYTES} bytes, which is too short to mask");
        return Err(invalid("value", problem));
    }
    if value.contains('\0') {
        return Err(invalid("value", "contains a NUL; save it as UTF-8 text, or encode it"));
    }
    Ok(value.into())
}

/// The hosts in their canonical form. No error quotes one, which may be a value in the wrong field.
fn parse_hosts(hosts: &[String], value: &str, variable: bool) -> Checked<Vec<String>> {
    checks::count("hosts", hosts.len(), MAX_HOSTS)?;
    let mut parsed = Vec::new();
    for (index, host) in hosts.iter().enumerate() {
        let host = host.parse::<BoundHost>();
        let host = host.map_err(|error| invalid(format!("hosts[{index}]"), error))?.to_string();
        if !parsed.contains(&host) {
            parsed.push(host);
        }
    }
    if !parsed.is_empty() && variable {
        let problem = "cannot be set together with hosts, which keep the value out of sandboxes";
        return Err(invalid("variable", problem));
    }
    if !parsed.is_empty() && value.contains(char::is_control) {
        return Err(invalid("value", "must be one line, to be sent in a header"));
    }
    Ok(parsed)
}

/// The host in its canonical form. Empty stays empty.
fn parse_repository_host(host: &str) -> Checked<String> {
    match host.trim() {
        "" => Ok(String::new()),
        host => url::Host::parse(host)
            .map(|host| host.to_string())
            .map_err(|_| invalid("repository_host", "write a host alone, such as github.com")),
    }
}
