//! Secrets that the proxy adds to a sandbox's requests, and what the sandbox is given instead.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::sandbox::v1::BoundSecret;
use berth_api::v1::SessionCreated;
use berth_shared::egress::{BoundHost, authority};
use berth_shared::repository;
use berth_shared::spec::hosts::canonical;
use url::Url;

use super::masking_key::MaskingKeys;
use super::{Error, Keyring, Secrets, TokenError};
use crate::store::{Label, Sealed};

/// A protocol, host and port.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub tls: bool,
    /// In its canonical spelling.
    pub host: String,
    pub port: u16,
}

impl Origin {
    pub fn of(url: &str) -> Option<Self> {
        let url = Url::parse(url).ok()?;
        let (host, port) = (canonical(url.host_str()?), url.port_or_known_default()?);
        Some(Self { tls: url.scheme() == "https", host, port })
    }

    /// As a [`BoundHost`] is written.
    pub fn text(&self) -> String {
        format!("{}{}", if self.tls { "" } else { "http://" }, authority(&self.host, self.port))
    }

    pub fn is_bound_to(&self, secret: &Label) -> bool {
        let mut hosts = secret.hosts.iter().filter_map(|host| host.parse::<BoundHost>().ok());
        hosts.any(|it| it.is_tls() == self.tls && it.matches(&self.host, self.port))
    }

    /// Whether the secret may be sent to a repository here.
    pub fn check_token(&self, secret: &Label) -> Result<(), TokenError> {
        if secret.variable {
            return Err(TokenError::IsVariable);
        }
        let is_for_host = canonical(&secret.repository_host) == self.host;
        if is_for_host || self.is_bound_to(secret) {
            Ok(())
        } else {
            Err(TokenError::WrongHost(self.text()))
        }
    }
}

/// The secrets that are tokens for the session's repositories. Its sandbox gets no variable for
/// these, since the host's API would be a way around the rules for pushes.
pub fn token_names(created: &SessionCreated) -> BTreeSet<String> {
    repository::cloned(created).iter().map(|it| it.token_secret.clone()).collect()
}

/// It depends only on the tenant and the name, so it stays right in a running program, a file and a
/// fork when the value changes.
pub(super) fn stand_in(masking: &MaskingKeys, secret: &Label) -> String {
    let name = format!("stand-in\0{}", secret.name);
    let tag = blake3::keyed_hash(&masking.tag_key(&secret.tenant), name.as_bytes());
    format!("standin_{}", &tag.to_hex()[..32])
}

impl Keyring {
    /// The secret for the proxy, which is not yet told to send it.
    pub fn open_for_proxy(&self, secret: &Sealed) -> Result<BoundSecret, Error> {
        Ok(BoundSecret {
            name: secret.label.name.clone(),
            stand_in: stand_in(&self.masking(), &secret.label),
            value: self.open(secret)?,
            ..Default::default()
        })
    }
}

impl Secrets {
    /// The secrets that a sandbox gets a variable for, with a value or a stand-in. Each comes with
    /// the hosts that it is bound to.
    pub fn variables(&self, tokens: &BTreeSet<String>) -> BTreeMap<&String, &[String]> {
        let labels = self.by_name.values().map(|secret| &secret.sealed.label);
        let given = labels.filter(|it| it.variable || !it.hosts.is_empty());
        given.filter(|it| !tokens.contains(&it.name)).map(|it| (&it.name, &it.hosts[..])).collect()
    }
}
