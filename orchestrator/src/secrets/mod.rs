//! Encrypts secrets at rest, loads a session's secrets, and masks them in text.
//!
//! Masking replaces a secret with a placeholder, and also covers well-known key formats that are in
//! no vault. Where the exact text is still needed, such as a tool call's arguments, it is *sealed*:
//! encrypted, and stored beside the masked text.

mod arguments;
mod cuts;
mod examples;
mod flow;
mod formats;
mod grants;
mod inputs;
mod keyring;
mod loader;
mod mask;
mod masking_key;
mod outbound;
pub mod own_tokens;
mod provider_keys;
mod restore;
mod sealing;
mod seams;
mod signing;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::flow::Flow;
pub use self::inputs::needs_masking;
pub use self::keyring::Keyring;
pub use self::loader::{Provisions, SecretLoader};
pub use self::mask::Mask;
use self::masking_key::MaskingKeys;
pub use self::outbound::{Origin, token_names};
pub use self::provider_keys::provider_of;
pub use self::sealing::HookSubject;
pub use self::signing::SigningSecret;
use crate::store::{self, Sealed};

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

impl Error {
    /// Whether the database is unavailable, so that trying again may succeed.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Store(store::Error::Database(_)))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum MissingSecret {
    #[error("the session's vaults hold no secret {0:?}")]
    Unknown(String),
    #[error("{0:?} is a provider's key, which goes only to its provider")]
    ProviderKey(String),
}

/// Why a secret cannot be a repository's token. Each message follows the name of the field.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("names no secret in the session's vaults; check its name, and vault_ids (--vault)")]
    Missing,
    #[error("names a secret that sandboxes get as a variable; set it again without that")]
    IsVariable,
    #[error("names a secret that is not for this host; set it again with --host {0}")]
    WrongHost(String),
}

/// A session's decrypted secrets, as they were when [`SecretLoader`] read them.
pub struct Secrets {
    by_name: BTreeMap<String, Secret>,
    pub mask: Arc<Mask>,
    masking: Arc<MaskingKeys>,
    /// The providers that may be called only with a key from `by_name`.
    required_keys: Vec<String>,
}

struct Secret {
    sealed: Sealed,
    value: String,
}

impl Secrets {
    pub fn value(&self, name: &str) -> Result<&str, MissingSecret> {
        match self.by_name.get(name) {
            _ if provider_of(name).is_some() => Err(MissingSecret::ProviderKey(name.into())),
            // A session's own token is for its repository alone.
            Some(secret) if secret.sealed.label.vault != own_tokens::SOURCE => Ok(&secret.value),
            _ => Err(MissingSecret::Unknown(name.into())),
        }
    }

    /// Checks that the secret `name`, unless that is empty, may be sent to the repository at `url`.
    pub fn check_repository_token(&self, url: &str, name: &str) -> Result<(), TokenError> {
        if name.is_empty() {
            return Ok(());
        }
        let secret = self.by_name.get(name).ok_or(TokenError::Missing)?;
        Origin::of(url)
            .ok_or_else(|| TokenError::WrongHost(url.into()))?
            .check_token(&secret.sealed.label)
    }
}
