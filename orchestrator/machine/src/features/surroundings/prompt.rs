//! The part of the system prompt that describes the sandbox. It has only what the session's
//! configuration says, since it is written before the sandbox exists.

use berth_api::sandbox::v1::{Network, NetworkMode, PushPermission};
use berth_api::v1::Repository;

use crate::core::{State, limits};

const MAX_NAMED_HOSTS: usize = 50;

pub fn sandbox(state: &State) -> String {
    let network = network(&state.environment.network.clone().unwrap_or_default());
    let steps = limits::max_steps(state);
    let rights = match state.environment.user.trim().split(':').next() {
        Some("root" | "0") => "You are root, and need no sudo.",
        _ => "You are not root, and cannot use sudo or install system packages.",
    };
    let workdir = workdir(state);
    // With an outputs folder, the prompt names that instead.
    let results = if state.created.use_outputs_folder {
        String::new()
    } else {
        format!(
            "To hand a file back, save it under {workdir} and give its path in your answer: the user gets every file that you make or change there, except those that git ignores, as a copy or a patch. "
        )
    };
    let sandbox =
        format!(include_str!("sandbox.txt"), workdir = workdir, rights = rights, results = results);
    let repositories = state.created.repositories.iter().filter_map(repository);
    let repositories: String = repositories.map(|text| format!("- {text}\n")).collect();
    format!(
        "{sandbox}- {network}\n{repositories}- You have up to {steps} replies for each message of the user's."
    )
}

/// `None` for a repository that the sandbox has no token for.
fn repository(repository: &Repository) -> Option<String> {
    if repository.token_secret.is_empty() {
        return None;
    }
    let folder = if repository.path.is_empty() { "your folder" } else { &repository.path };
    let fetch =
        format!("In {folder}, git can fetch from origin with no login, whatever the network");
    if repository.read_only {
        return Some(format!("{fetch}. It cannot push."));
    }
    let mut limits = Vec::new();
    for (permission, limit) in [
        (PushPermission::ExistingBranches, "push to a branch that you did not create"),
        (PushPermission::Force, "force a push"),
        (PushPermission::Delete, "delete a branch"),
        (PushPermission::Tags, "push tags"),
    ] {
        if !repository.push_permissions.contains(&permission.into()) {
            limits.push(limit);
        }
    }
    let limits = if limits.is_empty() {
        String::new()
    } else {
        format!(" You cannot {}.", limits.join(", or "))
    };
    Some(format!("{fetch}, and push when the task calls for it.{limits}"))
}

fn workdir(state: &State) -> &str {
    match state.environment.workdir.trim() {
        "" => "/workspace",
        workdir => workdir,
    }
}

fn network(network: &Network) -> String {
    const PROXY: &str = "through an HTTP proxy that is already set up";
    const LOCAL: &str = "Servers that you start are reachable on localhost.";
    let hosts = &network.allowed_hosts;
    let mut reachable = Vec::from_iter(hosts.iter().take(MAX_NAMED_HOSTS).cloned());
    if hosts.len() > MAX_NAMED_HOSTS {
        reachable.push(format!("and {} more hosts", hosts.len() - MAX_NAMED_HOSTS));
    }
    if network.allow_package_managers {
        reachable.push("the package registries (pip, npm and the like), but not GitHub".into());
    }
    match network.mode() {
        NetworkMode::Open => format!("The sandbox reaches the public internet, {PROXY}. {LOCAL}"),
        NetworkMode::Limited if !reachable.is_empty() => {
            format!("The sandbox reaches only these, {PROXY}: {}. {LOCAL}", reachable.join(", "))
        }
        _ => format!(
            "The sandbox has no network, so nothing can be downloaded or installed from one. {LOCAL}"
        ),
    }
}
