//! Starts the services, with a proxy on every connection from an orchestrator to another service.

use std::time::Duration;

use berth_api::v1::UpdateEnvironmentRequest;
use berth_api::v1::environment_service_client::EnvironmentServiceClient;
use berth_tests::{Launch, Postgres, Proxy, Service};
use tempfile::TempDir;

use crate::provider::Provider;

pub const REPLICAS: usize = 3;
pub const NODES: usize = 2;

pub struct Cluster {
    /// The orchestrators, then the sandbox services.
    pub services: Vec<Service>,
    /// For each orchestrator: to the database, then to each sandbox service.
    pub links: Vec<Proxy>,
    pub postgres: Postgres,
    pub provider: Provider,
    _snapshots: TempDir,
}

impl Cluster {
    pub async fn start(lease: Duration) -> Self {
        let snapshots = TempDir::new().expect("a temporary directory");
        let (postgres, provider) = (Postgres::start().await, Provider::start().await);
        let mut nodes = Vec::new();
        for _ in 0..NODES {
            let launch = Launch::sandbox().flag("snapshot-store", snapshots.path().display());
            nodes
                .push(launch.flag("sweep-interval", "2s").flag("orphan-grace", "2s").start().await);
        }
        let (mut services, mut links) = (Vec::new(), Vec::new());
        for _ in 0..REPLICAS {
            links.push(Proxy::to(postgres.address()).await);
            let database =
                format!("postgres://berth@{}/postgres", links[links.len() - 1].address());
            let mut urls = Vec::new();
            for node in &nodes {
                let link = Proxy::to(node.address()).await;
                urls.push(format!("http://{}", link.address()));
                links.push(link);
            }
            let launch = Launch::orchestrator_alone()
                .model(&provider.model)
                .flag("database", database)
                .flag("sandbox", urls.join(","))
                .flag("lease", format!("{}ms", lease.as_millis()))
                .flag("sweep-interval", "2s");
            services.push(launch.start().await);
        }
        for environment in crate::load::environments() {
            let request =
                UpdateEnvironmentRequest { environment: Some(environment), allow_missing: true };
            let mut client = EnvironmentServiceClient::new(services[0].channel());
            client.update_environment(request).await.expect("the environment is saved");
        }
        services.extend(nodes);
        Self { services, links, postgres, provider, _snapshots: snapshots }
    }

    pub fn replicas(&self) -> &[Service] {
        &self.services[..REPLICAS]
    }

    pub fn nodes(&self) -> &[Service] {
        &self.services[REPLICAS..]
    }
}
