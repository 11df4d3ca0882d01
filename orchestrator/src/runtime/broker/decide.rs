//! Decides which secrets a request gets.
//!
//! - A secret that is bound to the host replaces its stand-in, if the sandbox's network reaches the
//!   host.
//! - A repository's token is added to git's requests for that repository, whatever the network.
//! - A clone may also fetch other repositories of its owner with the token, as its submodules need,
//!   and may reach any host for those and for LFS files. The session may later fetch the same ones.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use berth_api::sandbox::v1::{BoundProtocol, Decision, ProxiedRequest, PushRules};

use super::Broker;
use super::endpoint::{self, Access, Endpoint};
use super::subjects::{Remote, Subject};
use crate::secrets::{Error, Origin};
use crate::store::{self, MAX_NETWORK_REQUESTS, Sealed};

const MAX_OWN_BRANCHES: usize = 10_000;

/// The secrets of one origin.
struct Available<'a> {
    bound: Vec<&'a Sealed>,
    tokens: Vec<(&'a Remote, &'a Sealed)>,
    /// The repositories whose tokens have been deleted, or bound to another host.
    without_token: Vec<&'a Remote>,
}

/// The token that goes with a request.
struct Login<'a> {
    remote: &'a Remote,
    is_read_only: bool,
}

impl Broker {
    pub(super) async fn decide(
        &self,
        subject: &Subject,
        request: &ProxiedRequest,
    ) -> Result<Decision, Error> {
        let secrets = self.secrets.sealed(&subject.session, &subject.sources).await?;
        let is_tunnel = request.method == "CONNECT";
        let mut origin = endpoint::origin(request);
        if is_tunnel {
            // A tunnel does not say what it will carry, so that is whatever its port is bound for.
            let https = Origin { tls: true, ..origin.clone() };
            origin.tls = !Available::at(&https, subject, &secrets).is_empty();
        }
        let available = Available::at(&origin, subject, &secrets);
        let mut decision = Decision { allow: subject.is_cloning, ..Default::default() };
        if available.is_empty() {
            return Ok(decision);
        }
        decision.set_bound(if origin.tls { BoundProtocol::Https } else { BoundProtocol::Http });
        if is_tunnel {
            // Each request inside it is decided again.
            decision.allow |= subject.remotes.iter().any(|remote| remote.origin == origin);
            return Ok(decision);
        }
        let refuse =
            |refusal| Ok(Decision { refusal, bound: decision.bound, ..Default::default() });
        if subject.is_full.load(Ordering::Relaxed) {
            return refuse(format!(
                "this session has its limit of {MAX_NETWORK_REQUESTS} recorded requests; fork it"
            ));
        }

        let endpoint = endpoint::parse(request);
        let is_asked =
            |remote: &&&Remote| endpoint.as_ref().is_some_and(|it| it.repository == remote.id);
        if let Some(Remote { repository, .. }) = available.without_token.iter().find(is_asked) {
            let name = &repository.token_secret;
            return refuse(format!(
                "the secret {name} is no longer set for this host; the user must set it again"
            ));
        }
        let login = match &endpoint {
            Some(endpoint) => self.login(subject, &available, endpoint).await?,
            None => None,
        };
        if request.push {
            let rules = self.push_rules(subject, endpoint.as_ref(), login.as_ref()).await?;
            if rules.own_branches.len() >= MAX_OWN_BRANCHES {
                return refuse(format!(
                    "this session has its limit of {MAX_OWN_BRANCHES} branches"
                ));
            }
            decision.push = Some(rules);
        }
        decision.allow |= login.is_some();
        // The host's other tokens are not sent, but are still taken out of its replies.
        let tokens =
            BTreeMap::from_iter(available.tokens.iter().map(|(_, it)| (&it.label.name, *it)));
        for sealed in available.bound.iter().chain(tokens.values()) {
            let mut secret = match self.keyring.open_for_proxy(sealed) {
                Ok(secret) => secret,
                Err(error) => return refuse(error.to_string()),
            };
            secret.substitute = !tokens.contains_key(&secret.name);
            if let Some(Login { remote, .. }) = &login
                && remote.repository.token_secret == secret.name
            {
                secret.login_user.clone_from(&remote.user);
            }
            decision.secrets.push(secret);
        }
        Ok(decision)
    }

    async fn login<'a>(
        &self,
        subject: &Subject,
        available: &Available<'a>,
        Endpoint { repository, owner, access }: &Endpoint,
    ) -> store::Result<Option<Login<'a>>> {
        let remotes = available.tokens.iter().map(|(remote, _)| *remote);
        let Some(first) = remotes.clone().next() else { return Ok(None) };
        let session = &subject.session.id;
        let login = match remotes.clone().find(|remote| remote.id == *repository) {
            Some(remote) => {
                Login { remote, is_read_only: remote.repository.read_only || subject.is_cloning }
            }
            None => {
                let mut parent = self.remotes.parent_of(session, repository).await?;
                if subject.is_cloning && *owner == first.owner {
                    self.remotes.add_submodule(session, repository.clone(), first.index).await?;
                    parent = Some(first.index);
                }
                let Some(remote) = remotes.clone().find(|it| Some(it.index) == parent) else {
                    return Ok(None);
                };
                Login { remote, is_read_only: true }
            }
        };
        // The proxy refuses a push itself, in a form that git can show.
        Ok((*access != Access::Upload || !login.is_read_only).then_some(login))
    }

    /// A push that is not to one of the session's repositories has the default rules.
    async fn push_rules(
        &self,
        subject: &Subject,
        endpoint: Option<&Endpoint>,
        login: Option<&Login<'_>>,
    ) -> store::Result<PushRules> {
        let mut rules = PushRules::default();
        if let Some(Endpoint { repository, .. }) = endpoint {
            rules.own_branches = self.remotes.own_branches(&subject.session.id, repository).await?;
        }
        if let Some(Login { remote: Remote { repository, .. }, is_read_only }) = login {
            let start = repository.r#ref.trim_start_matches("refs/heads/");
            rules.start_branch = format!("refs/heads/{start}");
            rules.read_only = *is_read_only;
            rules.permissions.clone_from(&repository.push_permissions);
        }
        Ok(rules)
    }
}

impl<'a> Available<'a> {
    fn at(origin: &Origin, subject: &'a Subject, secrets: &'a BTreeMap<String, Sealed>) -> Self {
        let is_bound = |secret: &&Sealed| {
            !subject.is_cloning
                && !subject.token_names.contains(&secret.label.name)
                && origin.is_bound_to(&secret.label)
        };
        let token = |remote: &'a Remote| {
            let secret = secrets.get(&remote.repository.token_secret)?;
            let is_usable = remote.origin == *origin && origin.check_token(&secret.label).is_ok();
            is_usable.then_some((remote, secret))
        };
        let lacks_token = |remote: &&'a Remote| remote.origin == *origin && token(remote).is_none();
        Self {
            without_token: subject.remotes.iter().filter(lacks_token).collect(),
            bound: secrets.values().filter(is_bound).collect(),
            tokens: subject.remotes.iter().filter_map(token).collect(),
        }
    }

    fn is_empty(&self) -> bool {
        self.bound.is_empty() && self.tokens.is_empty() && self.without_token.is_empty()
    }
}
