//! Changes part of a credential, without losing a concurrent update or the tokens of a refresh.

use std::time::Duration;

use berth_api::v1::credential::Kind;
use berth_api::v1::grant_change::Expiration;
use berth_api::v1::update_credential_request::Change;
use berth_api::v1::*;
use berth_machine::Time;
use tokio::time::{Instant, sleep};

use super::{check_active, find, inside, stored_grant};
use crate::clock;
use crate::ids::Tenant;
use crate::service::error::invalid;
use crate::service::{Caller, Error, Result, Role, Service, checks, grants, vaults};
use crate::store::{Contents, CredentialUpdate, StoredGrant};

/// Longer than a refresh can hold its grant.
const MAX_WAIT: Duration = Duration::from_secs(45);
const RETRY_DELAY: Duration = Duration::from_millis(200);

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateCredentialRequest,
) -> Result<UpdateCredentialResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let find = || find(service, &tenant, &request.vault_id, &request.credential_id);
    let deadline = Instant::now() + MAX_WAIT;
    while Instant::now() < deadline {
        if let Some(update) = plan(service, &tenant, find().await?, &request).await?
            && service.store.vaults().credentials().update(&tenant, update).await?
        {
            return Ok(UpdateCredentialResponse { credential: Some(find().await?) });
        }
        service.while_serving(sleep(RETRY_DELAY)).await?;
    }
    Err(Error::VaultChanging)
}

/// `None` if its secret or grant has been removed since it was read.
async fn plan(
    service: &Service,
    tenant: &Tenant,
    mut credential: Credential,
    request: &UpdateCredentialRequest,
) -> Result<Option<CredentialUpdate>> {
    check_active(&credential)?;
    if let Some(display_name) = &request.display_name {
        vaults::check_display_name(display_name)?;
        credential.display_name.clone_from(display_name);
    }
    checks::patch_labels(&mut credential.labels, &request.labels, &request.remove_labels)?;

    let mut read_version = String::new();
    let contents = match (&request.change, &credential.kind) {
        (None, _) => None,
        (Some(Change::Secret(change)), Some(Kind::Secret(secret))) => {
            let secrets = service.store.vaults().secrets(tenant, &credential.vault_id).await?;
            let Some(old) = secrets.iter().find(|it| it.label.name == secret.name) else {
                return Ok(None);
            };
            let hosts = if change.hosts.is_empty() { &secret.hosts } else { &change.hosts };
            let new = SetSecretRequest {
                vault_id: credential.vault_id.clone(),
                name: secret.name.clone(),
                value: change.value.clone().map_or_else(|| service.keyring.open(old), Ok)?,
                variable: false,
                repository_host: secret.repository_host.clone(),
                hosts: hosts.clone(),
            };
            let sealed = vaults::seal_secret(service, tenant, new).map_err(inside("secret"))?;
            Some(Contents::Secret(sealed))
        }
        (Some(Change::Grant(change)), Some(Kind::Grant(_))) => {
            let Some(old) = stored_grant(service, tenant, &credential).await? else {
                return Ok(None);
            };
            read_version.clone_from(&old.tokens.version);
            Some(Contents::Grant(change_grant(service, old, change).map_err(inside("grant"))?))
        }
        (Some(Change::Secret(_)), _) => {
            return Err(invalid("secret", "the credential is a grant").into());
        }
        (Some(Change::Grant(_)), _) => {
            return Err(invalid("grant", "the credential is a secret").into());
        }
    };
    let read_update_time = Time::from(credential.update_time.unwrap_or_default());
    credential.update_time = Some(vaults::next_update_time(read_update_time).into());
    Ok(Some(CredentialUpdate { credential, read_update_time, contents, read_version }))
}

fn change_grant(
    service: &Service,
    mut grant: StoredGrant,
    change: &GrantChange,
) -> Result<StoredGrant> {
    let mut tokens = grants::open(service, &grant)?;
    let (now, mut issue_time) = (clock::now(), grant.tokens.issue_time);
    if change.client_secret.is_some() && tokens.client_secret.is_empty() {
        return Err(invalid("client_secret", "cannot be added to a client that has none").into());
    }
    let is_refreshable = !tokens.refresh_token.is_empty();
    for (field, new, text) in [
        ("access_token", &change.access_token, &mut tokens.access_token),
        ("refresh_token", &change.refresh_token, &mut tokens.refresh_token),
        ("client_secret", &change.client_secret, &mut tokens.client_secret),
        ("scope", &change.scope, &mut tokens.scope),
    ] {
        let Some(new) = new else { continue };
        if field != "access_token" && !is_refreshable {
            let problem = "cannot be set, since the credential was created with no refresh token";
            return Err(invalid(field, problem).into());
        }
        if field != "scope" && new.is_empty() {
            return Err(invalid(field, "is empty; leave it out to keep the stored one").into());
        }
        text.clone_from(new);
    }
    match change.expiration {
        Some(Expiration::ExpireTime(time)) => {
            tokens.expires_in = Some(grants::lifetime_until(time, now)?);
            issue_time = now;
        }
        Some(Expiration::ClearExpireTime(true)) => tokens.expires_in = None,
        Some(Expiration::ClearExpireTime(false)) | None => {}
    }
    grants::check_tokens("", &tokens)?;

    if change.access_token.is_some() || change.refresh_token.is_some() {
        // They may be another user's, so this counts as a new login.
        grant.create_time = now;
        grant.is_revoked = false;
    }
    grant.tokens = service.keyring.seal_grant(&grant.key, &tokens, issue_time)?;
    Ok(grant)
}
