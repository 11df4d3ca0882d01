//! What a sandbox or a set-up can reach.
//!
//! Its container has no interface. The guest offers an HTTP proxy on its loopback and passes each
//! connection here, where the host list and the address guard apply. The one exception is a Docker
//! network that the operator names for the `open` mode or for set-ups.

mod proxy;
mod upstream;

use std::convert::Infallible;
use std::str::FromStr;
use std::sync::Arc;

use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_shared::egress::{AddressGuard, AllowedHosts};
use ipnet::IpNet;
use tokio_util::sync::DropGuard;

use self::proxy::Proxy;
pub use self::upstream::{Upstream, is_proxy_variable};
use crate::engine::{Engine, EngineError};
use crate::ids::Key;
use crate::link::Link;

/// The way out for the `open` mode, or for set-ups.
#[derive(Clone, PartialEq)]
pub enum Route {
    None,
    Proxy,
    /// A Docker network, which Berth cannot filter.
    Docker(String),
}

impl FromStr for Route {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text {
            "none" => Self::None,
            "proxy" | "" => Self::Proxy,
            name => Self::Docker(name.into()),
        })
    }
}

pub struct Egress {
    open_route: Route,
    allowed_ranges: Vec<IpNet>,
    guard: AddressGuard,
    upstream: Upstream,
}

impl Egress {
    pub fn new(open_route: Route, allowed_ranges: Vec<IpNet>, upstream: Upstream) -> Arc<Self> {
        let guard = AddressGuard::allowing(allowed_ranges.clone());
        Arc::new(Self { open_route, allowed_ranges, guard, upstream })
    }

    pub fn uses_proxy(&self, network: &Network) -> bool {
        match network.mode() {
            NetworkMode::Limited => true,
            NetworkMode::Open => self.open_route == Route::Proxy,
            NetworkMode::None | NetworkMode::Unspecified => false,
        }
    }

    /// The Docker network that such a container belongs on.
    pub fn docker_network(&self, network: &Network) -> Option<&str> {
        match (&self.open_route, network.mode()) {
            (Route::Docker(name), NetworkMode::Open) => Some(name),
            _ => None,
        }
    }

    /// The same for a new container, which joins only a network whose addresses are allowed.
    pub async fn network_to_join(
        &self,
        engine: &Engine,
        network: &Network,
    ) -> Result<Option<&str>, EngineError> {
        let Some(name) = self.docker_network(network) else { return Ok(None) };
        let is_allowed =
            |subnet: &IpNet| self.allowed_ranges.iter().any(|range| range.contains(subnet));
        // If there is no such network, the engine says so when the container starts.
        match engine.subnets(name).await?.into_iter().find(|subnet| !is_allowed(subnet)) {
            Some(subnet) => Err(EngineError::NetworkNotAllowed { network: name.into(), subnet }),
            None => Ok(Some(name)),
        }
    }

    /// Serves the guest's proxy, if it has one, until the result is dropped.
    pub fn serve(self: &Arc<Self>, owner: Key, network: &Network, link: Link) -> Option<DropGuard> {
        if !self.uses_proxy(network) {
            return None;
        }
        let is_limited = network.mode() == NetworkMode::Limited;
        let hosts = is_limited.then(|| AllowedHosts::new(&network.allowed_hosts));
        Some(Proxy::start(owner, hosts, self.clone(), link))
    }
}
