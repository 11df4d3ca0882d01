//! `berth serve`: the orchestrator's flags, and how its layers are wired together.

use std::sync::Arc;
use std::time::Duration;

use berth_provider::Providers;
use berth_shared::config::ConfigFile;
use berth_shared::egress::{AddressGuard, Mirror};
use berth_shared::server::{HttpArgs, Server, ServerArgs};
use berth_shared::shutdown::Shutdown;
use berth_shared::telemetry::{Telemetry, TelemetryArgs};
use clap::value_parser;
use ipnet::IpNet;

use super::dependencies::DependencyArgs;
use super::time;
use crate::edge::grpc::{self, BearerAuth};
use crate::edge::{connect, managed};
use crate::fleet::{Discovery, Fleet};
use crate::runtime::{Dependencies, Runtime, Settings};
use crate::secrets::Keyring;
use crate::service::{Access, DefaultModel, Service, schedules};
use crate::store::Store;

const DEFAULT_PORT: u16 = 7420;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: ServerArgs<DEFAULT_PORT>,
    #[command(flatten)]
    http: HttpArgs,
    #[command(flatten)]
    dependencies: DependencyArgs,
    #[command(flatten)]
    telemetry: TelemetryArgs,
    /// Refuse calls with no API key even before the first key is created
    #[arg(long)]
    require_keys: bool,
    /// The key that encrypts secrets, then older ones that may still open some
    #[arg(long, value_name = "KEY", value_delimiter = ',', hide_env_values = true)]
    vault_key: Vec<String>,
    /// Private addresses that the web tools may reach, and on a server with keys hooks, webhooks and MCP servers
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    allow_private_range: Vec<IpNet>,
    /// The sandbox services' package mirrors, for the web tools to reach too
    #[arg(long, value_name = "KIND=URL", value_delimiter = ',')]
    package_mirror: Vec<Mirror>,
    /// How long a dead replica keeps its sessions
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time::parse)]
    lease: Duration,
    /// How long a sandbox service may be away before its sessions go on elsewhere
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = time::parse)]
    node_deadline: Duration,
    /// The pause between sweeps
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time::parse)]
    sweep_interval: Duration,
    /// How many sessions a sweep handles at once
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = value_parser!(u32).range(1..=10_000))]
    sweep_batch: u32,
    /// Park a session's sandbox after this long idle; its files are kept
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = time::parse)]
    idle_timeout: Duration,
    /// End a session after this long idle; its log and checkpoints are kept
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = time::parse)]
    idle_ttl: Duration,
    /// How many sessions this replica holds in memory
    #[arg(long, value_name = "N", default_value_t = 1_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    max_live_sessions: u32,
    /// How many checkpoints of its files each session keeps
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=10_000))]
    checkpoints_kept: u32,
}

/// The flags and the config file, parsed before the database is opened.
struct Config {
    server: ServerArgs<DEFAULT_PORT>,
    http: HttpArgs,
    vault_keys: Vec<String>,
    providers: Providers,
    default_model: DefaultModel,
    discovery: Discovery,
    node_deadline: Duration,
    runtime: Settings,
}

impl Config {
    fn parse(args: Args, file: &ConfigFile) -> anyhow::Result<Self> {
        let (providers, default_model) = args.dependencies.models(file)?;
        let runtime = Settings {
            lease: args.lease,
            sweep_interval: args.sweep_interval,
            sweep_batch: args.sweep_batch as usize,
            idle_timeout: args.idle_timeout,
            idle_ttl: args.idle_ttl,
            max_live_sessions: args.max_live_sessions as usize,
            checkpoints_kept: args.checkpoints_kept,
            shutdown_timeout: args.server.shutdown_timeout,
            address_guard: AddressGuard::allowing(args.allow_private_range),
            package_mirrors: args.package_mirror,
            require_keys: args.require_keys,
        };
        Ok(Self {
            server: args.server,
            http: args.http,
            vault_keys: args.vault_key,
            providers,
            default_model,
            discovery: args.dependencies.discovery()?,
            node_deadline: args.node_deadline,
            runtime,
        })
    }
}

pub async fn run(args: Args, file: &ConfigFile) -> anyhow::Result<()> {
    let _telemetry = Telemetry::start("berth", &args.telemetry)?;
    let shutdown = Shutdown::on_signals(args.server.shutdown_timeout)?;
    let database = args.dependencies.database.clone();
    let config = Config::parse(args, file)?;
    let database = database.open().await?;
    let _lock = database.lock().await?;
    tracing::info!("using {}", database.describe());
    let served = serve(config, Store::new(database.clone()), shutdown).await;
    served.and(database.close().await)
}

async fn serve(config: Config, store: Store, shutdown: Shutdown) -> anyhow::Result<()> {
    let keyring = Keyring::load(&config.vault_keys, &store).await?;
    let access =
        Access::new(store.api_keys(), store.tenants(), config.runtime.require_keys).await?;
    let access = Arc::new(access);
    let server = Server::bind(&config.server, Arc::new(BearerAuth(access.clone()))).await?;

    store.agents().fill_create_times().await?;
    store.environments().fill_create_times().await?;
    let fleet = Arc::new(Fleet::new(config.node_deadline));
    let dependencies = Dependencies {
        store: store.clone(),
        fleet: fleet.clone(),
        providers: Arc::new(config.providers),
        keyring: Arc::new(keyring),
    };
    let runtime = Runtime::new(dependencies.clone(), config.runtime, shutdown.token()).await?;
    let _maintenance = store.maintenance().start().await;
    tokio::spawn(async move { config.discovery.run(&fleet).await });

    let service = Service::new(runtime.clone(), dependencies, config.default_model);
    let scheduler = schedules::run_scheduler(service.clone(), access.clone());
    tokio::spawn(shutdown.token().run_until_cancelled_owned(scheduler));
    let serving = async {
        // If the server fails, the runtime shuts down too.
        let _shutdown_on_exit = shutdown.token().drop_guard();
        let server = grpc::add_services(server, service.clone());
        let connect = connect::edge(&server, service.clone(), access.clone())?;
        let edges = vec![managed::edge(service, access), connect];
        server.with_http(config.http, edges).serve(&shutdown).await
    };
    let (served, _) = tokio::join!(serving, shutdown.within_deadline(runtime.run()));
    served
}
