//! `--network` and `--allow-host`: a new session's network, with no definition file.

use anyhow::{Result, ensure};
use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_api::v1::GetEnvironmentRequest;
use berth_shared::egress::is_equivalent;
use berth_shared::spec::hosts::{HostPattern, NotAHost};

use crate::client::Client;

#[derive(clap::Args)]
pub struct NetworkFlags {
    /// What a new session can reach [default: what its environment says, which is none by default]
    #[arg(long, value_name = "MODE")]
    network: Option<Mode>,
    /// A host that a new session can also reach, such as example.com or *.example.com (may be repeated)
    #[arg(long, value_name = "HOST", value_delimiter = ',', value_parser = host)]
    allow_host: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    /// Nothing
    None,
    /// The public package registries, and the operator's mirrors
    Packages,
    /// Any public host
    Open,
}

fn host(text: &str) -> Result<String, NotAHost> {
    text.parse::<HostPattern>().map(|_| text.trim().to_owned())
}

impl NetworkFlags {
    /// The network for a new session, or `None` to keep its environment's.
    pub async fn for_new_session(
        &self,
        client: &Client,
        environment_id: Option<&str>,
    ) -> Result<Option<Network>> {
        ensure!(
            self.network != Some(Mode::Open) || self.allow_host.is_empty(),
            "--network open reaches every public host, so --allow-host would limit nothing; \
             leave out one of them"
        );
        if self.network.is_some() {
            return Ok(Some(self.applied_to(Network::default())));
        }
        if self.allow_host.is_empty() {
            return Ok(None);
        }
        let environment_id = environment_id.unwrap_or("default").to_owned();
        let request = GetEnvironmentRequest { environment_id, version: 0 };
        let get = async || client.environments().get_environment(request.clone()).await;
        let environment = client.call(get).await?.environment.unwrap_or_default();
        Ok(Some(self.applied_to(environment.network.unwrap_or_default())))
    }

    /// Fails if the flags ask for something other than the network that a session has.
    pub fn check_matches(&self, session_id: &str, own: &Network) -> Result<()> {
        let wanted = self.applied_to(own.clone());
        ensure!(
            is_equivalent(&wanted, own),
            "session {session_id} has `{}`, not `{}`; \
             leave out --network and --allow-host, or start a new session",
            as_flags(own),
            as_flags(&wanted),
        );
        Ok(())
    }

    fn applied_to(&self, base: Network) -> Network {
        let with_mode = |mode: NetworkMode| Network { mode: mode.into(), ..Default::default() };
        let mut network = match self.network {
            None => base,
            Some(Mode::None) => with_mode(NetworkMode::None),
            Some(Mode::Packages) => {
                Network { allow_package_managers: true, ..with_mode(NetworkMode::Limited) }
            }
            Some(Mode::Open) => with_mode(NetworkMode::Open),
        };
        if network.mode() != NetworkMode::Open && !self.allow_host.is_empty() {
            network.set_mode(NetworkMode::Limited);
            network.allowed_hosts.extend_from_slice(&self.allow_host);
        }
        network
    }
}

/// The flags that would give this network.
fn as_flags(network: &Network) -> String {
    let mode = match network.mode() {
        NetworkMode::Open => "open",
        _ if network.allow_package_managers => "packages",
        _ => "none",
    };
    let hosts = network.allowed_hosts.iter().map(|host| format!(" --allow-host {host}"));
    format!("--network {mode}{}", String::from_iter(hosts))
}
