//! Checks a Docker network that the operator has named, before a container joins it.

use ipnet::IpNet;

use super::Engine;
use super::error::{EngineError, Result};

impl Engine {
    /// Fails if the network has an address outside the allowed ranges. A network that does not
    /// exist passes, because the engine reports that when the container starts.
    pub(super) async fn check_network(&self, network: &str) -> Result<()> {
        let inspected = self.found(self.client().await?.inspect_network(network, None).await)?;
        let Some(inspected) = inspected else { return Ok(()) };
        let pools = inspected.ipam.and_then(|ipam| ipam.config).unwrap_or_default();
        let mut subnets: Vec<IpNet> =
            pools.into_iter().filter_map(|pool| pool.subnet?.parse().ok()).collect();
        if subnets.is_empty() {
            // A network that lists no subnet, such as `host`, may reach any address.
            subnets.push(IpNet::default());
        }
        let allowed = &self.settings.allowed_ranges;
        let is_allowed = |subnet: &IpNet| allowed.iter().any(|range| range.contains(subnet));
        match subnets.into_iter().find(|subnet| !is_allowed(subnet)) {
            Some(subnet) => Err(EngineError::NetworkNotAllowed { network: network.into(), subnet }),
            None => Ok(()),
        }
    }
}
