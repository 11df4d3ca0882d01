//! Reads a session's secrets from its vaults, and chooses those that its sandbox receives.
//!
//! Nothing is cached, so a change to a vault reaches running sessions. A session with no vaults
//! needs no query. The sandbox service stores no secret, so every create and wake carries the
//! current values. Each value is recorded before it is sent, so it stays masked after the vault
//! changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_api::sandbox::v1::{Variables, WakeSandboxRequest};
use berth_api::v1::Repository;

use super::provider_keys::placeholder_name;
use super::{Error, Keyring, Mask, Secret, Secrets};
use crate::ids::{SessionId, SessionKey, Tenant};
use crate::store::{self, Log, Sealed, Vaults};

#[derive(Clone)]
pub struct SecretLoader {
    keyring: Arc<Keyring>,
    vaults: Vaults,
    log: Log,
}

impl SecretLoader {
    pub fn new(keyring: Arc<Keyring>, vaults: &Vaults, log: &Log) -> Self {
        Self { keyring, vaults: vaults.clone(), log: log.clone() }
    }

    /// The store's OAuth grants, and the keys that open them.
    pub fn grants(&self) -> (store::Grants, Arc<Keyring>) {
        (self.vaults.grants(), self.keyring.clone())
    }

    /// The secrets of a session whose vaults are `vault_ids`. The mask also covers old values that
    /// its sandbox has received.
    pub async fn load(&self, session: &SessionKey, vault_ids: &[String]) -> Result<Secrets, Error> {
        let current = self.read_vaults(&session.tenant, vault_ids).await?;
        let mut given = Vec::new();
        if !vault_ids.is_empty() {
            given = self.decrypt(self.vaults.given_secrets(&session.id).await?)?;
        }
        Ok(self.build(&session.tenant, current, &given))
    }

    /// Like [`Self::load`], for a caller that does not know the session's vaults.
    pub async fn for_session(&self, session: &SessionKey) -> Result<Secrets, Error> {
        let vault_ids = self.log.created(&session.id).await?.vault_ids;
        self.load(session, &vault_ids).await
    }

    /// Only the current secrets of these vaults.
    pub async fn for_vaults(
        &self,
        tenant: &Tenant,
        vault_ids: &[String],
    ) -> Result<Secrets, Error> {
        Ok(self.build(tenant, self.read_vaults(tenant, vault_ids).await?, &[]))
    }

    /// No secrets. Well-known key formats are still masked.
    pub fn none(&self, tenant: &Tenant) -> Secrets {
        self.build(tenant, Vec::new(), &[])
    }

    /// Returns the secrets that the session's sandbox gets as variables, after recording them as
    /// given. The repository's token is never among them.
    pub async fn provision(
        &self,
        session: &SessionId,
        secrets: &Secrets,
        repository: Option<&Repository>,
    ) -> store::Result<BTreeMap<String, String>> {
        let token = repository.map(|repository| &repository.token_secret);
        let (mut values, mut given) = (BTreeMap::new(), Vec::new());
        for (name, Secret { sealed, value }) in &secrets.by_name {
            if sealed.label.variable && Some(name) != token {
                values.insert(name.clone(), value.clone());
                given.push(sealed.clone());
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
        Ok(values)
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
        let values = self.provision(&session.id, &secrets, created.repository.as_ref()).await?;
        request.secrets = Some(Variables { values });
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
        for vault in vault_ids {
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
