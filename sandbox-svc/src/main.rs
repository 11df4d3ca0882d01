//! `berth-sandbox`: runs commands and Python in containers on one Docker engine.
//!
//! A request goes from [`api`] to [`sandboxes`], which finds, creates or wakes the sandbox, and
//! then through [`data`] and [`link`] to the guest in its container. [`upkeep`] runs the warm
//! [`pool`], the sweep in [`reconcile`] and the [`disk`] watch. Only [`engine`] speaks to Docker.

mod api;
mod cli;
mod data;
mod disk;
mod egress;
mod engine;
mod error;
mod holds;
mod ids;
mod images;
mod launcher;
mod link;
mod pool;
mod reconcile;
mod registry;
mod sandboxes;
mod snapshots;
mod tree;
mod upkeep;

use std::process::ExitCode;

fn main() -> ExitCode {
    #[cfg(target_env = "gnu")]
    share_heaps();
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("berth-sandbox: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// glibc gives each thread a heap of its own, and each keeps the pack buffers that passed through
/// it. After a few large snapshots that triples the service's memory.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code, reason = "the setting has no safe wrapper")]
fn share_heaps() {
    // SAFETY: this takes no pointers, and no other thread exists yet.
    unsafe { nix::libc::mallopt(nix::libc::M_ARENA_MAX, 2) };
}
