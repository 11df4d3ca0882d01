//! `berth`: the orchestrator, its operator's commands, and the command-line client.

mod clock;
mod commands;
mod edge;
mod effects;
mod fleet;
mod ids;
mod runtime;
mod secrets;
mod service;
mod skills;
mod store;

use std::process::ExitCode;

use berth_shared::config;

use crate::commands::{DependencyArgs, backup, doctor, keys, serve, tenants, up};

/// A self-hosted runtime for AI agents
#[derive(clap::Parser)]
#[command(name = "berth", version)]
enum Command {
    /// Start Berth on this machine: both services, with lasting data
    Up(up::Args),
    #[command(flatten)]
    Client(Box<berth_cli::Command>),
    /// Run the orchestrator
    Serve(Box<serve::Args>),
    /// Check the database, sandbox services, image and model
    Doctor(DependencyArgs),
    /// Copy the database to a new file, while the server runs
    Backup(backup::Args),
    /// Create, list and revoke API keys
    Keys(keys::Args),
    /// Set quotas and rate limits
    #[command(subcommand)]
    Tenants(tenants::Command),
    /// Print a completion script for a shell
    Completions { shell: config::Shell },
}

#[tokio::main]
async fn main() -> ExitCode {
    let (command, file) = config::parse::<Command>(&["models", "providers"]);
    let result = match command {
        Command::Client(command) => return berth_cli::run(*command).await,
        Command::Up(args) => up::run(args, &file).await,
        Command::Serve(args) => serve::run(*args, &file).await,
        Command::Doctor(args) => doctor::run(args, &file).await,
        Command::Backup(args) => backup::run(args).await,
        Command::Keys(args) => keys::run(args).await,
        Command::Tenants(command) => tenants::run(command).await,
        Command::Completions { shell } => {
            config::print_completions::<Command>(shell);
            Ok(())
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
