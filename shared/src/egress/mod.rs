//! Decides which hosts and addresses a connection made for an agent may reach. The sandbox
//! service's proxy and the orchestrator's web tools both use this module, so they apply the same
//! rules.

mod addresses;
mod advice;
mod bound;
mod mirrors;
mod policy;
mod registries;

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::lookup_host;
use tokio::time::timeout;

pub use self::addresses::AddressGuard;
pub use self::advice::advice;
pub use self::bound::{BoundHost, authority, default_port};
pub use self::mirrors::Mirror;
pub use self::policy::{HostPolicy, is_equivalent, is_within, reaches_packages};
use crate::spec::hosts::HostPattern;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{0} is not among this sandbox's allowed hosts")]
    NotListed(String),
    #[error("{0} has only private addresses, which the operator has not allowed")]
    Private(String),
    #[error("{0} cannot be reached")]
    Unreachable(String),
}

pub struct AllowedHosts(Vec<HostPattern>);

impl AllowedHosts {
    pub fn new(hosts: &[String]) -> Self {
        Self(hosts.iter().filter_map(|host| host.parse().ok()).collect())
    }

    /// Call this before any DNS lookup, since the name in a query can itself leak data. `host` must
    /// be [`canonical`](crate::spec::hosts::canonical).
    pub fn check(&self, host: &str, port: u16) -> Result<(), Refusal> {
        let is_listed = self.0.iter().any(|pattern| pattern.matches(host, port));
        is_listed.then_some(()).ok_or_else(|| Refusal::NotListed(format!("{host}:{port}")))
    }
}

impl AddressGuard {
    /// The host's permitted addresses. Connect to these, since a second lookup could return others.
    pub async fn resolve(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, Refusal> {
        let Ok(Ok(found)) = timeout(LOOKUP_TIMEOUT, lookup_host((host, port))).await else {
            return Err(Refusal::Unreachable(host.into()));
        };
        let permitted: Vec<_> = found.filter(|address| self.permits(address.ip())).collect();
        if permitted.is_empty() { Err(Refusal::Private(host.into())) } else { Ok(permitted) }
    }
}
