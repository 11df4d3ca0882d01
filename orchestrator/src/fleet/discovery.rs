//! Finds the sandbox services. Every address of every `--sandbox` host is asked who it is, so a
//! DNS name with one record for each service works like a list.

use std::collections::HashMap;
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
            drop(timeout(INTERVAL, fleet.impatient.notified()).await);
        }
    }

    /// Asks everyone once, and returns what went wrong.
    pub async fn look(&mut self, fleet: &Fleet) -> Vec<String> {
        let (began, mut answered, mut problems) = (Instant::now(), Vec::new(), Vec::new());
        for (names, errors) in
            join_all(self.hosts.iter_mut().map(|host| host.look(&self.connector, fleet))).await
        {
            // `localhost` has two addresses, and a service listens on one.
            problems.extend(errors.into_iter().take(names.is_empty().into()));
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
            view.asked_at = Some(began);
            metrics::gauge!("berth_sandbox_services_up").set(view.up().count() as f64);
        });
        problems
    }
}

impl Host {
    /// The names of the nodes that answer, and why the other addresses do not.
    async fn look(&mut self, connector: &Connector, fleet: &Fleet) -> (Vec<String>, Vec<String>) {
        let (mut names, mut errors) =
            (Vec::new(), Vec::from_iter(self.resolve(connector).await.err()));
        for answer in join_all(
            self.clients.values().cloned().map(|(address, client)| ask(fleet, address, client)),
        )
        .await
        {
            answer.map_or_else(|error| errors.push(error), |name| names.push(name));
        }
        (names, errors)
    }

    /// Keeps the old addresses if the lookup fails: an outage of DNS is not one of the nodes.
    async fn resolve(&mut self, connector: &Connector) -> Result<(), String> {
        let lookup = timeout(ANSWER_TIMEOUT, tokio::net::lookup_host(&self.authority)).await;
        let addresses = lookup
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .map_err(|error| format!("{}: {error}", self.url))?;
        let mut clients = HashMap::new();
        for socket in addresses {
            let known = match self.clients.get(&socket) {
                Some(known) => known.clone(),
                None => {
                    let address =
                        Address { connector: connector.clone(), url: self.url.clone(), socket };
                    let client = address.connect().map_err(|error| format!("{error:#}"))?;
                    (Arc::new(address), client)
                }
            };
            clients.insert(socket, known);
        }
        self.clients = clients;
        Ok(())
    }
}

/// Notes an answer at once, so that one silent node does not hold up the others.
async fn ask(fleet: &Fleet, address: Arc<Address>, mut client: Client) -> Result<String, String> {
    let url = &address.url;
    let status: NodeStatus = match timeout(ANSWER_TIMEOUT, client.get_node(GetNodeRequest {})).await
    {
        Ok(Ok(response)) => response.into_inner().node.unwrap_or_default(),
        Ok(Err(status)) => return Err(format!("{url}: {}", describe(&status))),
        Err(_) => return Err(format!("{url}: no answer")),
    };
    let name = status.instance.clone();
    fleet.view.send_modify(|view| {
        drop(view.nodes.insert(name.clone(), Node { client, status, address, down_since: None }))
    });
    Ok(name)
}

/// A transport error's own text is only "transport error"; its root says what happened.
fn describe(status: &tonic::Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    causes.last().map_or_else(|| status.message().into(), ToString::to_string)
}
