//! Operations on the OAuth grants in vaults. No operation returns a token, and no error quotes one.

use std::time::Duration;

use berth_api::v1::*;
use berth_machine::Time;
use berth_shared::oauth;

use super::checks::{self, Checked};
use super::error::invalid;
use super::{Caller, Error, Resource, Result, Role, Service, vaults};
use crate::ids::Tenant;
use crate::store::{GrantKey, StoredGrant};
use crate::{clock, secrets};

const MAX_URL_BYTES: usize = 2_048;
const MAX_SCOPES: usize = 256;
const MAX_SCOPE_BYTES: usize = 256;
const MAX_TEXT_BYTES: usize = 16 << 10;
pub(super) const MAX_LIFETIME: Duration = Duration::from_secs(3_650 * 86_400);

pub async fn set(
    service: &Service,
    caller: Caller,
    request: SetGrantRequest,
) -> Result<SetGrantResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let stored = seal(service, &tenant, request, clock::now())?;
    let StoredGrant { key, scopes, create_time, .. } = stored.clone();
    if !service.store.vaults().grants().set(stored).await? {
        return Err(Error::not_found(Resource::Vault, "vault_id", key.vault));
    }
    let create_time = Some(create_time.into());
    let grant = Grant { server_url: key.server_url, scopes, create_time, revoked: false };
    Ok(SetGrantResponse { grant: Some(grant) })
}

/// Checks a grant, and encrypts its tokens.
pub(super) fn seal(
    service: &Service,
    tenant: &Tenant,
    request: SetGrantRequest,
    now: Time,
) -> Result<StoredGrant> {
    let SetGrantRequest { vault_id, server_url, scopes, credentials } = request;
    checks::id("vault_id", &vault_id)?;
    let server_url = parse_server_url(&server_url)?;
    check_secure("server_url", &server_url)?;
    checks::each("scopes", &scopes, MAX_SCOPES, |field, scope| {
        check_word(field, scope, MAX_SCOPE_BYTES)
    })?;
    let credentials = credentials.ok_or_else(|| invalid("credentials", "is required"))?;
    check_tokens("credentials.", &credentials)?;

    let key = GrantKey { tenant: tenant.clone(), vault: vault_id, server_url };
    let tokens = service.keyring.seal_grant(&key, &credentials, now)?;
    Ok(StoredGrant { key, scopes, create_time: now, tokens, is_revoked: false })
}

pub(super) fn open(service: &Service, grant: &StoredGrant) -> Result<GrantCredentials> {
    let (vault, name) = (grant.key.vault.clone(), format!("for {}", grant.key.server_url));
    Ok(service.keyring.open_grant(grant).ok_or(secrets::Error::Unreadable { vault, name })?)
}

/// The `expires_in` of a token that is issued now.
pub(super) fn lifetime_until(
    time: prost_types::Timestamp,
    now: Time,
) -> Checked<prost_types::Duration> {
    let time = checks::future_time("expire_time", time, now, MAX_LIFETIME)?;
    Ok(berth_shared::duration::to_proto(time.since(now)))
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteGrantRequest,
) -> Result<DeleteGrantResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    vaults::find(service, &tenant, "vault_id", &request.vault_id).await?;
    let server_url = parse_server_url(&request.server_url)?;
    let key = GrantKey { tenant, vault: request.vault_id, server_url: server_url.clone() };
    if !service.store.vaults().grants().delete(key).await? {
        return Err(Error::not_found(Resource::Grant, "server_url", server_url));
    }
    Ok(DeleteGrantResponse {})
}

fn parse_server_url(text: &str) -> Checked<String> {
    checks::http_url("server_url", text)?;
    let url = oauth::server_url(text).map_err(|error| invalid("server_url", error))?;
    checks::size("server_url", url.as_str().len(), MAX_URL_BYTES)?;
    Ok(url.into())
}

fn check_secure(field: &str, url: &str) -> Checked {
    if url.parse().is_ok_and(|url| oauth::is_secure(&url)) {
        return Ok(());
    }
    Err(invalid(field, "must be an https:// URL, or an http:// URL on a loopback address"))
}

/// `prefix` goes before the name of each field.
pub(super) fn check_tokens(prefix: &str, credentials: &GrantCredentials) -> Checked {
    let field = |name| format!("{prefix}{name}");
    check_word(&field("access_token"), &credentials.access_token, MAX_TEXT_BYTES)?;
    checks::duration(&field("expires_in"), credentials.expires_in, MAX_LIFETIME)?;
    for (name, text) in [
        ("refresh_token", &credentials.refresh_token),
        ("token_url", &credentials.token_url),
        ("client_id", &credentials.client_id),
        ("client_secret", &credentials.client_secret),
        ("resource", &credentials.resource),
        ("scope", &credentials.scope),
    ] {
        checks::line(&field(name), text, MAX_TEXT_BYTES)?;
    }
    let is_refreshable = !credentials.refresh_token.is_empty();
    if credentials.static_token && (is_refreshable || credentials.expires_in.is_some()) {
        return Err(invalid(
            field("static_token"),
            "cannot be set with an expiry or a refresh token",
        ));
    }
    if !is_refreshable {
        return Ok(());
    }
    check_secure(&field("token_url"), &credentials.token_url)?;
    if credentials.client_id.is_empty() {
        return Err(invalid(field("client_id"), "is required with a refresh_token"));
    }
    Ok(())
}

fn check_word(field: &str, text: &str, max_bytes: usize) -> Checked {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(invalid(field, "must be printable ASCII, with no spaces, and not empty"));
    }
    checks::size(field, text.len(), max_bytes)
}
