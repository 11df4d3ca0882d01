//! The sandbox services that this orchestrator uses: which are up, and calls that ride out a
//! restart of one. A node is known by its instance name, so its address may change.

mod discovery;
mod placement;

use std::collections::BTreeMap;
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use berth_api::sandbox::v1::Node as NodeStatus;
use berth_api::sandbox::v1::UploadRequest;
use berth_api::sandbox::v1::sandbox_service_client::SandboxServiceClient;
use berth_shared::client::Channel;
pub use berth_shared::reason;
use berth_shared::status;
use bytes::Bytes;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};
use tonic::{Code, Request, Status};

use self::discovery::Address;
pub use self::discovery::Discovery;
use crate::ids::Tenant;

pub type Client = SandboxServiceClient<Channel>;

/// The label that marks a sandbox as this deployment's.
pub const DEPLOYMENT_LABEL: &str = "berth-deployment";

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// An attempt that lasted this long was working, so its failure starts a new count.
const HEALTHY_ATTEMPT: Duration = Duration::from_secs(30);

pub struct Fleet {
    view: watch::Sender<View>,
    /// Asks discovery to look again soon.
    impatient: Notify,
    /// How long a node may be away before its sessions give it up.
    deadline: Duration,
}

#[derive(Default)]
struct View {
    nodes: BTreeMap<String, Node>,
    /// Why each address that does not answer does not.
    problems: Vec<String>,
    /// When each node that has never answered this replica was first wanted.
    unheard: BTreeMap<String, Instant>,
    /// When the last finished round of questions began. Bad news counts only if it is fresh.
    asked_at: Option<Instant>,
}

#[derive(Clone)]
pub struct Node {
    pub client: Client,
    pub status: NodeStatus,
    address: Arc<Address>,
    down_since: Option<Instant>,
}

#[derive(Debug)]
pub enum CallError {
    Refused(Status),
    /// The node stayed away past the deadline.
    Away(String),
}

impl Fleet {
    pub fn new(deadline: Duration) -> Self {
        Self { view: watch::Sender::default(), impatient: Notify::new(), deadline }
    }

    /// The nodes that answered when last asked.
    pub fn up(&self) -> Vec<Node> {
        self.view.borrow().up().cloned().collect()
    }

    /// Whether a session on `node` has somewhere else to go with its checkpoints.
    pub fn has_refuge(&self, node: &str, snapshot_store_id: &str) -> bool {
        let view = self.view.borrow();
        view.up().any(|other| {
            other.status.instance != node
                && other.is_open()
                && other.status.snapshot_store_id == snapshot_store_id
        })
    }

