//! Validates each provider's settings into an [`Endpoint`]: a URL, headers and credentials, and the
//! secrets to mask in the server's error messages.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use reqwest::Url;
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};

use crate::built_in;
use crate::cloud::{self, Cloud, InvalidModel};
use crate::config::{ConfigError, ConfigProblem, Definition, ProviderConfig, Quirk, Variables};
use crate::credentials::Chain;
use crate::protocol::Protocol;

/// The version that compatible servers also support, and the last that accepts sampling settings.
const ANTHROPIC_VERSION: &str = "2023-06-01";
/// A shorter value is a placeholder, and masking it would garble ordinary words.
const MIN_SECRET_BYTES: usize = 6;

/// Not `Debug`, because it holds the key.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub protocol: Protocol,
    pub cloud: Option<Cloud>,
    pub quirks: Vec<Quirk>,
    pub url: Url,
    /// Lacks a cloud's credentials. [`Endpoint::authorize`] adds both to a request.
    pub headers: HeaderMap,
    /// Where the user sets the address.
    pub url_setting: String,
    pub key: Key,
    /// Whether nothing was set, so that there may be no such server.
    pub is_assumed: bool,
    key_headers: Vec<HeaderName>,
    secrets: Vec<String>,
}

/// Where an endpoint's credentials come from.
#[derive(Clone)]
pub(crate) enum Key {
    /// From this variable.
    Sent(String),
    /// A key is required and its variable is unset, so calls fail without being sent.
    Missing(String),
    /// The server may not need a key. Holds the setting that would supply one.
    Unset(String),
    /// From one of the session's vaults.
    Tenant,
    /// From a cloud, for a limited time.
    Chain(Arc<Chain>),
}

impl Key {
    /// What to do when the server refuses the credentials.
    pub fn advice(&self) -> String {
        let check = |what: &str| format!("Check that {what} is right and may use this model.");
        match self {
            Self::Sent(variable) => check(&format!("the key in {variable}")),
            Self::Tenant => check("the key in the session's vault"),
            Self::Chain(chain) => check(&format!("the identity from {}", chain.name())),
            Self::Missing(setting) | Self::Unset(setting) => {
                format!("No key was sent: set {setting}, and restart Berth.")
            }
        }
    }
}

/// A tenant's own key for the provider that a request names.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TenantKey(pub String);

impl fmt::Debug for TenantKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TenantKey([hidden])")
    }
}

/// Every provider that has an address, by name. A table replaces the built-in provider of the same
/// name.
pub(crate) fn all(
    named: BTreeMap<String, ProviderConfig>,
    variables: Variables,
) -> Result<BTreeMap<String, Endpoint>, ConfigError> {
    let mut endpoints = BTreeMap::new();
    for (name, config) in named {
        if name.is_empty() || name.contains('/') {
            let problem = ConfigProblem::Name;
            return Err(ConfigError { setting: format!("providers.{name:?}"), problem });
        }
        let table = Definition { name, config, ..Default::default() };
        endpoints.insert(table.name.clone(), Endpoint::new(&table, variables)?);
    }
    for built_in in built_in::general(variables) {
        if !endpoints.contains_key(&built_in.name) {
            endpoints.insert(built_in.name.clone(), Endpoint::new(&built_in, variables)?);
        }
    }
    // A variable that is meant for another program must not keep the server from starting.
    for built_in in built_in::specific(variables) {
        if let Ok(endpoint) = Endpoint::new(&built_in, variables) {
            endpoints.entry(built_in.name).or_insert(endpoint);
        }
    }
    Ok(endpoints)
}

/// The built-in providers that [`all`] left out, and why.
pub(crate) fn unusable(
    usable: &BTreeMap<String, Endpoint>,
    variables: Variables,
) -> BTreeMap<String, ConfigError> {
    let others = built_in::specific(variables).into_iter();
    let others = others.filter(|built_in| !usable.contains_key(&built_in.name));
    others.filter_map(|it| Some((it.name.clone(), Endpoint::new(&it, variables).err()?))).collect()
}

impl Endpoint {
    fn new(definition: &Definition, variables: Variables) -> Result<Self, ConfigError> {
        cloud::check_keys(definition)?;
        let config = &definition.config;
        let protocol = config.cloud.map(Cloud::protocol).or(config.protocol);
        let protocol =
            protocol.ok_or_else(|| definition.invalid("protocol", ConfigProblem::Unset))?;
        let url = url(definition, protocol)?;
        let url_key = match (&config.base_url, &config.resource) {
            (Some(_), _) => "base_url",
            (None, Some(_)) => "resource",
            (None, None) => "region",
        };
        let mut endpoint = Self {
            protocol,
            cloud: config.cloud,
            quirks: config.quirks.clone(),
            headers: protocol_headers(protocol),
            url_setting: definition.setting(url_key),
            key: key(definition, variables)?,
            is_assumed: definition.is_assumed,
            key_headers: key_headers(definition, protocol)?,
            secrets: url.password().map(str::to_owned).into_iter().collect(),
            url,
        };

        if let Key::Sent(variable) = endpoint.key.clone() {
            let key = variables(&variable).unwrap_or_default();
            let bearer = vec![header::AUTHORIZATION];
            let names = if definition.is_token { bearer } else { endpoint.key_headers.clone() };
            let set = endpoint.set_key(names, key);
            set.map_err(|problem| ConfigError { setting: variable, problem })?;
        }
        for (name, value) in &config.headers {
            let invalid = |problem| definition.invalid("headers", problem);
            let name = header_name(name).map_err(invalid)?;
            endpoint.headers.insert(name, secret_value(value).map_err(invalid)?);
            endpoint.secrets.extend(value.rsplit(' ').next().map(str::to_owned));
        }
        Ok(endpoint)
    }

