//! The command line of `berth-sandbox`.

mod build_image;
mod drain;
mod flags;
mod serve;

use berth_shared::config::{self, Shell};
use clap::{Parser, Subcommand};

/// Runs commands and Python in containers on one Docker engine, over gRPC.
#[derive(Parser)]
#[command(name = "berth-sandbox", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the service. It finds the engine as Docker's own client does, by DOCKER_HOST
    Serve(Box<flags::Flags>),
    /// Have a running service take no new sandboxes, and wait until none is running
    Drain(drain::Flags),
    /// Make berth-base, the default image of a sandbox
    BuildImage(build_image::Flags),
    /// Print a script that completes this command in a shell
    Completions { shell: Shell },
}

#[tokio::main]
pub async fn run() -> anyhow::Result<()> {
    berth_shared::install_crypto_provider();
    match config::parse::<Cli>(&[]).0.command {
        Command::Serve(flags) => serve::run(*flags).await,
        Command::Drain(flags) => drain::run(flags).await,
        Command::BuildImage(flags) => build_image::run(flags).await,
        Command::Completions { shell } => {
            config::print_completions::<Cli>(shell);
            Ok(())
        }
    }
}
