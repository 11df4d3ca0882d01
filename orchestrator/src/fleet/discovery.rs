//! Finds the sandbox services and polls their status. Every address of every `--sandbox` host is
//! asked for its instance name, so a DNS name with one record per service works like a list.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use berth_api::sandbox::v1::{GetNodeRequest, Node as NodeStatus};
use berth_shared::MAX_MESSAGE_BYTES;
use berth_shared::client::Connector;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{Client, Fleet, Node};

const INTERVAL: Duration = Duration::from_secs(1);
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
enum PollError {
    #[error("{url}: {error}")]
    Lookup { url: String, error: io::Error },
    #[error("{0:#}")]
    Connect(anyhow::Error),
    #[error("{url}: {}", root_cause(.status))]
    Failed { url: String, status: Box<tonic::Status> },
    #[error("{url}: no answer")]
    Timeout { url: String },
}

pub struct Discovery {
    connector: Connector,
    hosts: Vec<Host>,
}

struct Host {
    url: String,
    authority: String,
    clients: HashMap<SocketAddr, (Arc<Address>, Client)>,
}

/// How to reach one service.
pub struct Address {
    connector: Connector,
    url: String,
    socket: SocketAddr,
}

impl Address {
    pub fn connect(&self) -> anyhow::Result<Client> {
        let channel = self.connector.channel_via(&self.url, self.socket)?;
        Ok(Client::new(channel).max_decoding_message_size(4 * MAX_MESSAGE_BYTES))
    }

    pub fn dialer(&self) -> anyhow::Result<berth_shared::client::Dialer> {
        self.connector.dialer(&self.url, Some(self.socket))
    }
}

impl Discovery {
    pub fn new(connector: Connector, urls: &[String]) -> anyhow::Result<Self> {
        let mut hosts = Vec::new();
        for url in urls.iter().map(|url| url.trim()) {
            connector.channel(url)?;
            let parsed = url::Url::parse(url)?;
            let authority = format!(
                "{}:{}",
                parsed.host_str().unwrap_or_default(),
                parsed.port_or_known_default().unwrap_or_default()
            );
            hosts.push(Host { url: url.into(), authority, clients: HashMap::new() });
        }
        Ok(Self { connector, hosts })
    }

    pub async fn run(mut self, fleet: &Fleet) {
        loop {
            self.look(fleet).await;
            sleep(MIN_INTERVAL).await;
            drop(timeout(INTERVAL, fleet.poll_soon.notified()).await);
        }
    }

    /// Polls every address once, and returns a message for each host where none answered.
    pub async fn look(&mut self, fleet: &Fleet) -> Vec<String> {
        let began = Instant::now();
        let (mut answered, mut problems) = (Vec::new(), Vec::new());
        let polls = self.hosts.iter_mut().map(|host| host.poll(&self.connector, fleet));
        for (names, errors) in join_all(polls).await {
            // One answer is enough: `localhost` has two addresses, and a service listens on one.
            if names.is_empty() {
                problems.extend(errors.first().map(PollError::to_string));
            }
            answered.extend(names);
        }
        fleet.view.send_modify(|view| {
            for (name, node) in view.nodes.iter_mut().filter(|(name, _)| !answered.contains(name)) {
                node.down_since.get_or_insert_with(|| {
                    tracing::warn!(node = name, "a sandbox service is not answering");
                    Instant::now()
                });
            }
            view.problems.clone_from(&problems);
            view.polled_at = Some(began);
            metrics::gauge!("berth_sandbox_services_up").set(view.up().count() as f64);
        });
        problems
    }
}

impl Host {
    /// Returns the names of the nodes that answer, and the errors of the other addresses.
    async fn poll(
        &mut self,
        connector: &Connector,
        fleet: &Fleet,
    ) -> (Vec<String>, Vec<PollError>) {
        let mut errors = Vec::from_iter(self.resolve(connector).await.err());
        let mut names = Vec::new();
        let clients = self.clients.values().cloned();
        for answer in
            join_all(clients.map(|(address, client)| poll_node(fleet, address, client))).await
        {
            match answer {
                Ok(name) => names.push(name),
                Err(error) => errors.push(error),
            }
        }
        (names, errors)
    }

    /// Keeps the old addresses if the lookup fails, since the nodes may be up while DNS is down.
    async fn resolve(&mut self, connector: &Connector) -> Result<(), PollError> {
        let lookup = timeout(ANSWER_TIMEOUT, tokio::net::lookup_host(&self.authority)).await;
        let addresses = lookup
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .map_err(|error| PollError::Lookup { url: self.url.clone(), error })?;
        let mut clients = HashMap::new();
        for socket in addresses {
            let known = match self.clients.get(&socket) {
                Some(known) => known.clone(),
                None => {
                    let address =
                        Address { connector: connector.clone(), url: self.url.clone(), socket };
                    let client = address.connect().map_err(PollError::Connect)?;
                    (Arc::new(address), client)
                }
            };
            clients.insert(socket, known);
        }
        self.clients = clients;
        Ok(())
    }
}

/// Records an answer at once, so that one silent node does not delay the others.
async fn poll_node(
    fleet: &Fleet,
    address: Arc<Address>,
    mut client: Client,
) -> Result<String, PollError> {
    let url = address.url.clone();
    let status: NodeStatus = match timeout(ANSWER_TIMEOUT, client.get_node(GetNodeRequest {})).await
    {
        Ok(Ok(response)) => response.into_inner().node.unwrap_or_default(),
        Ok(Err(status)) => return Err(PollError::Failed { url, status: status.into() }),
        Err(_) => return Err(PollError::Timeout { url }),
    };
    let name = status.instance.clone();
    fleet.view.send_modify(|view| {
        drop(view.nodes.insert(name.clone(), Node { client, status, address, down_since: None }))
    });
    Ok(name)
}

/// A transport error's own text is only "transport error". Its root cause says what happened.
fn root_cause(status: &tonic::Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    causes.last().map_or_else(|| status.message().into(), ToString::to_string)
}
