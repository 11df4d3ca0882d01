//! `berth-sandbox`: runs commands and Python in containers, over gRPC.
//!
//! The modules are layers, and each imports only those after it in this list:
//!
//! - [`cli`] parses the command line and wires the service together.
//! - [`api`] checks requests, and converts results and errors to the API's types.
//! - [`sandboxes`] creates, wakes, parks and deletes sandboxes, keeps the warm pools, and
//!   reconciles its records with the backend.
//! - [`snapshots`] saves and restores a sandbox's files, and [`egress`] controls what a sandbox may
//!   reach. Neither imports the other.
//! - [`backend`] runs containers. Only its `docker` module talks to Docker.
//! - [`link`] is the connection to the guest in one container.
//! - [`ids`] names things.
//!
//! A command for a running sandbox goes from `api` to that sandbox's `link` with no call to the
//! backend.

mod api;
mod backend;
mod cli;
mod egress;
mod ids;
mod link;
mod sandboxes;
mod snapshots;

use std::process::ExitCode;

fn main() -> ExitCode {
    #[cfg(target_env = "gnu")]
    limit_malloc_arenas();
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("berth-sandbox: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// By default glibc gives each thread its own heap, and each heap retains the pack buffers that
/// passed through it. After a few large snapshots that triples the service's memory.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code, reason = "the setting has no safe wrapper")]
fn limit_malloc_arenas() {
    // SAFETY: this takes no pointers, and no other thread exists yet.
    unsafe { nix::libc::mallopt(nix::libc::M_ARENA_MAX, 2) };
}
