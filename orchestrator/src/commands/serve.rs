//! `berth serve`: the orchestrator's flags, and how its parts are put together.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use berth_api::v1::ModelSettings;
use berth_provider::Providers;
use berth_shared::client::{Connector, Credentials};
use berth_shared::config::ConfigFile;
use berth_shared::egress::AddressGuard;
use berth_shared::server::{Server, ServerArgs};
use berth_shared::shutdown::Shutdown;
use berth_shared::telemetry::{Telemetry, TelemetryArgs};
use clap::value_parser;
use ipnet::IpNet;

use super::DatabaseArgs;
use crate::fleet::{Discovery, Fleet};
use crate::runtime::{Dependencies, Runtime, Settings};
use crate::secrets::Keyring;
use crate::service::Api;
use crate::service::access::Access;
use crate::store::Store;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: ServerArgs<7420>,
    #[command(flatten)]
    needs: Needs,
    #[command(flatten)]
    telemetry: TelemetryArgs,
    /// Refuse calls with no API key even before the first key is created
    #[arg(long)]
    require_keys: bool,
    /// The key that encrypts secrets, then older ones that may still open some
    #[arg(long, value_name = "KEY", value_delimiter = ',', hide_env_values = true)]
    vault_key: Vec<String>,
    /// Private addresses that the web tools may reach, and on a server with keys hooks and MCP servers
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    allow_private_range: Vec<IpNet>,
    /// How long a dead replica keeps its sessions
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = span)]
    lease: Duration,
    /// How long a sandbox service may be away before its sessions go on elsewhere
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = span)]
    node_deadline: Duration,
    /// The pause between sweeps
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = span)]
    sweep_interval: Duration,
    /// How many sessions a sweep handles at once
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = value_parser!(u32).range(1..=10_000))]
    sweep_batch: u32,
    /// Park a session's sandbox after this long idle; its files are kept
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = span)]
    idle_timeout: Duration,
    /// End a session after this long idle; its log and checkpoints are kept
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = span)]
    idle_ttl: Duration,
    /// How many sessions this replica holds in memory
    #[arg(long, value_name = "N", default_value_t = 1_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    max_live_sessions: u32,
    /// How many checkpoints of its files each session keeps
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=10_000))]
    checkpoints_kept: u32,
}

/// What the orchestrator depends on, which `berth doctor` checks.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Needs {
    #[command(flatten)]
    pub(super) database: DatabaseArgs,
    /// The model for agents that name none
    #[arg(long, value_name = "PROVIDER/MODEL")]
    model: Option<String>,
    /// How many tokens --model holds
    #[arg(long, value_name = "TOKENS", value_parser = value_parser!(i32).range(1..))]
    context_window: Option<i32>,
    /// Give up on a model call that is silent for this long
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = span)]
    model_idle_timeout: Duration,
    /// The sandbox services; each address of a DNS name counts as one
    #[arg(
        long,
        value_name = "URL",
        default_value = "http://127.0.0.1:7421",
        value_delimiter = ','
    )]
    sandbox: Vec<String>,
    /// The token that the sandbox services expect
    #[arg(long, value_name = "TOKEN", hide_env_values = true)]
    sandbox_token: Option<String>,
    /// Who signed the sandbox services' certificates
    #[arg(long, value_name = "FILE")]
    sandbox_ca: Option<PathBuf>,
    /// Our certificate, for mutual TLS with the sandbox services
    #[arg(long, value_name = "FILE")]
    sandbox_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE")]
    sandbox_key: Option<PathBuf>,
}

impl Needs {
    pub(super) fn model(&self) -> ModelSettings {
        ModelSettings {
            name: self.model.as_deref().unwrap_or_default().trim().into(),
            context_window: self.context_window,
            ..Default::default()
        }
    }

    pub(super) fn providers(&self, file: &ConfigFile) -> anyhow::Result<Providers> {
        let providers = Providers::new(file.table("providers")?, self.model_idle_timeout)?;
        let flag = |field| if field == "name" { "--model" } else { "--context-window" };
        providers
            .check(&self.model())
            .map_err(|fault| anyhow!("{}: {}", flag(fault.field), fault.problem))?;
        Ok(providers)
    }

    pub(super) fn discovery(&self) -> anyhow::Result<Discovery> {
        let Self {
            sandbox_token: token, sandbox_ca: ca, sandbox_cert: cert, sandbox_key: key, ..
        } = self.clone();
        let connector = Connector::new(&Credentials { token, ca, cert, key })
            .context("cannot use the --sandbox-* settings")?;
        Discovery::new(connector, &self.sandbox).context("cannot use --sandbox")
    }
}

pub async fn run(args: Args, file: &ConfigFile) -> anyhow::Result<()> {
    let _telemetry = Telemetry::start("berth", &args.telemetry)?;
    let shutdown = Shutdown::on_signals(args.server.shutdown_timeout)?;
    let (providers, discovery) = (args.needs.providers(file)?, args.needs.discovery()?);
    let database = args.needs.database.open().await?;
    let _lock = database.lock().await?;
    tracing::info!("using {}", database.describe());
    let served = serve(args, Store::new(database.clone()), providers, discovery, shutdown).await;
    served.and(database.close().await)
}

async fn serve(
    args: Args,
    store: Store,
    providers: Providers,
    discovery: Discovery,
    shutdown: Shutdown,
) -> anyhow::Result<()> {
    let keyring = Keyring::load(&args.vault_key, &store).await?;
    let access = Arc::new(Access::new(store.clone(), args.require_keys).await?);
    let server = Server::bind(&args.server, access.clone()).await?;
    let settings = Settings {
        lease: args.lease,
        sweep_interval: args.sweep_interval,
        sweep_batch: args.sweep_batch as usize,
        idle_timeout: args.idle_timeout,
        idle_ttl: args.idle_ttl,
        max_live_sessions: args.max_live_sessions as usize,
        checkpoints_kept: args.checkpoints_kept,
        shutdown_timeout: args.server.shutdown_timeout,
        address_guard: AddressGuard::allowing(args.allow_private_range),
        require_keys: args.require_keys,
    };
    let fleet = Arc::new(Fleet::new(args.node_deadline));
    let dependencies = Dependencies {
        store: store.clone(),
        fleet: fleet.clone(),
        providers: Arc::new(providers),
        keyring: Arc::new(keyring),
    };
    let runtime = Runtime::new(dependencies, settings, shutdown.token()).await?;
    let _maintenance = store.maintenance().start().await;
    tokio::spawn(async move { discovery.run(&fleet).await });

    let model = args.needs.model();
    let api = Api {
        runtime: runtime.clone(),
        access,
        default_model: model.name.into(),
        default_context_window: model.context_window,
    };
    let serving = async {
        let _stop_the_rest = shutdown.token().drop_guard();
        api.add_to(server).serve(&shutdown).await
    };
    tokio::join!(serving, shutdown.within_deadline(runtime.run())).0
}

fn span(text: &str) -> Result<Duration, String> {
    let span = humantime::parse_duration(text)
        .map_err(|error| format!("{error}; write a time such as 30s, 5m or 7d"))?;
    let allowed = Duration::from_millis(10)..=Duration::from_secs(100 * 365 * 86_400);
    allowed
        .contains(&span)
        .then_some(span)
        .ok_or_else(|| "use a time from 10ms to 100 years".into())
}