    /// Makes a call that is safe to repeat, and repeats it until the node answers or is lost.
    pub async fn call<T, F>(
        &self,
        node: &str,
        mut attempt: impl FnMut(Client) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let mut failing_since = None;
        loop {
            let mut began = Instant::now();
            let reached = async {
                let client = self.reach(node).await;
                began = Instant::now();
                attempt(client).await
            };
            let result = tokio::select! {
                biased;
                result = reached => result,
                () = self.lose(node) => return Err(self.away(node, None)),
            };
            match result {
                Err(status) if is_transient(&status) => {
                    let since = failing_since
                        .filter(|_| began.elapsed() < HEALTHY_ATTEMPT)
                        .unwrap_or_else(Instant::now);
                    if since.elapsed() > self.deadline {
                        return Err(self.away(node, Some(&status)));
                    }
                    failing_since = Some(since);
                    self.impatient.notify_one();
                    sleep(RETRY_PAUSE).await;
                }
                result => return result.map_err(CallError::Refused),
            }
        }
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
            self.impatient.notify_one();
            drop(view.changed().await);
        }
    }

    /// The same with a connection of its own, for streams that move at a user's pace. A stalled one
    /// keeps its share of its connection's window, so enough of them would stop every other call.
    pub async fn reach_alone(&self, node: &str) -> Client {
        let shared = self.reach(node).await;
        let address = self.view.borrow().nodes.get(node).map(|node| node.address.clone());
        // It cannot fail: the shared client was made in the same way, and neither dials before a call.
        address.and_then(|address| address.connect().ok()).unwrap_or(shared)
    }

    /// Waits until the node has been away for the whole deadline, and has then been asked again.
    /// Giving a node up loses files, so a pause of this process alone must not be enough.
    async fn lose(&self, node: &str) {
        let (began, mut changes) = (Instant::now(), self.view.subscribe());
        self.view.send_if_modified(|view| {
            if !view.nodes.contains_key(node) {
                view.unheard.entry(node.into()).or_insert(began);
            }
            false
        });
        let is_lost = |view: &View| {
            let since = view
                .nodes
                .get(node)
                .map_or(view.unheard.get(node).copied(), |node| node.down_since);
            since.is_some_and(|since| view.asked_at >= Some(began.max(since + self.deadline)))
        };
        drop(changes.wait_for(is_lost).await);
    }

    fn away(&self, node: &str, last: Option<&Status>) -> CallError {
        let cause = last.map_or_else(
            || self.view.borrow().problems.join("; "),
            |status| status.message().into(),
        );
        let deadline = humantime::format_duration(self.deadline);
        CallError::Away(format!(
            "the sandbox service {node:?} has been away for over {deadline}; start it and try again ({cause})"
        ))
    }
}

impl View {
    fn up(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().filter(|node| node.down_since.is_none())
    }
}

impl Node {
    /// Whether it takes new sandboxes, room allowing. Until it has reached its snapshot store,
    /// nobody could say where their checkpoints are.
    fn is_open(&self) -> bool {
        !self.is_closed() && !self.status.snapshot_store_id.is_empty()
    }

    fn is_closed(&self) -> bool {
        self.status.draining || !self.status.engine_error.is_empty()
    }
}

impl CallError {
    pub fn reason(&self) -> Option<String> {
        match self {
            Self::Refused(status) => status::reason(status),
            Self::Away(_) => None,
        }
    }

    /// Whether the node takes no new sandbox now, though another might.
    pub fn is_full_or_closed(&self) -> bool {
        matches!(self, Self::Refused(status) if status.code() == Code::ResourceExhausted)
            || matches!(
                self.reason().as_deref(),
                Some(reason::DRAINING | reason::ENGINE_UNAVAILABLE)
            )
    }

    pub fn message(&self) -> String {
        match self {
            Self::Refused(status) => status.message().into(),
            Self::Away(message) => message.clone(),
        }
    }
}

/// Whether the service did not answer, as opposed to answering no.
pub fn is_transient(status: &Status) -> bool {
    let is_answer = |reason: String| {
        [
            reason::DRAINING,
            reason::ENGINE_UNAVAILABLE,
            reason::OUTCOME_UNKNOWN,
            reason::SNAPSHOT_STORE_UNAVAILABLE,
        ]
        .contains(&reason.as_str())
    };
    status.source().is_some()
        || status::reason(status).as_deref() == Some(reason::TOO_MANY_CALLS)
        || (matches!(status.code(), Code::Unavailable | Code::Cancelled)
            && !status::reason(status).is_some_and(is_answer))
}

/// A request in the tenant's name.
pub fn request<T>(tenant: &Tenant, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(
        berth_shared::TENANT_HEADER,
        tenant.parse().expect("tenants' names are ids, which fit in a header"),
    );
    request
}

/// The messages that upload `data`.
pub fn upload_pieces(
    sandbox_id: &str,
    path: String,
    archive: bool,
    data: &Bytes,
) -> Vec<UploadRequest> {
    let first = UploadRequest { sandbox_id: sandbox_id.into(), path, archive, data: Bytes::new() };
    let piece = |piece| UploadRequest { data: data.slice_ref(piece), ..Default::default() };
    [first].into_iter().chain(data.chunks(1 << 20).map(piece)).collect()
}
