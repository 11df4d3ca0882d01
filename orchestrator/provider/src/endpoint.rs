//! Validates each provider's settings into an [`Endpoint`]: a URL and headers, and the secrets to
//! mask in the server's error messages.

use std::collections::BTreeMap;

use reqwest::Url;
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};

use crate::config::{self, ProviderConfig, Quirk, Variables};
use crate::protocol::Protocol;

/// The version that compatible servers also support, and the last that accepts sampling settings.
const ANTHROPIC_VERSION: &str = "2023-06-01";
/// A shorter value is a placeholder, and masking it would garble ordinary words.
const MIN_SECRET_BYTES: usize = 6;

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
    #[error("must be a URL with http:// or https://")]
    Url,
    #[error("names a header that HTTP does not allow")]
    HeaderName,
    #[error("has a line break or a control character")]
    HeaderValue,
    #[error("must be the name of a variable, such as MY_API_KEY, not the key")]
    KeyVariable,
    #[error("cannot set up HTTPS; install ca-certificates: {0:?}")]
    Https(reqwest::Error),
}

/// Not `Debug`, because it holds the key.
pub(crate) struct Endpoint {
    pub protocol: Protocol,
    pub quirks: Vec<Quirk>,
    pub url: Url,
    pub headers: HeaderMap,
    /// Where the user sets the address.
    pub url_setting: String,
    pub key: Key,
    secrets: Vec<String>,
}

/// Whether a provider has a key, with the variable that holds it or should.
pub(crate) enum Key {
    Sent(String),
    /// A key is required and its variable is unset, so calls fail without being sent.
    Missing(String),
    /// The server may not need a key. Holds the setting that would supply one.
    Unset(String),
}

/// Every provider by name. A table replaces the built-in provider of the same name.
pub(crate) fn all(
    named: BTreeMap<String, ProviderConfig>,
    variables: Variables,
) -> Result<BTreeMap<String, Endpoint>, ConfigError> {
    let mut endpoints = BTreeMap::new();
    for built_in in config::built_in(variables) {
        if !named.contains_key(built_in.name) {
            let (name, url_setting) = (built_in.name, built_in.url_variable.to_owned());
            let mut endpoint = Endpoint::new(name, built_in.config, url_setting, variables)?;
            if let (Key::Missing(variable), false) = (&endpoint.key, built_in.hosted) {
                endpoint.key = Key::Unset(variable.clone());
            }
            endpoints.insert(name.to_owned(), endpoint);
        }
    }
    for (name, config) in named {
        if name.is_empty() || name.contains('/') {
            let problem = ConfigProblem::Name;
            return Err(ConfigError { setting: format!("providers.{name:?}"), problem });
        }
        let url_setting = format!("providers.{name}.base_url");
        endpoints.insert(name.clone(), Endpoint::new(&name, config, url_setting, variables)?);
    }
    Ok(endpoints)
}

impl Endpoint {
    fn new(
        name: &str,
        config: ProviderConfig,
        url_setting: String,
        variables: Variables,
    ) -> Result<Self, ConfigError> {
        let invalid = |setting: &str, problem| ConfigError { setting: setting.to_owned(), problem };
        let mut url = Url::parse(&config.base_url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| invalid(&url_setting, ConfigProblem::Url))?;
        url.set_path(&format!("{}{}", url.path().trim_end_matches('/'), config.protocol.path()));

        let mut headers = HeaderMap::new();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if config.protocol == Protocol::Anthropic {
            headers.insert("anthropic-version", HeaderValue::from_static(ANTHROPIC_VERSION));
        }
        let mut set_header = |setting: &str, name: &str, value: &str| {
            let name = HeaderName::try_from(name)
                .map_err(|_| invalid(setting, ConfigProblem::HeaderName))?;
            let mut value = HeaderValue::try_from(value)
                .map_err(|_| invalid(setting, ConfigProblem::HeaderValue))?;
            value.set_sensitive(true);
            headers.insert(name, value);
            Ok(())
        };

        let mut secrets: Vec<String> = url.password().map(str::to_owned).into_iter().collect();
        let key_setting = format!("providers.{name}.api_key_env");
        let key = match config.api_key_env {
            None => Key::Unset(format!("{key_setting} and the variable that it names")),
            Some(variable) if !is_variable_name(&variable) => {
                return Err(invalid(&key_setting, ConfigProblem::KeyVariable));
            }
            Some(variable) => match variables(&variable) {
                None => Key::Missing(variable),
                Some(key) => {
                    let usual = config.protocol.key_header();
                    let header = config.api_key_header.as_deref().unwrap_or(usual);
                    let is_bearer = header.eq_ignore_ascii_case("authorization");
                    let scheme = if is_bearer { "Bearer " } else { "" };
                    set_header(&variable, header, &format!("{scheme}{key}"))?;
                    secrets.push(key);
                    Key::Sent(variable)
                }
            },
        };
        for (header, value) in config.headers {
            set_header(&format!("providers.{name}.headers"), &header, &value)?;
            secrets.extend(value.rsplit(' ').next().map(str::to_owned));
        }
        secrets.retain(|secret| secret.len() >= MIN_SECRET_BYTES);

        let ProviderConfig { protocol, quirks, .. } = config;
        Ok(Self { protocol, quirks, url, headers, url_setting, key, secrets })
    }

    /// The URL without the parts that may hold credentials.
    pub fn address(&self) -> String {
        format!("{}{}", self.url.origin().ascii_serialization(), self.url.path())
    }

    /// Masks the credentials in text from the server, which may echo them.
    pub fn mask(&self, text: &str) -> String {
        self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "[hidden]"))
    }
}

/// Allows only upper case, so that a key pasted here by mistake is detected. No vendor's keys are
/// all upper case.
fn is_variable_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|b| matches!(b, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
}
