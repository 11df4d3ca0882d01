//! Tracks which sandbox services (nodes) are up, and makes calls that survive a restart of one.
//!
//! A node is identified by its instance name, so its address may change. It is reported as away
//! only after it has been unreachable for the whole deadline.

mod discovery;
mod error;
mod placement;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use berth_api::sandbox::v1::Node as NodeStatus;
use berth_api::sandbox::v1::sandbox_service_client::SandboxServiceClient;
use berth_shared::client::{Channel, Dialer};
use berth_shared::id::ClientId;
pub use berth_shared::reason;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tonic::{Request, Status};

use self::discovery::Address;
pub use self::discovery::Discovery;
pub use self::error::{Away, CallError, NoReader, PlacementError, Retry, is_transient};
use crate::ids::Tenant;

pub type Client = SandboxServiceClient<Channel>;

/// The label that marks a sandbox as this deployment's.
pub const DEPLOYMENT_LABEL: &str = "berth-deployment";

/// The node's deadline limits retries, rather than a count.
const BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(100)).without_max_times();
/// An attempt that lasted this long was working, so its failure restarts the deadline.
const HEALTHY_ATTEMPT: Duration = Duration::from_secs(30);

pub struct Fleet {
    view: watch::Sender<View>,
    /// Asks discovery to poll the nodes before its next interval.
    poll_soon: Notify,
    /// How long a node may be unreachable before its sessions give up on it.
    deadline: Duration,
}

#[derive(Default)]
struct View {
    nodes: BTreeMap<String, Node>,
    /// The error from each address that does not answer.
    problems: Vec<String>,
    /// For each node that has never answered this replica, when it was first needed.
    never_seen: BTreeMap<String, Instant>,
    /// When the last completed poll began. A node is only judged by a poll that began late enough.
    polled_at: Option<Instant>,
}

#[derive(Clone)]
pub struct Node {
    pub client: Client,
    pub status: NodeStatus,
    address: Arc<Address>,
    down_since: Option<Instant>,
}

/// Why one attempt at a call failed.
enum Failure {
    Status { status: Status, duration: Duration },
    NodeLost,
}

impl Fleet {
    pub fn new(deadline: Duration) -> Self {
        Self { view: watch::Sender::default(), poll_soon: Notify::new(), deadline }
    }

    /// The nodes that answered the last poll.
    pub fn up(&self) -> Vec<Node> {
        self.view.borrow().up().cloned().collect()
    }

    /// Completes when a node has next answered a poll, or failed to.
    pub async fn polled(&self) {
        drop(self.view.subscribe().changed().await);
    }

    /// Whether a session on `node` could move to another node that can read its checkpoints.
    pub fn has_migration_target(&self, node: &str, snapshot_store_id: &str) -> bool {
        let view = self.view.borrow();
        view.up().any(|other| {
            other.status.instance != node
                && other.is_open()
                && other.status.snapshot_store_id == snapshot_store_id
        })
    }

