//! A tenant's own keys for model providers.
//!
//! The secret `provider:NAME` is the key for the provider NAME. Its name is all that chooses where
//! it goes, so every model call of a session finds it, and no setting can send it elsewhere. It is
//! never a variable or a token, whose destinations clients choose.

use berth_provider::TenantKey;

use super::Secrets;

const PREFIX: &str = "provider:";

#[derive(Debug, thiserror::Error)]
#[error(
    "the session started with its own key for {0}, which is no longer in its vaults; set it again with `berth vaults set VAULT {PREFIX}{0}`"
)]
pub struct MissingProviderKey(String);

/// The provider whose key a secret of this name is.
pub fn provider_of(secret_name: &str) -> Option<&str> {
    secret_name.strip_prefix(PREFIX)
}

/// What a placeholder calls a secret. It has no room for a provider's name, which can be any text.
pub(super) fn placeholder_name(secret_name: &str) -> &str {
    if provider_of(secret_name).is_some() { "PROVIDER_KEY" } else { secret_name }
}

impl Secrets {
    /// The providers that these secrets hold a key for.
    pub fn own_key_providers(&self) -> Vec<String> {
        self.by_name.keys().filter_map(|name| provider_of(name)).map(str::to_owned).collect()
    }

    /// Keeps calls to `providers` from falling back to the operator's credentials.
    pub fn requiring_keys_for(self, providers: Vec<String>) -> Self {
        Self { required_keys: providers, ..self }
    }

    /// The key for calls to `PROVIDER/MODEL`, or none if they use the operator's credentials.
    pub fn provider_key(&self, model: &str) -> Result<Option<TenantKey>, MissingProviderKey> {
        let provider = model.split_once('/').unwrap_or_default().0;
        match self.by_name.get(&format!("{PREFIX}{provider}")) {
            Some(secret) => Ok(Some(TenantKey(secret.value.clone()))),
            None if self.required_keys.iter().any(|name| name == provider) => {
                Err(MissingProviderKey(provider.into()))
            }
            None => Ok(None),
        }
    }
}
