//! The client commands of the `berth` binary. They use the public API and nothing else.

mod answer;
mod apply;
mod catalog;
mod chat;
mod client;
mod copy;
mod ctrl_c;
mod diff;
mod exec;
mod exit;
mod forward;
mod input;
mod mcp;
mod models;
mod network;
mod outcome;
mod output;
mod pending;
mod question;
mod repositories;
mod requests;
mod run;
mod schedules;
mod schema;
mod sessions;
mod shell;
mod skills;
mod start;
mod typed_input;
mod usage;
mod vaults;
mod view;
mod watch;
mod webhooks;

use std::process::ExitCode;

pub use self::client::{Client, Connection, pages};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give an agent a task and watch it work
    Run(run::Run),
    /// Talk to an agent, and steer it while it works
    Chat(chat::Chat),
    /// Give a waiting turn its approval or answer, and watch it go on
    Answer(answer::Answer),
    /// List, show, fork, rewind, compact, archive or delete sessions
    Sessions(sessions::Sessions),
    /// Start sessions at set times
    Schedules(schedules::Schedules),
    /// Report the tokens and cost of model calls
    Usage(usage::Usage),
    /// Copy a file or folder into or out of a session's sandbox
    Cp(copy::Cp),
    /// Run a command in a session's sandbox
    Exec(exec::Exec),
    /// Open a terminal in a session's sandbox
    Shell(shell::Shell),
    /// Reach a port in a session's sandbox from this machine
    Forward(forward::Forward),
    /// List the ports that are listening in a session's sandbox
    Ports(forward::Ports),
    /// Print a session's changes to its files as a patch
    Diff(diff::Diff),
    /// Create or update agents and environments from YAML files
    Apply(apply::Apply),
    /// List, show or delete agents
    Agents(catalog::Catalog),
    /// List, show or delete environments
    Environments(catalog::Catalog),
    /// Show the providers, and a model's window, prices and abilities
    Models(models::Models),
    /// Upload or list skills
    Skills(skills::Skills),
    /// Keep secrets for sessions
    Vaults(vaults::Vaults),
    /// Have events posted to your addresses
    Webhooks(webhooks::Webhooks),
    /// Sign in to MCP servers that use OAuth
    Mcp(mcp::Mcp),
}

pub async fn run(command: Command) -> ExitCode {
    let failure = if matches!(command, Command::Exec(_) | Command::Shell(_)) {
        exit::EXEC_FAILED
    } else {
        exit::FAILED
    };
    let result = match command {
        Command::Run(command) => command.run().await,
        Command::Chat(command) => command.run().await,
        Command::Answer(command) => command.run().await,
        Command::Diff(command) => command.run().await,
        Command::Vaults(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Webhooks(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Mcp(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Sessions(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Schedules(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Models(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Usage(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Skills(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Cp(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Exec(command) => command.run().await,
        Command::Shell(command) => command.run().await,
        Command::Forward(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Ports(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Apply(command) => command.run().await.map(|()| exit::SUCCESS),
        Command::Agents(command) => command.agents().await.map(|()| exit::SUCCESS),
        Command::Environments(command) => command.environments().await.map(|()| exit::SUCCESS),
    };
    ExitCode::from(match result {
        Ok(code) => code,
        Err(error) if error.is::<ctrl_c::Pressed>() => exit::INTERRUPTED,
        Err(error) if error.is::<view::OutputClosed>() => exit::OUTPUT_CLOSED,
        Err(error) => {
            view::note(format!("error: {error:#}"));
            failure
        }
    })
}
