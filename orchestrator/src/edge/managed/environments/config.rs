//! An environment's `config`: its network and its packages. A field that is left out keeps its value.

use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_api::v1::Environment;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::edge::managed::{ApiError, Result};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Config {
    Cloud { networking: Option<Networking>, packages: Option<Box<Packages>> },
    SelfHosted {},
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Networking {
    Unrestricted {},
    Limited {
        allowed_hosts: Option<Vec<String>>,
        allow_package_managers: Option<bool>,
        allow_mcp_servers: Option<bool>,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Packages {
    #[serde(rename = "type")]
    _tag: Option<PackagesTag>,
    apt: Option<Vec<String>>,
    cargo: Option<Vec<String>>,
    gem: Option<Vec<String>>,
    go: Option<Vec<String>>,
    npm: Option<Vec<String>>,
    pip: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum PackagesTag {
    Packages,
}

pub fn unrestricted() -> Network {
    Network { mode: NetworkMode::Open.into(), ..Default::default() }
}

impl Config {
    pub fn apply(&self, environment: &mut Environment) -> Result<()> {
        let Self::Cloud { networking, packages } = self else {
            return Err(ApiError::unsupported("config of type self_hosted"));
        };
        if let Some(networking) = networking {
            networking.apply(environment);
        }
        if let Some(packages) = packages {
            // The lists are replaced together. The setup's script is not among them.
            let setup = environment.setup.get_or_insert_default();
            setup.apt = packages.apt.clone().unwrap_or_default();
            setup.cargo = packages.cargo.clone().unwrap_or_default();
            setup.gem = packages.gem.clone().unwrap_or_default();
            setup.go = packages.go.clone().unwrap_or_default();
            setup.npm = packages.npm.clone().unwrap_or_default();
            setup.pip = packages.pip.clone().unwrap_or_default();
        }
        Ok(())
    }
}

impl Networking {
    fn apply(&self, environment: &mut Environment) {
        let Self::Limited { allowed_hosts, allow_package_managers, allow_mcp_servers } = self
        else {
            environment.network = Some(unrestricted());
            environment.restrict_mcp_servers = false;
            return;
        };
        let network = environment.network.get_or_insert_default();
        if network.mode() == NetworkMode::Open {
            environment.restrict_mcp_servers = true;
        }
        network.set_mode(NetworkMode::Limited);
        if let Some(hosts) = allowed_hosts {
            network.allowed_hosts = hosts.clone();
        }
        if let Some(allowed) = allow_package_managers {
            network.allow_package_managers = *allowed;
        }
        if let Some(allowed) = allow_mcp_servers {
            environment.restrict_mcp_servers = !allowed;
        }
    }
}

/// No network at all is a limited one that allows no host.
pub fn render(environment: &Environment) -> Value {
    let network = environment.network.clone().unwrap_or_default();
    let networking = match network.mode() {
        NetworkMode::Open => json!({ "type": "unrestricted" }),
        NetworkMode::Limited | NetworkMode::None | NetworkMode::Unspecified => json!({
            "type": "limited",
            "allowed_hosts": network.allowed_hosts,
            "allow_package_managers": network.allow_package_managers,
            "allow_mcp_servers": !environment.restrict_mcp_servers,
        }),
    };
    let setup = environment.setup.clone().unwrap_or_default();
    let packages = json!({
        "type": "packages",
        "apt": setup.apt,
        "cargo": setup.cargo,
        "gem": setup.gem,
        "go": setup.go,
        "npm": setup.npm,
        "pip": setup.pip,
    });
    json!({ "type": "cloud", "networking": networking, "packages": packages })
}
