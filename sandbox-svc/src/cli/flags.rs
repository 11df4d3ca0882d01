//! The flags of `berth-sandbox serve`. Each is parsed into a checked type here, so a bad value
//! stops the service at start-up.

use std::path::PathBuf;
use std::time::Duration;

use berth_api::sandbox::v1::Resources;
use berth_shared::egress::Mirror;
use berth_shared::server::ServerArgs;
use berth_shared::spec;
use berth_shared::telemetry::TelemetryArgs;
use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum, value_parser};
use ipnet::IpNet;

use crate::backend::{Grant, Variable};
use crate::egress::Route;
use crate::snapshots::Location;

#[derive(Args)]
pub struct Flags {
    /// Where records are kept [default: $XDG_DATA_HOME/berth/sandbox, or ~/.local/share/berth/sandbox]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,

    /// Labels what this service owns; no other on the engine may use it [default: made once and kept]
    #[arg(long, value_name = "NAME", value_parser = instance)]
    pub instance: Option<String>,

    /// Bearer tokens that callers must present, any one of them
    #[arg(long, value_delimiter = ',', hide_env_values = true)]
    pub token: Vec<String>,

    /// The image of a sandbox that names none
    #[arg(long, default_value = "berth-base", value_parser = NonEmptyStringValueParser::new(), help_heading = "Images")]
    pub image: String,

    /// Whether to pull an image that the engine lacks
    #[arg(long, value_enum, default_value = "missing", help_heading = "Images")]
    pub pull: Pull,

    /// Credentials for registries, in the format of Docker's config.json
    #[arg(long, value_name = "FILE", help_heading = "Images")]
    pub registry_auth_file: Option<PathBuf>,

    /// Keeps the images under a prefix for a tenant (`*` for all), and lets it pull them with those credentials
    #[arg(long, value_name = "TENANT=PREFIX", value_delimiter = ',', help_heading = "Images")]
    pub grant_image: Vec<Grant>,

    /// How an environment's set-up reaches out: `proxy`, `none`, or a Docker network that you have confined
    #[arg(long, value_name = "NAME", default_value = "proxy", help_heading = "Images")]
    pub build_network: Route,

    /// Variables for set-up steps, such as a proxy or a package index; not kept in the image
    #[arg(long, value_name = "NAME=VALUE", hide_env_values = true, help_heading = "Images")]
    pub build_env: Vec<Variable>,

