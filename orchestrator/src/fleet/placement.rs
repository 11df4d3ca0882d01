//! Chooses the node for a new sandbox, or for reading a checkpoint.

use std::time::Duration;

use berth_api::sandbox::v1::Node as NodeStatus;
use tokio::time::{Instant, timeout};

use super::{Fleet, NoReader, PlacementError, View};

/// How long to wait if no node has ever answered. That is usually a configuration error, not a
/// restart.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(15);

impl Fleet {
    /// The open node with the most free capacity, among those that can read `store_id` if it is
    /// given.
    pub async fn place(&self, store_id: Option<&str>) -> Result<NodeStatus, PlacementError> {
        let limit = if self.view.borrow().nodes.is_empty() {
            FIRST_CONTACT_TIMEOUT.min(self.deadline)
        } else {
            self.deadline
        };
        let began = Instant::now();
        let chosen = timeout(limit, async {
            let mut changes = self.view.subscribe();
            loop {
                let mut choice = None;
                self.view.send_if_modified(|view| {
                    // The cause of an error may just have been fixed, so only a fresh poll can
                    // report one.
                    let is_fresh = view.polled_at >= Some(began);
                    choice = view.choose(store_id).filter(|choice| choice.is_ok() || is_fresh);
                    false
                });
                match choice {
                    Some(choice) => return choice,
                    None => self.poll_soon.notify_one(),
                }
                drop(changes.changed().await);
            }
        });
        chosen.await.unwrap_or_else(|_| {
            let view = self.view.borrow();
            let mut problems = view.problems.clone();
            for node in view.up().filter(|node| node.status.snapshot_store_id.is_empty()) {
                problems
                    .push(format!("{} cannot reach its --snapshot-store", node.status.instance));
            }
            Err(PlacementError::NoNode { needs_checkpoint: store_id.is_some(), problems })
        })
    }

    /// A node that can read the snapshot store `store_id`, even if it takes no new sandboxes.
    pub async fn reader_of(&self, store_id: &str) -> Result<String, NoReader> {
        let find = |view: &View| {
            let reader = view.up().find(|node| node.status.snapshot_store_id == store_id);
            reader.map(|node| node.status.instance.clone())
        };
        let mut changes = self.view.subscribe();
        let found = changes.wait_for(|view| find(view).is_some());
        drop(timeout(FIRST_CONTACT_TIMEOUT.min(self.deadline), found).await);
        find(&self.view.borrow()).ok_or(NoReader)
    }
}

impl View {
    /// `None` if waiting may help.
    fn choose(&mut self, store_id: Option<&str>) -> Option<Result<NodeStatus, PlacementError>> {
        let mut nodes: Vec<_> = self.nodes.values_mut().collect();
        nodes.retain(|node| store_id.is_none_or(|id| node.status.snapshot_store_id == id));
        if nodes.iter().all(|node| node.down_since.is_none() && node.is_closed()) {
            let NodeStatus { instance: node, engine_error, .. } = nodes.first()?.status.clone();
            return Some(Err(if engine_error.is_empty() {
                PlacementError::Draining { node }
            } else {
                PlacementError::EngineDown { node, engine_error }
            }));
        }
        let open = nodes.into_iter().filter(|node| node.down_since.is_none() && node.is_open());
        let best = &mut open
            .max_by(|a, b| free_capacity(&a.status).total_cmp(&free_capacity(&b.status)))?
            .status;
        // Count the sandbox now, so that a burst is spread out before the node next reports.
        best.reserved_memory_bytes +=
            best.reserved_memory_bytes / i64::from(best.running_sandboxes.max(1));
        best.running_sandboxes += 1;
        Some(Ok(best.clone()))
    }
}

/// The free fraction of whichever limit the node is closest to.
fn free_capacity(node: &NodeStatus) -> f64 {
    let free = |used: f64, max: f64| if max > 0.0 { 1.0 - used / max } else { 1.0 };
    let slots = free(node.running_sandboxes.into(), node.max_sandboxes.into());
    let memory = free(node.reserved_memory_bytes as f64, node.max_memory_bytes as f64);
    if node.disk_low { f64::MIN } else { slots.min(memory) }
}
