//! Operations on a vault's credentials: its bound secrets and grants, by id and with descriptions.
//! No operation returns a value or a token, and no error quotes one.

mod update;

use berth_api::v1::create_credential_request::Kind as NewKind;
use berth_api::v1::credential::Kind;
use berth_api::v1::*;

pub use self::update::update;
use super::error::invalid;
use super::page::Page;
use super::{Caller, Error, Resource, Result, Role, Service, checks, grants, vaults};
use crate::clock;
use crate::ids::Tenant;
use crate::store::{Contents, CreationCursor, CredentialCreation, GrantKey, StoredGrant};

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateCredentialRequest,
) -> Result<CreateCredentialResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let CreateCredentialRequest { vault_id, credential_id, display_name, labels, kind } = request;
    checks::id("vault_id", &vault_id)?;
    checks::id("credential_id", &credential_id)?;
    vaults::check_display_name(&display_name)?;
    checks::labels(&labels)?;
    let (contents, taken) = match kind {
        Some(NewKind::Secret(secret)) => {
            let contents = new_secret(service, &tenant, &vault_id, secret);
            (contents.map_err(inside("secret"))?, "a secret of this name")
        }
        Some(NewKind::Grant(grant)) => {
            let contents = new_grant(service, &tenant, &vault_id, grant);
            (contents.map_err(inside("grant"))?, "a credential for this MCP server")
        }
        None => return Err(invalid("grant", "is required, unless secret is set").into()),
    };
    let credential =
        Credential { credential_id, vault_id, display_name, labels, ..Default::default() };
    let Credential { vault_id, credential_id, .. } = &credential;
    let stored = service.store.vaults().credentials();
    match stored.create(&tenant, credential.clone(), contents).await? {
        CredentialCreation::NoVault => Err(Error::not_found(Resource::Vault, "vault_id", vault_id)),
        CredentialCreation::Taken => Err(Error::CredentialExists(taken)),
        CredentialCreation::Created => Ok(CreateCredentialResponse {
            credential: Some(find(service, &tenant, vault_id, credential_id).await?),
        }),
    }
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetCredentialRequest,
) -> Result<GetCredentialResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let credential = find(service, &tenant, &request.vault_id, &request.credential_id).await?;
    Ok(GetCredentialResponse { credential: Some(credential) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListCredentialsRequest,
) -> Result<ListCredentialsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let ListCredentialsRequest { vault_id, page_size, page_token, include_archived } = request;
    let page = Page::<CreationCursor>::parse(page_size, &page_token)?;
    vaults::find_even_if_archived(service, &tenant, "vault_id", &vault_id).await?;
    let (stored, after) = (service.store.vaults().credentials(), page.after.as_ref());
    let listed = stored.list(&tenant, &vault_id, include_archived, after, page.fetch_count());
    let listed = describe_all(service, &tenant, listed.await?).await?.into_iter();
    let (credentials, next_page_token) =
        page.fill(listed.map(|it| (CreationCursor::new(it.create_time, &it.credential_id), it)));
    Ok(ListCredentialsResponse { credentials, next_page_token })
}

pub async fn validate(
    service: &Service,
    caller: Caller,
    request: ValidateCredentialRequest,
) -> Result<ValidateCredentialResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let credential = find(service, &tenant, &request.vault_id, &request.credential_id).await?;
    check_active(&credential)?;
    let Some(stored) = stored_grant(service, &tenant, &credential).await? else {
        return Err(
            invalid("credential_id", "is not for an MCP server, so it cannot be tried").into()
        );
    };
    let tokens = grants::open(service, &stored)?;
    service.while_serving(service.runtime.validate_grant(stored, tokens)).await
}

pub async fn archive(
    service: &Service,
    caller: Caller,
    request: ArchiveCredentialRequest,
) -> Result<ArchiveCredentialResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let find = || find(service, &tenant, &request.vault_id, &request.credential_id);
    service.store.vaults().credentials().archive(&tenant, find().await?, clock::now()).await?;
    Ok(ArchiveCredentialResponse { credential: Some(find().await?) })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteCredentialRequest,
) -> Result<DeleteCredentialResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let DeleteCredentialRequest { vault_id, credential_id } = request;
    checks::id("credential_id", &credential_id)?;
    vaults::find_even_if_archived(service, &tenant, "vault_id", &vault_id).await?;
    if !service.store.vaults().credentials().delete(&tenant, &vault_id, &credential_id).await? {
        return Err(Error::not_found(Resource::Credential, "credential_id", credential_id));
    }
    Ok(DeleteCredentialResponse {})
}

