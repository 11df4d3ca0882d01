//! A provider's settings, before [`crate::endpoint`] validates them.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::cloud::Cloud;
use crate::protocol::Protocol;

/// One `[providers.NAME]` table of the config file.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderConfig {
    pub(crate) protocol: Option<Protocol>,
    pub(crate) base_url: Option<String>,
    /// Decides the protocol, and with the next four the address and the credentials.
    pub(crate) cloud: Option<Cloud>,
    pub(crate) region: Option<String>,
    pub(crate) project: Option<String>,
    pub(crate) resource: Option<String>,
    pub(crate) profile: Option<String>,
    /// The name of the variable that holds the key. Without one, a cloud uses its chain of
    /// credentials, and any other provider gets no key.
    pub(crate) api_key_env: Option<String>,
    /// The header that carries the key, if it is not the protocol's usual one.
    pub(crate) api_key_header: Option<String>,
    #[serde(default)]
    pub(crate) headers: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) quirks: Vec<Quirk>,
}

/// A way in which a server departs from what most servers of its protocol accept.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Quirk {
    /// Chat Completions: the output limit is `max_completion_tokens`, not `max_tokens`.
    MaxCompletionTokens,
    /// Chat Completions: `stream_options` is refused.
    NoStreamOptions,
    /// Chat Completions: a user message must follow an assistant message.
    AlternateRoles,
    /// Call ids must be nine letters and digits.
    ShortCallIds,
    /// Messages and Responses: `cache_control` or `prompt_cache_key` is refused.
    NoPromptCaching,
}

/// Reads a variable. A blank one counts as unset.
pub(crate) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A provider's settings, from a table or from the variables of a built-in provider.
#[derive(Default)]
pub(crate) struct Definition {
    pub name: String,
    pub config: ProviderConfig,
    /// The variable that each key of `config` was read from.
    pub origins: Vec<(&'static str, &'static str)>,
    /// Whether to call the server even if the key's variable is unset.
    pub is_key_optional: bool,
    /// Whether that variable holds a bearer token, which does not go in the key's usual header.
    pub is_token: bool,
    /// Whether nothing was set, so that there may be no such server.
    pub is_assumed: bool,
}

impl Definition {
    /// Where the user sets `key` of the config.
    pub fn setting(&self, key: &str) -> String {
        match self.origins.iter().find(|(known, _)| *known == key) {
            Some((_, variable)) => (*variable).to_owned(),
            None => format!("providers.{}.{key}", self.name),
        }
    }

    pub fn invalid(&self, key: &str, problem: ConfigProblem) -> ConfigError {
        ConfigError { setting: self.setting(key), problem }
    }
}

/// A provider that cannot be used as it is configured. It never quotes a value, which may be a key.
#[derive(Debug, thiserror::Error)]
#[error("{setting}: {problem}")]
pub struct ConfigError {
    pub(crate) setting: String,
    pub(crate) problem: ConfigProblem,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfigProblem {
    #[error("a provider's name must not be empty or contain `/`")]
    Name,
    #[error("must be set")]
    Unset,
    #[error("does not apply {0}; remove it")]
    Unused(&'static str),
    #[error("must be a URL with http:// or https://")]
    Url,
    #[error("must be a name such as {0}, not a URL")]
    Identifier(&'static str),
    #[error("names a header that HTTP does not allow")]
    HeaderName,
    #[error("has a line break or a control character")]
    HeaderValue,
    #[error("must be the name of a variable, such as MY_API_KEY, not the key")]
    KeyVariable,
    #[error("cannot set up HTTPS; install ca-certificates: {0:?}")]
    Https(reqwest::Error),
}
