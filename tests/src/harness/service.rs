//! A running `berth serve` or `berth-sandbox serve`.

use std::{
    fmt::Display,
    net::SocketAddr,
    ops::{Deref, DerefMut},
    path::Path,
    time::Duration,
};

use berth_api::{
    sandbox::v1::sandbox_service_client::SandboxServiceClient,
    v1::session_service_client::SessionServiceClient,
};
use berth_shared::client::{Channel, Connector, Credentials};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{Launch, Process, docker};

/// It is also a [`Process`], which can be killed, frozen and asked for its log.
/// Dropping it removes all that the service left on the Docker engine.
pub struct Service {
    process: Process,
    launch: Launch,
}

impl Service {
    pub(super) async fn start(launch: Launch) -> Self {
        let mut service = Self { process: Process::spawn(&mut launch.command()), launch };
        service.wait_until_serving().await;
        service
    }

    /// Kills the service if it still runs, and starts it on the same ports and data.
    pub async fn restart(&mut self) {
        self.process.replace(&mut self.launch.command());
        self.wait_until_serving().await;
    }

    /// Changes a flag for the next restart.
    pub fn set_flag(&mut self, name: &str, value: impl Display) {
        self.launch.flags.insert(name.to_owned(), Some(value.to_string()));
    }

    /// Adds a flag with no value for the next restart.
    pub fn set_switch(&mut self, name: &str) {
        self.launch.flags.insert(name.to_owned(), None);
    }

    /// Changes a variable for the next restart.
    pub fn set_env(&mut self, name: &str, value: impl Display) {
        self.launch.variables.insert(name.to_owned(), value.to_string());
    }

    /// The value of a flag that the service was started with.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.launch.flags.get(name)?.as_deref()
    }

    /// The service's program with its variables, as `docker exec` or `kubectl exec` would run it.
    pub fn sibling(&self) -> std::process::Command {
        self.launch.without_arguments()
    }

    pub fn address(&self) -> SocketAddr {
        self.launch.port.address()
    }

    pub fn monitor_address(&self) -> SocketAddr {
        self.launch.monitor_port.address()
    }

    pub fn url(&self) -> String {
        let scheme = if self.flag("tls-cert").is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address())
    }

    /// A new connection.
    pub fn channel(&self) -> Channel {
        self.channel_as(&self.launch.credentials)
    }

    pub fn channel_as(&self, credentials: &Credentials) -> Channel {
        connect(&self.url(), credentials)
    }

    pub fn sandboxes(&self) -> SandboxServiceClient<Channel> {
        SandboxServiceClient::new(self.channel()).max_decoding_message_size(usize::MAX)
    }

    pub fn sessions(&self) -> SessionServiceClient<Channel> {
        SessionServiceClient::new(self.channel()).max_decoding_message_size(usize::MAX)
    }

    /// The sandbox service's `--data-dir`, or the directory of the orchestrator's SQLite file.
    pub fn data_dir(&self) -> &Path {
        self.launch.directory.path()
    }

    pub fn instance(&self) -> &str {
        self.flag("instance").expect("only a sandbox service has an instance name")
    }

    /// The ids of this instance's containers, running or not.
    pub fn containers(&self) -> Vec<String> {
        docker::containers(self.instance())
    }

    pub fn volumes(&self) -> Vec<String> {
        docker::volumes(self.instance())
    }

    /// The Prometheus page.
    pub async fn metrics(&self) -> String {
        let client = reqwest::Client::builder().no_proxy().build().expect("an HTTP client");
        let page = client.get(format!("http://{}/metrics", self.monitor_address())).send().await;
        page.expect("the metrics port answers").text().await.expect("the page is text")
    }

    /// What a probe sees for `service`, where "" is the whole server.
    pub async fn health(&self, service: &str) -> Option<ServingStatus> {
        health(self.monitor_address(), service).await
    }

    async fn wait_until_serving(&mut self) {
        let address = self.monitor_address();
        let serving = async || health(address, "").await == Some(ServingStatus::Serving);
        self.process.wait_until(serving).await;
    }
}

/// Asks as a Kubernetes probe does: plain gRPC with no credentials.
pub async fn health(address: SocketAddr, service: &str) -> Option<ServingStatus> {
    let mut client =
        HealthClient::new(connect(&format!("http://{address}"), &Credentials::default()));
    let check = client.check(HealthCheckRequest { service: service.to_owned() });
    let answer = tokio::time::timeout(Duration::from_secs(10), check).await.ok()?.ok()?;
    Some(answer.into_inner().status())
}

fn connect(url: &str, credentials: &Credentials) -> Channel {
    Connector::new(credentials).and_then(|connector| connector.channel(url)).expect("a channel")
}

impl Deref for Service {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Service {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.process.kill();
        if let Some(instance) = self.flag("instance") {
            docker::remove_instance(instance);
        }
    }
}
