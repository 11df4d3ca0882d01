//! Controls what a sandbox or a setup can reach.
//!
//! Its container has no network interface but the loopback. There the guest offers an HTTP proxy,
//! and passes each connection to this module, which applies the list of allowed hosts and the guard
//! against private addresses. With no network the proxy refuses everything, so that a result can say
//! what was blocked. The one exception is a network that the operator names for the `open` mode or
//! for setups: a container joins that directly, and its traffic is not filtered.
//!
//! For a sandbox that has a [broker](brokers), the proxy also adds secrets to the requests to some
//! hosts ([`bound`]), and checks the pushes among them ([`git`]).

mod bound;
mod brokers;
mod dial;
mod gate;
mod git;
mod inquiry;
mod message;
mod proxy;
mod tls;
mod upstream;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::str::FromStr;
use std::sync::Arc;

use berth_api::sandbox::v1::{Broker, Network, NetworkMode};
use berth_shared::egress::{AddressGuard, BoundHost, HostPolicy, Mirror, reaches_packages};
use ipnet::IpNet;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::brokers::Brokers;
pub use self::brokers::MAX_BROKER_CALLS;
use self::gate::Gate;
use self::proxy::{CurrentBroker, Proxy};
pub use self::tls::Authority;
pub use self::upstream::{Upstream, is_proxy_variable};
use crate::ids::Key;
use crate::link::{HostAndPort, Interception, Link};

/// How the `open` mode, or a setup, reaches the outside.
#[derive(Clone, PartialEq)]
pub enum Route {
    None,
    Proxy,
    /// A network of the backend's, by name. Berth cannot filter its traffic.
    Network(String),
}

impl FromStr for Route {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text {
            "none" => Self::None,
            "proxy" | "" => Self::Proxy,
            name => Self::Network(name.into()),
        })
    }
}

pub struct Egress {
    open_route: Route,
    guard: AddressGuard,
    upstream: Upstream,
    mirrors: Vec<Mirror>,
    authority: Arc<Authority>,
    brokers: Arc<Brokers>,
}

impl Egress {
    pub fn new(
        open_route: Route,
        allowed_ranges: Vec<IpNet>,
        upstream: Upstream,
        mirrors: Vec<Mirror>,
        authority: Arc<Authority>,
    ) -> Arc<Self> {
        let guard = AddressGuard::allowing(allowed_ranges);
        Arc::new(Self { open_route, guard, upstream, mirrors, authority, brokers: Arc::default() })
    }

    pub fn brokers(&self) -> &Arc<Brokers> {
        &self.brokers
    }

    /// What the guest of a sandbox with this broker needs.
    pub fn interception(&self, broker: &Broker) -> Interception {
        let hosts = broker.hosts.iter().filter_map(|host| host.parse::<BoundHost>().ok());
        Interception {
            authority: self.authority.certificate().into(),
            roots: tls::roots().into(),
            hosts: hosts
                .map(|it| HostAndPort { host: it.host(), port: it.port().into() })
                .collect(),
        }
    }

    pub fn uses_proxy(&self, network: &Network) -> bool {
        network.mode() != NetworkMode::Open || self.open_route == Route::Proxy
    }

    /// The variables that send package managers to the mirrors, if this network reaches them.
    pub fn mirror_variables(&self, network: &Network) -> BTreeMap<String, String> {
        // Only the proxy can reach a mirror on this machine's loopback.
        let is_reached = |mirror: &&Mirror| {
            reaches_packages(network) && (self.uses_proxy(network) || !mirror.is_on_loopback())
        };
        self.mirrors.iter().filter(is_reached).flat_map(Mirror::variables).collect()
    }

    /// The operator's network that a container with these settings joins, if any.
    pub fn named_network(&self, network: &Network) -> Option<&str> {
        match (&self.open_route, network.mode()) {
            (Route::Network(name), NetworkMode::Open) => Some(name),
            _ => None,
        }
    }

    /// Serves the guest's proxy, if it has one, until the returned guard is dropped.
    pub fn serve(
        self: &Arc<Self>,
        owner: Key,
        network: &Network,
        broker: CurrentBroker,
        link: Link,
    ) -> Option<DropGuard> {
        if !self.uses_proxy(network) {
            return None;
        }
        let gate = Gate {
            sandbox: owner,
            policy: HostPolicy::new(network, &self.mirrors),
            blocked: link.blocked().clone(),
            egress: self.clone(),
            pushes: Arc::new(Semaphore::new(git::MAX_PUSHES)),
            closed: CancellationToken::new(),
        };
        Some(Proxy::start(gate, broker, link))
    }
}
