//! A session's secrets: opening them, giving them to its sandbox, and masking them.
//!
//! They are read afresh for each effect, so a change to a vault reaches running sessions. A session
//! with no vaults reads nothing.

mod arguments;
mod cuts;
mod examples;
mod flow;
mod formats;
mod inputs;
mod keyring;
mod mask;
mod masking_key;
mod provision;
mod repository;
mod restore;
mod sealing;

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_api::v1::SessionCreated;
use berth_api::v1::event::Kind;
use berth_machine::Command;

pub use self::flow::Flow;
pub use self::keyring::{Keyring, Label, Sealed};
pub use self::mask::Mask;
use self::masking_key::MaskingKeys;
pub use self::provision::provision;
pub use self::sealing::HookSubject;
use crate::ids::{SessionId, SessionKey, Tenant};
use crate::runtime::{Job, Runtime};
use crate::store;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this server has no key to encrypt secrets with; make one with `openssl rand -base64 32`, and give it to every replica as --vault-key"
    )]
    NoKey,
    #[error(
        "no key of this server opens the secret {name} of the vault {vault:?}; add the key that it was set under to --vault-key, or set it again and start a new session"
    )]
    Unreadable { vault: String, name: String },
    #[error(transparent)]
    Store(#[from] store::Error),
}

pub struct Secrets {
    by_name: BTreeMap<String, (Sealed, String)>,
    pub mask: Arc<Mask>,
    masking: Arc<MaskingKeys>,
}

impl Secrets {
    /// Of two secrets with one name, the later vault's is used, and both are masked.
    pub async fn load(
        runtime: &Runtime,
        tenant: &Tenant,
        vault_ids: &[String],
        session: Option<&SessionId>,
    ) -> Result<Self, Error> {
        let (mut by_name, mut values) = (BTreeMap::new(), Vec::new());
        for vault in vault_ids {
            for sealed in runtime.store.secrets(tenant, vault).await? {
                let value = runtime.keyring.open(&sealed)?;
                values.push((sealed.label.name.clone(), value.clone()));
                by_name.insert(sealed.label.name.clone(), (sealed, value));
            }
        }
        if let Some(session) = session.filter(|_| !vault_ids.is_empty()) {
            for given in runtime.store.given_secrets(session).await? {
                values.push((given.label.name.clone(), runtime.keyring.open(&given)?));
            }
        }
        Ok(Self { by_name, ..Self::masking(runtime, tenant, &values) })
    }

    /// Those of a session with no vaults. Well-known kinds of key are still masked.
    pub fn none(runtime: &Runtime, tenant: &Tenant) -> Self {
        Self::masking(runtime, tenant, &[])
    }

    /// `values` are names and values.
    fn masking(runtime: &Runtime, tenant: &Tenant, values: &[(String, String)]) -> Self {
        let masking = runtime.keyring.masking();
        let values = values.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mask = Arc::new(Mask::new(masking.tag_key(tenant), values));
        Self { by_name: BTreeMap::new(), mask, masking }
    }

    /// For callers that do not hold the session's state.
    pub async fn of(runtime: &Runtime, session: &SessionKey) -> Result<Self, Error> {
        let vault_ids = created(runtime, &session.id).await?.vault_ids;
        Self::load(runtime, &session.tenant, &vault_ids, Some(&session.id)).await
    }

    /// The secret `name`, if it may be sent to the repository at `url`. Empty for no name.
    pub fn repository_token(&self, url: &str, name: &str) -> Result<&str, &'static str> {
        let url = url::Url::parse(url).ok();
        match self.by_name.get(name).map(|(sealed, value)| (&sealed.label, value)) {
            _ if name.is_empty() => Ok(""),
            None => Err("names no secret in the session's vaults; check vault_ids"),
            Some((label, _)) if label.variable => {
                Err("names a secret that sandboxes get as a variable; set it again without that")
            }
            Some((label, value))
                if url.as_ref().and_then(|url| url.host_str()) == Some(&label.repository_host) =>
            {
                Ok(value)
            }
            Some(_) => Err(
                "names a secret that is not for this host; set it again with the repository's host as its repository_host",
            ),
        }
    }
}

pub async fn created(runtime: &Runtime, session: &SessionId) -> store::Result<SessionCreated> {
    match runtime.store.events(session, 0, 1).await?.pop().and_then(|event| event.kind) {
        Some(Kind::SessionCreated(created)) => Ok(created),
        _ => Err(store::Error::NoSession),
    }
}

/// Masks a client's words before they are stored anywhere.
pub async fn mask_command(
    runtime: &Runtime,
    session: &SessionKey,
    command: &mut Command,
) -> Result<(), Error> {
    if !inputs::of_command(command).is_empty() {
        Secrets::of(runtime, session).await?.mask_command(command);
    }
    Ok(())
}

impl Job {
    pub async fn secret(&self, name: &str) -> Result<String, String> {
        let value = self.secrets().by_name.get(name).map(|(_, value)| value.clone());
        value.ok_or_else(|| format!("the session's vaults hold no secret {name:?}"))
    }
}
