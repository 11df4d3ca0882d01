//! Chooses the node for a new sandbox.

use std::time::Duration;

use berth_api::sandbox::v1::Node as NodeStatus;
use tokio::time::{Instant, timeout};

use super::{Fleet, View};

/// How long to wait when no service has ever answered, which is more often a mistake than a restart.
const FIRST_CONTACT: Duration = Duration::from_secs(15);

impl Fleet {
    /// The open node with the most room, among those that can read `store_id` if one is given.
    pub async fn place(&self, store_id: Option<&str>) -> Result<NodeStatus, String> {
        let patience = if self.view.borrow().nodes.is_empty() {
            FIRST_CONTACT.min(self.deadline)
        } else {
            self.deadline
        };
        let began = Instant::now();
        let chosen = timeout(patience, async {
            let mut changes = self.view.subscribe();
            loop {
                let mut choice = None;
                self.view.send_if_modified(|view| {
                    // What a refusal complains of may just have been mended.
                    let is_fresh = view.asked_at >= Some(began);
                    choice = view.choose(store_id).filter(|choice| choice.is_ok() || is_fresh);
                    false
                });
                match choice {
                    Some(choice) => return choice,
                    None => self.impatient.notify_one(),
                }
                drop(changes.changed().await);
            }
        });
        chosen.await.unwrap_or_else(|_| {
            let view = self.view.borrow();
            let storeless = view.up().filter(|node| node.status.snapshot_store_id.is_empty());
            let storeless = storeless.map(|node| format!("{} cannot reach its --snapshot-store", node.status.instance));
            let problems = view.problems.iter().cloned().chain(storeless).collect::<Vec<_>>().join("; ");
            let which = if store_id.is_some() { " that holds the session's checkpoint" } else { "" };
            Err(format!("no sandbox service{which} can be used; start `berth-sandbox serve`, or check --sandbox ({problems})"))
        })
    }

    /// A node that can read the snapshot store `store_id`, even if it takes no new sandboxes.
    pub async fn reader_of(&self, store_id: &str) -> Result<String, String> {
        let find = |view: &View| {
            let reader = view.up().find(|node| node.status.snapshot_store_id == store_id);
            reader.map(|node| node.status.instance.clone())
        };
        let mut changes = self.view.subscribe();
        let found = changes.wait_for(|view| find(view).is_some());
        drop(timeout(FIRST_CONTACT.min(self.deadline), found).await);
        find(&self.view.borrow())
            .ok_or_else(|| "no sandbox service that holds the checkpoint is answering".into())
    }
}

impl View {
    /// `None` if waiting may help.
    fn choose(&mut self, store_id: Option<&str>) -> Option<Result<NodeStatus, String>> {
        let mut nodes: Vec<_> = self.nodes.values_mut().collect();
        nodes.retain(|node| store_id.is_none_or(|id| node.status.snapshot_store_id == id));
        if nodes.iter().all(|node| node.down_since.is_none() && node.is_closed()) {
            let NodeStatus { instance, engine_error, .. } = &nodes.first()?.status;
            let why = if engine_error.is_empty() {
                "it is draining; run `berth-sandbox drain --undo`"
            } else {
                engine_error
            };
            return Some(Err(format!(
                "the sandbox service {instance:?} takes no new sandboxes: {why}"
            )));
        }
        let open = nodes.into_iter().filter(|node| node.down_since.is_none() && node.is_open());
        let best = &mut open.max_by(|a, b| room(&a.status).total_cmp(&room(&b.status)))?.status;
        // Counted now, so that a burst spreads out before the node reports again.
        best.reserved_memory_bytes +=
            best.reserved_memory_bytes / i64::from(best.running_sandboxes.max(1));
        best.running_sandboxes += 1;
        Some(Ok(best.clone()))
    }
}

/// The share that is free of whichever limit is nearest.
fn room(node: &NodeStatus) -> f64 {
    let free = |used: f64, max: f64| if max > 0.0 { 1.0 - used / max } else { 1.0 };
    let slots = free(node.running_sandboxes.into(), node.max_sandboxes.into());
    let memory = free(node.reserved_memory_bytes as f64, node.max_memory_bytes as f64);
    if node.disk_low { f64::MIN } else { slots.min(memory) }
}