    /// Makes an idempotent call, and retries it until the node answers or its deadline passes.
    pub async fn call<T, F>(
        &self,
        node: &str,
        attempt: impl Fn(Client) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<T, Status>>,
    {
        self.call_with(Retry::Transient, node, attempt).await
    }

    /// Like [`Self::call`], with a choice of which failures to retry.
    pub async fn call_with<T, F>(
        &self,
        retry: Retry,
        node: &str,
        attempt: impl Fn(Client) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let call_once = || async {
            let reached = async {
                let client = self.reach(node).await;
                let began = Instant::now();
                let result = attempt(client).await;
                result.map_err(|status| Failure::Status { status, duration: began.elapsed() })
            };
            tokio::select! {
                biased;
                result = reached => result,
                () = self.lost(node) => Err(Failure::NodeLost),
            }
        };
        let mut failing_since = None;
        let should_retry = |failure: &Failure| match failure {
            Failure::Status { status, duration } if retry.applies_to(status) => {
                if *duration >= HEALTHY_ATTEMPT {
                    failing_since = None;
                }
                failing_since.get_or_insert_with(Instant::now).elapsed() <= self.deadline
            }
            _ => false,
        };
        let retrying = call_once.retry(BACKOFF).when(should_retry);
        let result = retrying.notify(|_, _| self.poll_soon.notify_one()).await;
        result.map_err(|failure| match failure {
            Failure::Status { status, .. } if retry.applies_to(&status) => {
                self.away(node, status.message().into())
            }
            Failure::Status { status, .. } => CallError::Refused(status),
            Failure::NodeLost => self.away(node, self.view.borrow().problems.join("; ")),
        })
    }

    /// Waits until the node is up.
    pub async fn reach(&self, node: &str) -> Client {
        let mut view = self.view.subscribe();
        loop {
            if let Some(node) =
                view.borrow_and_update().nodes.get(node).filter(|node| node.down_since.is_none())
            {
                return node.client.clone();
            }
            self.poll_soon.notify_one();
            drop(view.changed().await);
        }
    }

    /// Like [`Self::reach`], with a dedicated connection, for streams that move at a user's pace. A
    /// stalled stream holds part of its connection's flow-control window, so enough of them would
    /// block every other call on a shared one.
    pub async fn reach_alone(&self, node: &str) -> Client {
        let shared = self.reach(node).await;
        let address = self.view.borrow().nodes.get(node).map(|node| node.address.clone());
        // This does not fail in practice: the shared client was built the same way, and both dial
        // lazily.
        address.and_then(|address| address.connect().ok()).unwrap_or(shared)
    }

    /// Like [`Self::reach`], for calls that each need a connection that they can close.
    pub async fn dialer(&self, node: &str) -> Option<Dialer> {
        self.reach(node).await;
        let address = self.view.borrow().nodes.get(node)?.address.clone();
        address.dialer().ok()
    }

    /// Completes when a poll that began after the node's deadline still finds it down. Giving up on
    /// a node loses files, so a stall of this process alone must not be enough.
    async fn lost(&self, node: &str) {
        let began = Instant::now();
        let mut changes = self.view.subscribe();
        self.view.send_if_modified(|view| {
            if !view.nodes.contains_key(node) {
                view.never_seen.entry(node.into()).or_insert(began);
            }
            false
        });
        let is_lost = |view: &View| {
            let since = view
                .nodes
                .get(node)
                .map_or(view.never_seen.get(node).copied(), |node| node.down_since);
            since.is_some_and(|since| view.polled_at >= Some(began.max(since + self.deadline)))
        };
        drop(changes.wait_for(is_lost).await);
    }

    fn away(&self, node: &str, cause: String) -> CallError {
        CallError::Away(Away::PastDeadline { node: node.into(), deadline: self.deadline, cause })
    }
}

impl View {
    fn up(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().filter(|node| node.down_since.is_none())
    }
}

impl Node {
    /// The tenants that have sandboxes here. Names that are not valid ids cannot be ours.
    pub fn tenants(&self) -> impl Iterator<Item = Tenant> {
        let is_valid = |name: &&String| ClientId::parse("tenant", name).is_ok();
        self.status.tenants.iter().filter(is_valid).map(Tenant::from)
    }

    /// Whether it accepts new sandboxes, capacity allowing. A node that has not reached its
    /// snapshot store does not, since the log could not record where its checkpoints are.
    fn is_open(&self) -> bool {
        !self.is_closed() && !self.status.snapshot_store_id.is_empty()
    }

    fn is_closed(&self) -> bool {
        self.status.draining || !self.status.engine_error.is_empty()
    }
}

/// A request on behalf of `tenant`.
pub fn request<T>(tenant: &Tenant, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(
        berth_shared::TENANT_HEADER,
        tenant.parse().expect("tenants' names are ids, which fit in a header"),
    );
    request
}
