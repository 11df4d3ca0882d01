//! Reads a session's secrets from its vaults, and chooses those that its sandbox receives.
//!
//! Nothing is cached, so a change to a vault reaches running sessions. A session with no vaults
//! needs no query. The sandbox service stores no secret, so every create and wake carries the
//! current values. Each value is recorded before it is sent, so it stays masked after the vault
//! changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::sandbox::v1::{Broker, Variables, WakeSandboxRequest};
use berth_api::v1::{GrantCredentials, SessionCreated};
use berth_shared::repository;
use url::form_urlencoded;

use super::outbound::{Origin, stand_in, token_names};
use super::provider_keys::placeholder_name;
use super::{Error, Keyring, Mask, Secret, Secrets, own_tokens};
use crate::ids::{SessionId, SessionKey, SubjectId, Tenant};
use crate::store::{self, Log, Sealed, Sessions, Store, Vaults};

#[derive(Clone)]
pub struct SecretLoader {
    keyring: Arc<Keyring>,
    vaults: Vaults,
    log: Log,
    sessions: Sessions,
    deployment: Arc<str>,
}

/// What a session's sandbox is given of its secrets.
pub struct Provisions {
    /// Values, and stand-ins for the secrets that are bound to hosts.
    pub variables: BTreeMap<String, String>,
    /// Empty if the proxy has nothing to add to its requests.
    pub broker: Broker,
}

impl SecretLoader {
    pub fn new(keyring: Arc<Keyring>, store: &Store, deployment: &str) -> Self {
        Self {
            keyring,
            vaults: store.vaults().clone(),
            log: store.log().clone(),
            sessions: store.sessions().clone(),
            deployment: deployment.into(),
        }
    }

    /// The store's OAuth grants, and the keys that open them.
    pub fn grants(&self) -> (store::Grants, Arc<Keyring>) {
        (self.vaults.grants(), self.keyring.clone())
    }

    /// Masks a grant's tokens and client secret, also as a refresh sends them.
    pub fn mask_of_grant(&self, tenant: &Tenant, versions: &[GrantCredentials]) -> Mask {
        let encode =
            |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
        let mut values = Vec::new();
        for it in versions {
            for text in [&it.access_token, &it.refresh_token, &it.client_secret] {
                values.extend([text.clone(), encode(text)]);
            }
            if !it.client_secret.is_empty() {
                let pair = format!("{}:{}", encode(&it.client_id), encode(&it.client_secret));
                values.push(BASE64_STANDARD.encode(pair));
            }
        }
        let values = values.iter().filter(|it| !it.is_empty()).map(|it| ("grant", it.as_str()));
        Mask::new(self.keyring.masking().tag_key(tenant), values)
    }

    /// The secrets of a session with these [sources](own_tokens::sources). The mask also covers old
    /// values that it has been given.
    pub async fn load(&self, session: &SessionKey, sources: &[String]) -> Result<Secrets, Error> {
        let mut current = self.read_vaults(&session.tenant, sources).await?;
        let mut given = Vec::new();
        if !sources.is_empty() {
            given = self.vaults.given_secrets(&session.id).await?;
        }
        current.extend(self.decrypt(own_tokens::among(&given))?);
        Ok(self.build(&session.tenant, current, &self.decrypt(given)?))
    }

    /// Like [`Self::load`], for a caller that does not know the session's sources.
    pub async fn for_session(&self, session: &SessionKey) -> Result<Secrets, Error> {
        let created = self.log.created(&session.id).await?;
        self.load(session, &own_tokens::sources(&created)).await
    }

    /// Only the current secrets of these vaults.
    pub async fn for_vaults(
        &self,
        tenant: &Tenant,
        vault_ids: &[String],
    ) -> Result<Secrets, Error> {
        self.for_new_session(tenant, vault_ids, Vec::new()).await
    }

    /// Those, and the tokens that a session is about to be created with.
    pub async fn for_new_session(
        &self,
        tenant: &Tenant,
        vault_ids: &[String],
        tokens: Vec<Sealed>,
    ) -> Result<Secrets, Error> {
        let mut current = self.read_vaults(tenant, vault_ids).await?;
        current.extend(self.decrypt(tokens)?);
        Ok(self.build(tenant, current, &[]))
    }

    /// No secrets. Well-known key formats are still masked.
    pub fn none(&self, tenant: &Tenant) -> Secrets {
        self.build(tenant, Vec::new(), &[])
    }

