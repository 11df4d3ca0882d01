//! Inspects the engine through Docker's own client, which shares no code with Berth.

use std::process::Command;

use super::run;

/// Runs `docker ARGUMENTS`, which must succeed, and returns what it printed.
pub fn docker(arguments: &[&str]) -> String {
    run(Command::new("docker").args(arguments))
}

/// The path of the engine's socket.
pub fn docker_socket() -> String {
    let host = docker(&["context", "inspect", "--format={{.Endpoints.docker.Host}}"]);
    host.strip_prefix("unix://").expect("the tests need a Docker engine on this machine").to_owned()
}

/// A name for an instance or a container. It starts with the name of this run of `tests/run`,
/// which removes what an interrupted test left.
pub fn unique_name() -> String {
    let run = std::env::var("BERTH_TEST_RUN").unwrap_or_else(|_| "berth-test".to_owned());
    format!("{run}-{:012x}", fastrand::u64(..1 << 48))
}

pub fn containers(instance: &str) -> Vec<String> {
    list(&["ps", "--all", "--no-trunc"], &format!("berth.instance={instance}"))
}

pub fn volumes(instance: &str) -> Vec<String> {
    list(&["volume", "ls"], &format!("berth.instance={instance}"))
}

/// Removes the containers, volumes and built images of a sandbox service that has stopped.
pub fn remove_instance(instance: &str) {
    // The engine may still be finishing a create or a remove that the service began.
    for _ in 0..20 {
        let (containers, volumes) = (containers(instance), volumes(instance));
        if containers.is_empty() && volumes.is_empty() {
            break;
        }
        remove(&["rm", "--force", "--volumes"], containers);
        remove(&["volume", "rm"], volumes);
    }
    remove(&["rmi", "--force"], list(&["images"], &format!("berth.built-by={instance}")));
}

fn list(what: &[&str], label: &str) -> Vec<String> {
    let filter = format!("label={label}");
    docker(&[what, &["--quiet", "--filter", &filter]].concat()).lines().map(Into::into).collect()
}

fn remove(how: &[&str], ids: Vec<String>) {
    if !ids.is_empty() {
        // This fails for one that is already being removed.
        let _ = Command::new("docker").args(how).args(ids).output();
    }
}
