//! Has a session save its files while a terminal is in use, and once more when the client leaves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use berth_machine::{ChangeWorkspace, Command};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::super::hold::Workspace;
use crate::service::{Error, Result, Service, inbox};

const INTERVAL: Duration = Duration::from_secs(10);

/// Dropping it closes the workspace in the background.
pub struct Saver {
    is_active: Arc<AtomicBool>,
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<()>>,
}

impl Saver {
    pub fn start(service: Service, workspace: Workspace) -> Self {
        let is_active = Arc::new(AtomicBool::new(false));
        let was_active = is_active.clone();
        let (stop, mut stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            while timeout(INTERVAL, &mut stopped).await.is_err() {
                if !was_active.swap(false, Ordering::Relaxed) {
                    continue;
                }
                let sandbox_id = workspace.sandbox_id.clone();
                let change = ChangeWorkspace { sandbox_id, interim: true, ..Default::default() };
                let change = Command::ChangeWorkspace(change);
                if inbox::send(&service, &workspace.session, change).await.is_err() {
                    was_active.store(true, Ordering::Relaxed);
                }
            }
            workspace.close(Vec::new()).await
        });
        Self { is_active, stop, task }
    }

    pub fn note_activity(&self) {
        self.is_active.store(true, Ordering::Relaxed);
    }

    /// Returns once the session has ended the hold.
    pub async fn close(self) -> Result<()> {
        drop(self.stop);
        self.task.await.map_err(Error::task_failed)?
    }
}