    /// A session's current secrets, by name and still encrypted.
    pub async fn sealed(
        &self,
        session: &SessionKey,
        sources: &[String],
    ) -> store::Result<BTreeMap<String, Sealed>> {
        let mut by_name = BTreeMap::new();
        for source in sources {
            let secrets = match source.as_str() {
                own_tokens::SOURCE => {
                    own_tokens::among(&self.vaults.given_secrets(&session.id).await?)
                }
                vault => self.vaults.secrets(&session.tenant, vault).await?,
            };
            by_name.extend(secrets.into_iter().map(|secret| (secret.label.name.clone(), secret)));
        }
        Ok(by_name)
    }

    /// Returns what the session's sandbox is given, after recording the values among that.
    pub async fn provision(
        &self,
        session: &SessionId,
        secrets: &Secrets,
        created: &SessionCreated,
    ) -> store::Result<Provisions> {
        let (mut variables, mut given) = (BTreeMap::new(), Vec::new());
        let mut hosts = BTreeSet::new();
        for (name, bound_to) in secrets.variables(&token_names(created)) {
            let Secret { sealed, value } = &secrets.by_name[name];
            if bound_to.is_empty() {
                variables.insert(name.clone(), value.clone());
                given.push(sealed.clone());
            } else {
                variables.insert(name.clone(), stand_in(&secrets.masking, &sealed.label));
                hosts.extend(bound_to.iter().cloned());
            }
        }
        if !given.is_empty() {
            // Read first: every command that a client runs comes here, and few need the write.
            let recorded = self.vaults.given_secrets(session).await?;
            given.retain(|sealed| recorded.iter().all(|recorded| recorded.label != sealed.label));
        }
        if !given.is_empty() {
            self.vaults.give_secrets(session, given).await?;
        }

        let required = !hosts.is_empty();
        let private =
            repository::reachable(created).iter().filter(|it| !it.token_secret.is_empty());
        hosts.extend(private.filter_map(|it| Some(Origin::of(&it.url)?.text())));
        if hosts.is_empty() {
            return Ok(Provisions { variables, broker: Broker::default() });
        }
        // A sub-agent may share the sandbox, and must not change whom that works for.
        let session = match created.parent {
            Some(_) => self.sessions.root(session).await?.id,
            None => session.clone(),
        };
        let broker = self.broker(SubjectId { session, cloning: None }, hosts);
        Ok(Provisions { variables, broker: Broker { required, ..broker } })
    }

    /// Has a sandbox's proxy ask this deployment about its requests.
    pub fn broker(&self, subject: SubjectId, hosts: impl IntoIterator<Item = String>) -> Broker {
        Broker {
            name: self.deployment.to_string(),
            subject: subject.to_string(),
            hosts: hosts.into_iter().collect(),
            required: false,
        }
    }

    /// A request that wakes the session's sandbox with its current secrets, if it has vaults.
    pub async fn wake_request(
        &self,
        session: &SessionKey,
        sandbox_id: &str,
    ) -> Result<WakeSandboxRequest, Error> {
        let mut request =
            WakeSandboxRequest { sandbox_id: sandbox_id.into(), ..Default::default() };
        let created = self.log.created(&session.id).await?;
        if created.vault_ids.is_empty() {
            return Ok(request);
        }
        let secrets = self.for_vaults(&session.tenant, &created.vault_ids).await?;
        let provisions = self.provision(&session.id, &secrets, &created).await?;
        request.secrets = Some(Variables { values: provisions.variables });
        request.broker = Some(provisions.broker);
        // Berth 0.1.0 stored secrets among the variables. Setting them again removes those.
        let values = created.environment.unwrap_or_default().variables;
        request.variables = Some(Variables { values });
        Ok(request)
    }

    async fn read_vaults(
        &self,
        tenant: &Tenant,
        vault_ids: &[String],
    ) -> Result<Vec<Secret>, Error> {
        let mut secrets = Vec::new();
        for vault in vault_ids.iter().filter(|it| *it != own_tokens::SOURCE) {
            secrets.extend(self.decrypt(self.vaults.secrets(tenant, vault).await?)?);
        }
        Ok(secrets)
    }

    fn decrypt(&self, sealed: Vec<Sealed>) -> Result<Vec<Secret>, Error> {
        let open = |sealed| Ok(Secret { value: self.keyring.open(&sealed)?, sealed });
        sealed.into_iter().map(open).collect()
    }

    /// If two of `current` have the same name, the later one is used. All are masked.
    fn build(&self, tenant: &Tenant, current: Vec<Secret>, given: &[Secret]) -> Secrets {
        let masking = self.keyring.masking();
        let all = current.iter().chain(given);
        let values =
            all.map(|secret| (placeholder_name(&secret.sealed.label.name), secret.value.as_str()));
        let mask = Arc::new(Mask::new(masking.tag_key(tenant), values));
        let by_name = current.into_iter().map(|secret| (secret.sealed.label.name.clone(), secret));
        Secrets { by_name: by_name.collect(), mask, masking, required_keys: Vec::new() }
    }
}
