//! `berth-sandbox`: runs commands and Python in containers on one Docker engine.
//!
//! A request goes from [`api`] to [`sandboxes`], which finds, creates or wakes the sandbox, and
//! then through [`data`] and [`link`] to the guest in its container. [`upkeep`] runs the warm
//! [`pool`], the sweep in [`reconcile`] and the [`disk`] watch. Only [`engine`] speaks to Docker.

mod api;
mod cli;
mod data;
mod disk;
mod engine;
mod error;
mod holds;
mod ids;
mod images;
mod launcher;
mod link;
mod network;
mod pool;
mod reconcile;
mod registry;
mod sandboxes;
mod snapshots;
mod tree;
mod upkeep;

use std::process::ExitCode;

#[tokio::main]
async fn main() -> ExitCode {
    match cli::run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("berth-sandbox: {error:#}");
            ExitCode::FAILURE
        }
    }
}
