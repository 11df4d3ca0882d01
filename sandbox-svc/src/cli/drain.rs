//! `berth-sandbox drain`: empties a node before it is taken down.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use berth_api::sandbox::v1::sandbox_service_client::SandboxServiceClient;
use berth_api::sandbox::v1::{DrainNodeRequest, GetNodeRequest};
use berth_shared::client::{Connector, Credentials};
use clap::Args;

#[derive(Args)]
pub struct Flags {
    /// The service to drain
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:7421")]
    address: String,

    /// The service's token; of several, the first is sent
    #[arg(long, value_delimiter = ',', hide_env_values = true)]
    token: Vec<String>,

    /// The authority that signed the service's certificate, as PEM
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,

    /// A certificate to present, for mutual TLS
    #[arg(long, value_name = "FILE")]
    client_cert: Option<PathBuf>,

    /// That certificate's key
    #[arg(long, value_name = "FILE")]
    client_key: Option<PathBuf>,

    /// How long to wait for the sandboxes to leave; 0s does not wait
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = super::flags::time)]
    wait: Duration,

    /// Take new sandboxes again
    #[arg(long)]
    undo: bool,
}

pub async fn run(flags: Flags) -> anyhow::Result<()> {
    let Flags { address, token, ca, client_cert: cert, client_key: key, wait, undo } = flags;
    let credentials = Credentials { token: token.into_iter().next(), ca, cert, key };
    let mut service = SandboxServiceClient::new(Connector::new(&credentials)?.channel(&address)?);
    let failed = |status: tonic::Status| {
        anyhow!(
            "cannot drain the service at {address} (see --address and --token): {}",
            status.message()
        )
    };
    service.drain_node(DrainNodeRequest { cancel: undo }).await.map_err(failed)?;
    if undo {
        println!("The service takes new sandboxes again.");
        return Ok(());
    }

    let deadline = Instant::now() + wait;
    let mut last = None;
    loop {
        let node = service.get_node(GetNodeRequest {}).await.map_err(failed)?;
        let node = node.into_inner().node.unwrap_or_default();
        let running = node.running_sandboxes;
        let parked = node.parked_sandboxes;
        if last.replace((running, parked)) != Some((running, parked)) {
            println!("{} is draining: {running} running, {parked} parked.", node.instance);
        }
        if running == 0 || wait.is_zero() {
            return Ok(());
        }
        if Instant::now() > deadline {
            bail!(
                "{running} sandboxes are still running. An orchestrator moves its own once their \
                 commands end; park or delete any others. The service is still draining"
            );
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
