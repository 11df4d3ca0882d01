//! Provider settings from the config file and the environment, before validation.
//! [`crate::endpoint`] validates them.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::protocol::Protocol;

/// One `[providers.NAME]` table of the config file.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderConfig {
    pub(crate) protocol: Protocol,
    pub(crate) base_url: String,
    /// The name of the variable that holds the key. Without one, no key is sent.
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

/// A provider that needs no table.
pub(crate) struct BuiltIn {
    pub name: &'static str,
    pub config: ProviderConfig,
    pub url_variable: &'static str,
    /// Whether the URL is the vendor's own service, which always requires a key.
    pub hosted: bool,
}

/// The built-in providers, from the variables that the vendors' SDKs read.
pub(crate) fn built_in(variables: Variables) -> [BuiltIn; 3] {
    let vendor = |name, protocol, url_variable, default_url: &str, key: &str, custom_headers| {
        let base_url = variables(url_variable).unwrap_or_else(|| default_url.to_owned());
        let hosted = base_url.trim_end_matches('/') == default_url;
        let headers = variables(custom_headers).unwrap_or_default();
        let headers = headers.lines().filter_map(|line| line.split_once(':'));
        let config = ProviderConfig {
            protocol,
            base_url,
            api_key_env: Some(key.to_owned()),
            api_key_header: None,
            headers: headers.map(|(k, v)| (k.trim().to_owned(), v.trim().to_owned())).collect(),
            quirks: Vec::new(),
        };
        BuiltIn { name, config, url_variable, hosted }
    };

    let mut anthropic = vendor(
        "anthropic",
        Protocol::Anthropic,
        "ANTHROPIC_BASE_URL",
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_CUSTOM_HEADERS",
    );
    if variables("ANTHROPIC_API_KEY").is_none() && variables("ANTHROPIC_AUTH_TOKEN").is_some() {
        anthropic.config.api_key_env = Some("ANTHROPIC_AUTH_TOKEN".to_owned());
        anthropic.config.api_key_header = Some("authorization".to_owned());
    }

    let openai = |name, protocol| {
        let mut openai = vendor(
            name,
            protocol,
            "OPENAI_BASE_URL",
            "https://api.openai.com/v1",
            "OPENAI_API_KEY",
            "OPENAI_CUSTOM_HEADERS",
        );
        for (header, variable) in
            [("openai-organization", "OPENAI_ORG_ID"), ("openai-project", "OPENAI_PROJECT_ID")]
        {
            openai.config.headers.extend(variables(variable).map(|id| (header.to_owned(), id)));
        }
        if openai.hosted {
            openai.config.quirks.push(Quirk::MaxCompletionTokens);
        }
        openai
    };
    [anthropic, openai("openai", Protocol::Responses), openai("openai-chat", Protocol::Chat)]
}