    /// The same address, with `key` and none of the operator's credentials or headers.
    pub fn with_tenant_key(&self, key: &TenantKey) -> Result<Self, ConfigProblem> {
        let headers = protocol_headers(self.protocol);
        let mut endpoint = Self { headers, key: Key::Tenant, ..self.clone() };
        let cleared = endpoint.url.set_password(None).and(endpoint.url.set_username(""));
        cleared.map_err(|()| ConfigProblem::Url)?;
        endpoint.set_key(self.key_headers.clone(), key.0.clone())?;
        Ok(endpoint)
    }

    fn set_key(&mut self, headers: Vec<HeaderName>, key: String) -> Result<(), ConfigProblem> {
        for name in headers {
            let scheme = if name == header::AUTHORIZATION { "Bearer " } else { "" };
            self.headers.insert(name, secret_value(&format!("{scheme}{key}"))?);
        }
        self.secrets.push(key);
        Ok(())
    }

    /// Where a call to `model` goes.
    pub fn url_for(&self, model: &str) -> Result<Url, InvalidModel> {
        match self.cloud {
            Some(Cloud::Vertex) => cloud::vertex_url(&self.url, model),
            _ => Ok(self.url.clone()),
        }
    }

    /// The protocol's `body` as this server takes it.
    pub fn adapt_body(&self, body: Vec<u8>) -> serde_json::Result<Vec<u8>> {
        match self.cloud {
            Some(Cloud::Vertex) => cloud::vertex_body(&body),
            _ => Ok(body),
        }
    }

    /// The URL without the parts that may hold credentials.
    pub fn address(&self) -> String {
        format!("{}{}", self.url.origin().ascii_serialization(), self.url.path())
    }

    /// Masks the credentials in text from the server, which may echo them.
    pub fn mask(&self, text: &str) -> String {
        let mut secrets = self.secrets.clone();
        if let Key::Chain(chain) = &self.key {
            secrets.extend(chain.secrets());
        }
        secrets.retain(|secret| secret.len() >= MIN_SECRET_BYTES);
        secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "[hidden]"))
    }
}

fn url(definition: &Definition, protocol: Protocol) -> Result<Url, ConfigError> {
    let cloud = definition.config.cloud;
    let base_url = match (&definition.config.base_url, cloud) {
        (Some(base_url), _) => base_url.clone(),
        (None, Some(cloud)) => cloud.base_url(definition)?,
        (None, None) => return Err(definition.invalid("base_url", ConfigProblem::Unset)),
    };
    let mut url = Url::parse(&base_url)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(|| definition.invalid("base_url", ConfigProblem::Url))?;
    let base = url.path().trim_end_matches('/');
    let path = match cloud {
        Some(cloud) => cloud.path(base, definition)?,
        None => format!("{base}{}", protocol.path()),
    };
    url.set_path(&path);
    Ok(url)
}

fn key(definition: &Definition, variables: Variables) -> Result<Key, ConfigError> {
    let Some(variable) = definition.config.api_key_env.clone() else {
        return Ok(match definition.config.cloud {
            Some(cloud) => Key::Chain(Arc::new(Chain::new(cloud.identity(definition)?, variables))),
            None if definition.is_assumed => Key::Unset(definition.setting("base_url")),
            None => {
                let setting = definition.setting("api_key_env");
                Key::Unset(format!("{setting} and the variable that it names"))
            }
        });
    };
    if !is_variable_name(&variable) {
        return Err(definition.invalid("api_key_env", ConfigProblem::KeyVariable));
    }
    Ok(match variables(&variable) {
        Some(_) => Key::Sent(variable),
        None if definition.is_key_optional => Key::Unset(variable),
        None => Key::Missing(variable),
    })
}

fn key_headers(
    definition: &Definition,
    protocol: Protocol,
) -> Result<Vec<HeaderName>, ConfigError> {
    let names = match (&definition.config.api_key_header, definition.config.cloud) {
        (Some(name), _) => vec![name.as_str()],
        (None, Some(cloud)) => cloud.key_headers().to_vec(),
        (None, None) => vec![protocol.key_header()],
    };
    let names = names.into_iter().map(header_name).collect::<Result<_, _>>();
    names.map_err(|problem| definition.invalid("api_key_header", problem))
}

fn protocol_headers(protocol: Protocol) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if protocol == Protocol::Anthropic {
        headers.insert("anthropic-version", HeaderValue::from_static(ANTHROPIC_VERSION));
    }
    headers
}

fn header_name(name: &str) -> Result<HeaderName, ConfigProblem> {
    HeaderName::try_from(name).map_err(|_| ConfigProblem::HeaderName)
}

/// A header's value that is kept out of logs.
pub(crate) fn secret_value(value: &str) -> Result<HeaderValue, ConfigProblem> {
    let mut value = HeaderValue::try_from(value).map_err(|_| ConfigProblem::HeaderValue)?;
    value.set_sensitive(true);
    Ok(value)
}

/// Allows only upper case, so that a key pasted here by mistake is detected. No vendor's keys are
/// all upper case.
fn is_variable_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|b| matches!(b, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
}