    /// The longest that an environment's set-up may take
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = period, help_heading = "Images")]
    pub build_timeout: Duration,

    /// Containers kept ready for each environment in use
    #[arg(long, value_name = "COUNT", default_value_t = 2, help_heading = "Capacity")]
    pub warm: u16,

    /// How many environments have containers kept ready; the one unused longest gives way
    #[arg(long, value_name = "COUNT", default_value_t = 16, value_parser = value_parser!(u16).range(1..), help_heading = "Capacity")]
    pub warm_pools: u16,

    /// How long an unused environment keeps its ready containers
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = period, help_heading = "Capacity")]
    pub warm_timeout: Duration,

    /// How many sandboxes may run at once
    #[arg(long, value_name = "COUNT", default_value_t = 256, value_parser = value_parser!(u32).range(1..1_000_000), help_heading = "Capacity")]
    pub max_sandboxes: u32,

    /// The most that the memory limits of running sandboxes may add up to
    #[arg(long, value_name = "SIZE", default_value = "256GiB", help_heading = "Capacity")]
    pub max_memory: ByteSize,

    /// The most memory that one sandbox may have
    #[arg(long, value_name = "SIZE", default_value = "64GiB", value_parser = memory, help_heading = "Capacity")]
    pub max_sandbox_memory: i64,

    /// The most CPUs that one sandbox may have
    #[arg(long, value_name = "COUNT", default_value = "64", value_parser = cpus, help_heading = "Capacity")]
    pub max_sandbox_cpus: f64,

    /// The most processes and threads that one sandbox may have
    #[arg(long, value_name = "COUNT", default_value = "16384", value_parser = processes, help_heading = "Capacity")]
    pub max_sandbox_processes: i32,

    /// The most disk that one sandbox may have
    #[arg(long, value_name = "SIZE", default_value = "1TiB", value_parser = disk, help_heading = "Capacity")]
    pub max_sandbox_disk: i64,

    /// With less free on the engine's disk, creates are refused and growing sandboxes are stopped
    #[arg(long, value_name = "SIZE", default_value = "1GiB", help_heading = "Capacity")]
    pub min_free_space: ByteSize,

    /// The OCI runtime, by its name in the engine, such as runsc [default: the engine's own]
    #[arg(long, value_name = "NAME", help_heading = "Isolation")]
    pub runtime: Option<String>,

    /// Refuse sandboxes and commands whose user is root. Set-ups still run as root
    #[arg(long, help_heading = "Isolation")]
    pub refuse_root: bool,

    /// How the open mode reaches out: `proxy`, `none` to refuse it, or a Docker network that you have confined
    #[arg(long, value_name = "NAME", default_value = "proxy", help_heading = "Isolation")]
    pub open_network: Route,

    /// Private addresses that sandboxes with a network, and set-ups, may reach
    #[arg(long, value_name = "CIDR", value_delimiter = ',', help_heading = "Isolation")]
    pub allow_private_range: Vec<IpNet>,

    /// A mirror for sandboxes that may reach package registries: pip, npm, go, conda, bundler or other
    #[arg(long, value_name = "KIND=URL", value_delimiter = ',', help_heading = "Isolation")]
    pub package_mirror: Vec<Mirror>,

    /// An HTTP proxy that this machine needs to reach the internet, for sandboxes and set-ups
    #[arg(long, value_name = "URL", help_heading = "Isolation")]
    pub upstream_proxy: Option<String>,

    /// Domains and ranges to reach without that proxy, as in NO_PROXY
    #[arg(long, value_name = "HOST", value_delimiter = ',', help_heading = "Isolation")]
    pub upstream_no_proxy: Vec<String>,

    /// A directory, or s3://BUCKET/PREFIX with the AWS_* variables [default: DATA_DIR/snapshots]
    #[arg(long, value_name = "PLACE", help_heading = "Snapshots and clean-up")]
    pub snapshot_store: Option<Location>,

    /// How often the snapshot store is searched for what has expired or was left by a crash
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = period, help_heading = "Snapshots and clean-up")]
    pub snapshot_grace: Duration,

    /// How often records and the engine are compared
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = period, help_heading = "Snapshots and clean-up")]
    pub sweep_interval: Duration,

    /// How old a container that nothing claims must be before it is removed
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = time, help_heading = "Snapshots and clean-up")]
    pub orphan_grace: Duration,

    /// How long files that nothing claims, and built images that nothing uses, are kept
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = time, help_heading = "Snapshots and clean-up")]
    pub quarantine: Duration,

    #[command(flatten)]
    pub server: ServerArgs<7421>,

    #[command(flatten)]
    pub telemetry: TelemetryArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Pull {
    Missing,
    Never,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidValue {
    #[error("use letters, digits, '-', '_' and '.'")]
    InstanceName,
    #[error("expected a number")]
    NotANumber,
    #[error("expected a whole number")]
    NotAWholeNumber,
    #[error("{explanation}")]
    NotASize { explanation: String },
    #[error(transparent)]
    NotADuration(#[from] humantime::DurationError),
    #[error("use more than zero")]
    Zero,
    #[error("use at most 3650d")]
    TooLong,
    #[error(transparent)]
    OutOfRange(berth_shared::invalid::Invalid),
}

fn instance(name: &str) -> Result<String, InvalidValue> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if !(1..=253).contains(&name.len()) || !name.chars().all(allowed) {
        return Err(InvalidValue::InstanceName);
    }
    Ok(name.into())
}

fn memory(text: &str) -> Result<i64, InvalidValue> {
    ceiling(size(text)?, |resources| &mut resources.memory_bytes)
}

fn cpus(text: &str) -> Result<f64, InvalidValue> {
    let cpus = text.parse().map_err(|_| InvalidValue::NotANumber)?;
    ceiling(cpus, |resources| &mut resources.cpus)
}

fn processes(text: &str) -> Result<i32, InvalidValue> {
    let count = text.parse().map_err(|_| InvalidValue::NotAWholeNumber)?;
    ceiling(count, |resources| &mut resources.processes)
}

fn disk(text: &str) -> Result<i64, InvalidValue> {
    ceiling(size(text)?, |resources| &mut resources.disk_bytes)
}

fn size(text: &str) -> Result<i64, InvalidValue> {
    let size: ByteSize =
        text.parse().map_err(|explanation| InvalidValue::NotASize { explanation })?;
    Ok(size.as_u64().try_into().unwrap_or(i64::MAX))
}

/// Checks that a ceiling is a value that a sandbox could ask for.
fn ceiling<T: Copy + Default + PartialEq>(
    value: T,
    field: fn(&mut Resources) -> &mut T,
) -> Result<T, InvalidValue> {
    if value == T::default() {
        return Err(InvalidValue::Zero);
    }
    let mut resources = Resources::default();
    *field(&mut resources) = value;
    spec::resources(Some(resources)).map_err(InvalidValue::OutOfRange)?;
    Ok(value)
}

pub fn time(text: &str) -> Result<Duration, InvalidValue> {
    let time = humantime::parse_duration(text)?;
    if time > crate::api::MAX_LIFETIME {
        return Err(InvalidValue::TooLong);
    }
    Ok(time)
}

/// A time that must not be zero.
fn period(text: &str) -> Result<Duration, InvalidValue> {
    let time = time(text)?;
    if time.is_zero() {
        return Err(InvalidValue::Zero);
    }
    Ok(time)
}
