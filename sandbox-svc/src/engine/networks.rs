//! Looks at a Docker network that the operator has named.

use ipnet::IpNet;

use super::{Engine, Result};

impl Engine {
    /// The network's own addresses, and none if there is no such network. One that lists none, as
    /// `host` does, may have any.
    pub async fn subnets(&self, network: &str) -> Result<Vec<IpNet>> {
        let inspected = self.found(self.client().await?.inspect_network(network, None).await)?;
        let Some(inspected) = inspected else { return Ok(Vec::new()) };
        let pools = inspected.ipam.and_then(|ipam| ipam.config).unwrap_or_default();
        let subnets: Vec<IpNet> =
            pools.into_iter().filter_map(|pool| pool.subnet?.parse().ok()).collect();
        Ok(if subnets.is_empty() { vec![IpNet::default()] } else { subnets })
    }
}