/// Every credential of the vault that is not archived.
pub(super) async fn active(
    service: &Service,
    tenant: &Tenant,
    vault_id: &str,
) -> Result<Vec<Credential>> {
    let stored = service.store.vaults().credentials();
    let all = stored.list(tenant, vault_id, false, None, i32::MAX as usize).await?;
    describe_all(service, tenant, all).await
}

fn new_secret(
    service: &Service,
    tenant: &Tenant,
    vault_id: &str,
    new: NewSecret,
) -> Result<Contents> {
    let NewSecret { name, value, hosts } = new;
    if hosts.is_empty() {
        return Err(invalid("hosts", "is empty; list the hosts that may receive the value").into());
    }
    let secret =
        SetSecretRequest { vault_id: vault_id.into(), name, value, hosts, ..Default::default() };
    vaults::seal_secret(service, tenant, secret).map(Contents::Secret)
}

fn new_grant(
    service: &Service,
    tenant: &Tenant,
    vault_id: &str,
    new: NewGrant,
) -> Result<Contents> {
    let NewGrant { server_url, mut credentials, expire_time } = new;
    let now = clock::now();
    if let Some((credentials, time)) = credentials.as_mut().zip(expire_time) {
        if credentials.expires_in.is_some() {
            return Err(invalid("expire_time", "cannot be set together with expires_in").into());
        }
        credentials.expires_in = Some(grants::lifetime_until(time, now)?);
    }
    let scope = credentials.as_ref().map_or("", |it| &it.scope);
    let scopes = scope.split_whitespace().map(Into::into).collect();
    let grant = SetGrantRequest { vault_id: vault_id.into(), server_url, scopes, credentials };
    grants::seal(service, tenant, grant, now).map(Contents::Grant)
}

/// Gives an error's field the path that it has in the request.
fn inside(parent: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid(it) => invalid(format!("{parent}.{}", it.field), it.problem).into(),
        other => other,
    }
}

fn check_active(credential: &Credential) -> Result<()> {
    if credential.archive_time.is_some() { Err(Error::CredentialArchived) } else { Ok(()) }
}

async fn find(service: &Service, tenant: &Tenant, vault_id: &str, id: &str) -> Result<Credential> {
    checks::id("vault_id", vault_id)?;
    checks::id("credential_id", id)?;
    let Some(credential) = service.store.vaults().credentials().get(tenant, vault_id, id).await?
    else {
        vaults::find_even_if_archived(service, tenant, "vault_id", vault_id).await?;
        return Err(Error::not_found(Resource::Credential, "credential_id", id));
    };
    describe(service, tenant, credential).await
}

/// `None` for a secret, and for an archived grant.
async fn stored_grant(
    service: &Service,
    tenant: &Tenant,
    credential: &Credential,
) -> Result<Option<StoredGrant>> {
    let (Some(Kind::Grant(grant)), None) = (&credential.kind, credential.archive_time) else {
        return Ok(None);
    };
    let (vault, server_url) = (credential.vault_id.clone(), grant.server_url.clone());
    let key = GrantKey { tenant: tenant.clone(), vault, server_url };
    Ok(service.store.vaults().grants().get(&key).await?)
}

async fn describe_all(
    service: &Service,
    tenant: &Tenant,
    credentials: Vec<Credential>,
) -> Result<Vec<Credential>> {
    let mut described = Vec::new();
    for credential in credentials {
        described.push(describe(service, tenant, credential).await?);
    }
    Ok(described)
}

/// Adds the details of a grant, which are encrypted with its tokens.
async fn describe(
    service: &Service,
    tenant: &Tenant,
    mut credential: Credential,
) -> Result<Credential> {
    if let Some(stored) = stored_grant(service, tenant, &credential).await?
        && let Some(tokens) = service.keyring.open_grant(&stored)
    {
        let lifetime = tokens.expires_in.and_then(|it| std::time::Duration::try_from(it).ok());
        let lifetime = lifetime.filter(|it| !it.is_zero()).map(|it| it.min(grants::MAX_LIFETIME));
        let refresh = RefreshSettings {
            token_url: tokens.token_url,
            client_id: tokens.client_id,
            has_client_secret: !tokens.client_secret.is_empty(),
            client_secret_in_body: tokens.client_secret_in_body,
            resource: tokens.resource,
            scope: tokens.scope,
        };
        credential.kind = Some(Kind::Grant(GrantDetails {
            server_url: stored.key.server_url,
            static_token: tokens.static_token,
            expire_time: lifetime.map(|it| (stored.tokens.issue_time + it).into()),
            refresh: (!tokens.refresh_token.is_empty()).then_some(refresh),
        }));
    }
    Ok(credential)
}
