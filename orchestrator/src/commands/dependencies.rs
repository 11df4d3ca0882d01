//! The flags for what the orchestrator depends on: its database, model and sandbox services.
//! `berth serve` and `berth doctor` share them, so that `doctor` checks exactly what `serve` uses.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use berth_api::v1::ModelSettings;
use berth_provider::Providers;
use berth_shared::client::{Connector, Credentials};
use berth_shared::config::ConfigFile;
use clap::value_parser;

use super::database::DatabaseArgs;
use super::time;
use crate::fleet::Discovery;
use crate::service::DefaultModel;

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct DependencyArgs {
    #[command(flatten)]
    pub(super) database: DatabaseArgs,
    /// The model for agents that name none
    #[arg(long, value_name = "PROVIDER/MODEL")]
    model: Option<String>,
    /// How many tokens --model holds
    #[arg(long, value_name = "TOKENS", value_parser = value_parser!(i32).range(1..))]
    context_window: Option<i32>,
    /// Fail a model call whose reply does not grow for this long
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = time::parse)]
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

impl DependencyArgs {
    /// The configured providers, and the default model once they have accepted it.
    pub(super) fn models(&self, file: &ConfigFile) -> anyhow::Result<(Providers, DefaultModel)> {
        let providers = Providers::new(file.table("providers")?, self.model_idle_timeout)?;
        let providers = providers.with_models(file.table("models")?)?;
        let name = self.model.as_deref().unwrap_or_default().trim();
        let context_window = self.context_window;
        let settings = ModelSettings { name: name.into(), context_window, ..Default::default() };
        providers.check(&settings).map_err(|fault| {
            let flag = if fault.field == "name" { "--model" } else { "--context-window" };
            anyhow!("{flag}: {}", fault.problem)
        })?;
        let name = if name.is_empty() { None } else { Some(name.into()) };
        Ok((providers, DefaultModel { name, context_window }))
    }

    pub(super) fn discovery(&self) -> anyhow::Result<Discovery> {
        let credentials = Credentials {
            token: self.sandbox_token.clone(),
            ca: self.sandbox_ca.clone(),
            cert: self.sandbox_cert.clone(),
            key: self.sandbox_key.clone(),
        };
        let connector =
            Connector::new(&credentials).context("cannot use the --sandbox-* settings")?;
        Discovery::new(connector, &self.sandbox).context("cannot use --sandbox")
    }
}
