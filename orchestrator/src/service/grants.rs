//! Operations on the OAuth grants in vaults. No operation returns a token, and no error quotes one.

use std::time::Duration;

use berth_api::v1::*;
use berth_shared::oauth;

use super::checks::{self, Checked};
use super::error::invalid;
use super::{Caller, Error, Resource, Result, Role, Service, vaults};
use crate::clock;
use crate::store::{GrantKey, StoredGrant};

const MAX_URL_BYTES: usize = 2_048;
const MAX_SCOPES: usize = 256;
const MAX_SCOPE_BYTES: usize = 256;
const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_LIFETIME: Duration = Duration::from_secs(3_650 * 86_400);

pub async fn set(
    service: &Service,
    caller: Caller,
    request: SetGrantRequest,
) -> Result<SetGrantResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let SetGrantRequest { vault_id, server_url, scopes, credentials } = request;
    checks::id("vault_id", &vault_id)?;
    let server_url = parse_server_url(&server_url)?;
    check_secure("server_url", &server_url)?;
    checks::each("scopes", &scopes, MAX_SCOPES, |field, scope| {
        check_word(field, scope, MAX_SCOPE_BYTES)
    })?;
    let credentials = credentials.ok_or_else(|| invalid("credentials", "is required"))?;
    check_credentials(&credentials)?;

    let now = clock::now();
    let key = GrantKey { tenant, vault: vault_id.clone(), server_url: server_url.clone() };
    let tokens = service.keyring.seal_grant(&key, &credentials, now)?;
    let stored =
        StoredGrant { key, scopes: scopes.clone(), create_time: now, tokens, is_revoked: false };
    if !service.store.vaults().grants().set(stored).await? {
        return Err(Error::not_found(Resource::Vault, "vault_id", &vault_id));
    }
    let grant = Grant { server_url, scopes, create_time: Some(now.into()), revoked: false };
    Ok(SetGrantResponse { grant: Some(grant) })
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

fn check_credentials(credentials: &GrantCredentials) -> Checked {
    check_word("credentials.access_token", &credentials.access_token, MAX_TEXT_BYTES)?;
    checks::duration("credentials.expires_in", credentials.expires_in, MAX_LIFETIME)?;
    for (field, text) in [
        ("credentials.refresh_token", &credentials.refresh_token),
        ("credentials.token_url", &credentials.token_url),
        ("credentials.client_id", &credentials.client_id),
        ("credentials.client_secret", &credentials.client_secret),
        ("credentials.resource", &credentials.resource),
    ] {
        checks::line(field, text, MAX_TEXT_BYTES)?;
    }
    if credentials.refresh_token.is_empty() {
        return Ok(());
    }
    check_secure("credentials.token_url", &credentials.token_url)?;
    if credentials.client_id.is_empty() {
        return Err(invalid("credentials.client_id", "is required with a refresh_token"));
    }
    Ok(())
}

fn check_word(field: &str, text: &str, max_bytes: usize) -> Checked {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(invalid(field, "must be printable ASCII, with no spaces, and not empty"));
    }
    checks::size(field, text.len(), max_bytes)
}
