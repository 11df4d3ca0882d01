//! Repository tokens that come with a request, and belong to its session rather than to a vault.

use berth_api::v1::{
    CreateSessionRequest, Repository, RepositoryToken, SetRepositoryTokenRequest,
    SetRepositoryTokenResponse,
};
use berth_machine::features::resources::repository_id;

use super::{change, find, find_owner};
use crate::clock;
use crate::ids::Tenant;
use crate::secrets::{Origin, own_tokens};
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;
use crate::service::{Caller, Result, Role, Service, inbox};
use crate::store::Sealed;

/// A shorter one could not be masked without garbling ordinary text.
const MIN_TOKEN_BYTES: usize = 8;
const MAX_TOKEN_BYTES: usize = 8 << 10;
const FIELD: &str = "repository_tokens";

/// A new session's tokens, each with its repository.
pub struct NewTokens(Vec<(Repository, String)>);

impl NewTokens {
    /// Takes the tokens out of the request, and gives each repository the name of its own.
    pub fn take(session_name: &str, request: &mut CreateSessionRequest) -> Checked<Self> {
        let mut tokens = Vec::new();
        for (index, token) in std::mem::take(&mut request.repository_tokens).into_iter().enumerate()
        {
            check(&format!("{FIELD}[{index}].token"), &token.token)?;
            let repository = repository_of(request, index, &token)?;
            if !repository.token_secret.is_empty() {
                let problem = "is for a repository that already has a token";
                return Err(invalid(format!("{FIELD}[{index}]"), problem));
            }
            repository.token_secret = own_tokens::name(session_name, token.repository_index);
            tokens.push((repository.clone(), token.token));
        }
        Ok(Self(tokens))
    }

    pub fn seal(&self, service: &Service, tenant: &Tenant) -> Result<Vec<Sealed>> {
        self.0.iter().map(|(repository, token)| seal(service, tenant, repository, token)).collect()
    }
}

pub async fn set_token(
    service: &Service,
    caller: Caller,
    request: SetRepositoryTokenRequest,
) -> Result<SetRepositoryTokenResponse> {
    let tenant = caller.authorize(Role::Run)?;
    check("token", &request.token)?;
    let session = find_owner(service, &tenant, &request.session_id).await?;
    let resource = find(&session.summary, &request.resource_id)?;
    let created = service.store.log().created(&session.key.id).await?;
    let mut repositories = created.repositories.iter().enumerate();
    let own = repositories.find(|(index, repository)| {
        repository_id(*index) == resource.resource_id
            && own_tokens::is_name(&repository.token_secret)
    });
    let Some((_, repository)) = own else {
        let problem = "does not name a repository that was given a token of its own; change a token_secret in its vault, or start a new session";
        return Err(invalid("resource_id", problem).into());
    };
    let sealed = seal(service, &tenant, repository, &request.token)?;
    // This comes first, since a closed session refuses it.
    inbox::send(service, &session.key, change(resource, false)).await?;
    service.store.vaults().replace_own_token(&session.key.id, sealed).await?;
    let session = service.store.sessions().summary(&session.key.id).await?;
    Ok(SetRepositoryTokenResponse { resource: Some(find(&session, &request.resource_id)?) })
}

fn repository_of<'a>(
    request: &'a mut CreateSessionRequest,
    index: usize,
    token: &RepositoryToken,
) -> Checked<&'a mut Repository> {
    let mut repositories = request.repository.iter_mut().chain(&mut request.repositories);
    let found = usize::try_from(token.repository_index).ok().and_then(|at| repositories.nth(at));
    found
        .ok_or_else(|| invalid(format!("{FIELD}[{index}].repository_index"), "names no repository"))
}

fn check(field: &str, token: &str) -> Checked {
    if token.len() < MIN_TOKEN_BYTES {
        return Err(invalid(field, format!("has fewer than {MIN_TOKEN_BYTES} bytes")));
    }
    checks::line(field, token, MAX_TOKEN_BYTES)
}

fn seal(
    service: &Service,
    tenant: &Tenant,
    repository: &Repository,
    value: &str,
) -> Result<Sealed> {
    // An address that has no origin is refused with the rest of its repository.
    let host = Origin::of(&repository.url).map(|origin| origin.host).unwrap_or_default();
    let label = own_tokens::label(tenant, &repository.token_secret, host, clock::now());
    Ok(service.keyring.seal(label, value)?)
}
