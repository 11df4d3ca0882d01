//! `berth-sandbox serve`: builds the service from its flags, and runs it until it is told to stop.
//! Every setting is checked before the service listens.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use berth_api::sandbox::v1::sandbox_service_server::SandboxServiceServer;
use berth_api::sandbox::v1::{CreateSandboxRequest, Resources};
use berth_shared::MAX_MESSAGE_BYTES;
use berth_shared::auth::SharedToken;
use berth_shared::server::Server;
use berth_shared::shutdown::Shutdown;
use berth_shared::telemetry::Telemetry;

use super::flags::{Flags, Pull};
use crate::api::{Api, Policy};
use crate::backend::{Backend, BackendSettings, ImagePolicy, Variable};
use crate::egress::{Authority, Egress, Route, Upstream};
use crate::ids::DEFAULT_TENANT;
use crate::sandboxes::maintenance::{self, Schedule};
use crate::sandboxes::{
    BuildSettings, Capacity, FreeSpace, GracePeriods, Holds, Images, Launcher, Load, Parts,
    PoolSettings, Registry, Sandboxes, WarmPools,
};
use crate::snapshots::{Location, Store};

pub async fn run(flags: Flags) -> anyhow::Result<()> {
    let _telemetry = Telemetry::start("berth-sandbox", &flags.telemetry)?;
    let shutdown = Shutdown::on_signals(flags.server.shutdown_timeout)?;
    let policy = Policy {
        default_image: flags.image.clone(),
        open_route: flags.open_network.clone(),
        ceilings: Resources {
            memory_bytes: flags.max_sandbox_memory,
            cpus: flags.max_sandbox_cpus,
            processes: flags.max_sandbox_processes,
            disk_bytes: flags.max_sandbox_disk,
        },
    };
    let default = policy.new_sandbox(CreateSandboxRequest::default());
    let default = default.map_err(|refusal| anyhow!("--{}", refusal.message()))?;

    let sandboxes = Sandboxes::load(parts(&flags)?)?;
    let server = Server::bind(&flags.server, Arc::new(SharedToken::new(flags.token))).await?;
    tracing::info!(instance = sandboxes.parts.backend.instance(), "starting");
    sandboxes.parts.pools.keep(DEFAULT_TENANT, &default.spec);

    let schedule = Schedule {
        sweep_interval: flags.sweep_interval,
        grace_periods: GracePeriods {
            orphan_grace: flags.orphan_grace,
            quarantine: flags.quarantine,
        },
        snapshot_grace: flags.snapshot_grace,
    };
    let maintenance = tokio::spawn(maintenance::run(sandboxes.clone(), schedule, shutdown.token()));
    let api = Api { sandboxes: sandboxes.clone(), policy, shutdown: shutdown.token() };
    let service = SandboxServiceServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES);
    server.add(service).serve(&shutdown).await?;

    // Sandboxes keep running, and the next run of the service reconnects to them.
    shutdown
        .within_deadline(futures::future::join(maintenance, sandboxes.wait_for_changes()))
        .await;
    Ok(())
}

fn parts(flags: &Flags) -> anyhow::Result<Parts> {
    let data_dir = flags.data_dir.clone().or_else(default_data_dir);
    let data_dir =
        data_dir.context("there is no home directory; name a directory with --data-dir")?;
    let registry = Registry::open(&data_dir)?;
    let instance = registry.instance(flags.instance.as_deref())?;
    let backend = Arc::new(Backend::new(backend_settings(flags, instance.clone())));
    let holds = Holds::default();

    let key = registry.authority_key(Authority::generate_key()?)?;
    let damaged = || format!("{}/proxy/key is damaged; remove it", data_dir.display());
    let authority = Arc::new(Authority::new(&key).with_context(damaged)?);
    let sandbox_egress =
        egress(flags, &flags.open_network, &[], &authority).context("--upstream-proxy")?;
    // On a named network, a setup's programs read the proxy variables themselves.
    let overrides = if flags.build_network == Route::Proxy { &flags.build_env[..] } else { &[] };
    let build_egress =
        egress(flags, &flags.build_network, overrides, &authority).context("--build-env")?;

    let build_settings = BuildSettings {
        egress: build_egress,
        variables: flags.build_env.clone(),
        timeout: flags.build_timeout,
    };
    let images = Images::new(backend.clone(), holds.clone(), build_settings);
    let launcher = Arc::new(Launcher {
        backend: backend.clone(),
        registry: registry.clone(),
        holds,
        egress: sandbox_egress,
        refuse_root: flags.refuse_root,
    });
    let pool_settings = PoolSettings {
        size: flags.warm.into(),
        max_pools: flags.warm_pools.into(),
        idle_timeout: flags.warm_timeout,
        check_interval: flags.sweep_interval,
    };
    let own_store = Location::Directory(data_dir.join("snapshots"));
    let limit = Load { sandboxes: flags.max_sandboxes, memory_bytes: flags.max_memory.as_u64() };
    Ok(Parts {
        backend,
        registry,
        pools: WarmPools::new(launcher.clone(), images.clone(), pool_settings),
        launcher,
        images,
        store: Store::open(flags.snapshot_store.as_ref().unwrap_or(&own_store), &instance)?,
        capacity: Capacity::new(limit),
        free_space: FreeSpace::new(flags.min_free_space.as_u64()),
        quarantine: flags.quarantine,
        default_image: flags.image.trim().into(),
    })
}

fn backend_settings(flags: &Flags, instance: String) -> BackendSettings {
    BackendSettings {
        instance,
        runtime: flags.runtime.clone(),
        allowed_ranges: flags.allow_private_range.clone(),
        images: ImagePolicy {
            default_image: flags.image.trim().into(),
            grants: flags.grant_image.clone(),
            may_pull: flags.pull == Pull::Missing,
            registry_auth_file: flags.registry_auth_file.clone(),
        },
    }
}

fn egress(
    flags: &Flags,
    route: &Route,
    overrides: &[Variable],
    authority: &Arc<Authority>,
) -> anyhow::Result<Arc<Egress>> {
    let upstream =
        Upstream::new(flags.upstream_proxy.as_deref(), &flags.upstream_no_proxy, overrides)?;
    Ok(Egress::new(
        route.clone(),
        flags.allow_private_range.clone(),
        upstream,
        flags.package_mirror.clone(),
        authority.clone(),
    ))
}

fn default_data_dir() -> Option<PathBuf> {
    let data =
        std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(data.or_else(|| Some(std::env::home_dir()?.join(".local/share")))?.join("berth/sandbox"))
}
