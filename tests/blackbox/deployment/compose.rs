//! Tests the Compose stack. It is built from the real Dockerfile, with local substitutes for the
//! images that it would pull.

use std::{fmt::Display, io::Write, net::IpAddr, os::unix::fs::MetadataExt, process::Command};

use berth_api::v1::{ListSessionsRequest, session_service_client::SessionServiceClient};
use berth_shared::client::{Connector, Credentials};
use berth_tests::{
    Port, binary, docker, docker_socket, eventually, isolated, remove_instance, repository, run,
    unique_name,
};
use tempfile::NamedTempFile;
use tonic::Code;

use super::vault::run_with_a_vault;
use crate::one_task::OneTask;

struct Stack {
    name: String,
    port: Port,
    env_file: NamedTempFile,
}

impl Stack {
    fn build() -> Self {
        let env_file = NamedTempFile::new().unwrap();
        let stack = Self { name: unique_name(), port: Port::reserve(), env_file };
        let (name, socket) = (&stack.name, docker_socket());
        stack.set([
            ("BUILD_IMAGE", format!("{name}-build")),
            ("RUNTIME_IMAGE", format!("{name}-runtime")),
            ("POSTGRES_IMAGE", format!("{name}-postgres")),
            ("POSTGRES_PASSWORD", "database-password".into()),
            ("BERTH_SANDBOX_TOKEN", "sandbox-token".into()),
            ("BERTH_VAULT_KEY", "YSBrZXkgZm9yIHRlc3RzIGFuZCBub3RoaW5nIGVsc2U=".into()),
            ("BERTH_INSTANCE", name.clone()),
            ("BERTH_PORT", stack.port.number().to_string()),
            ("DOCKER_GID", std::fs::metadata(&socket).unwrap().gid().to_string()),
            ("DOCKER_SOCKET", socket),
        ]);
        let mut stand_ins = isolated(repository().join("tests/images/stand-ins"));
        run(stand_ins.arg(name).arg(binary("berth").parent().unwrap()));
        // Compose cannot set limits on the container of a build step, so the step is run here first
        // and Compose finds it cached.
        let build = format!(
            "build --memory=256m --ulimit=nproc=512 --network=none --target=build --tag={name}-cache \
             --build-arg=BUILD_IMAGE={name}-build --build-arg=RUNTIME_IMAGE={name}-runtime \
             --file=deploy/Dockerfile ."
        );
        run(isolated("docker").args(build.split_whitespace()).current_dir(repository()));
        stack
    }

    fn compose(&self, arguments: &str) -> Command {
        let plugin = isolated("docker").args(["compose", "version"]).output().unwrap();
        let mut compose =
            isolated(if plugin.status.success() { "docker" } else { "docker-compose" });
        compose.args(plugin.status.success().then_some("compose"));
        compose.args(["--project-name", &self.name, "--env-file"]).arg(self.env_file.path());
        compose.args(arguments.split(' ')).current_dir(repository().join("deploy"));
        compose
    }

    fn set(&self, variables: impl IntoIterator<Item = (impl Display, String)>) {
        for (name, value) in variables {
            writeln!(&self.env_file, "{name}={value}").unwrap();
        }
    }

    /// This machine's address in the stack's own network.
    fn gateway(&self) -> IpAddr {
        let format = "--format={{(index .IPAM.Config 0).Gateway}}";
        docker(&["network", "inspect", format, &format!("{}_default", self.name)]).parse().unwrap()
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = self.compose("logs --no-color --tail=100").output().unwrap();
            eprintln!("{}", String::from_utf8_lossy(&logs.stdout));
        }
        let _ = self.compose("down --timeout=0 --volumes --rmi=local").output();
        remove_instance(&self.name);
        let images =
            ["cache", "build", "runtime", "postgres"].map(|i| format!("{}-{i}", self.name));
        let _ = isolated("docker").arg("rmi").args(images).output();
    }
}

#[tokio::test]
async fn the_stack_starts_as_non_root_requires_a_key_and_completes_a_task() {
    docker(&["image", "inspect", "berth-base"]);
    let stack = Stack::build();
    run(&mut stack.compose("up --detach postgres"));
    let task = OneTask::served_at(stack.gateway()).await;
    stack.set(task.variables());
    run(&mut stack.compose("up --detach"));

    let url = format!("http://{}", stack.port.address());
    let channel = |token| {
        let credentials = Credentials { token, ..Credentials::default() };
        Connector::new(&credentials).unwrap().channel(&url).unwrap()
    };
    eventually("a call with no key to be refused", async || {
        let mut sessions = SessionServiceClient::new(channel(None));
        let refusal = sessions.list_sessions(ListSessionsRequest::default()).await.unwrap_err();
        (refusal.code() == Code::Unauthenticated).then_some(())
    })
    .await;

    let key = run(&mut stack.compose("exec -T berth berth keys create --role admin"));
    run_with_a_vault(&task, channel(Some(key.clone()))).await;
    task.run_by(stack.compose(&format!("exec -T -e BERTH_API_KEY={key} berth berth"))).await;

    for service in ["berth", "sandbox"] {
        let container = run(&mut stack.compose(&format!("ps --quiet {service}")));
        let format = "--format={{.Config.User}} {{.RestartCount}}";
        assert_eq!(docker(&["inspect", format, &container]), "65532:65532 0", "{service}");
    }
}
