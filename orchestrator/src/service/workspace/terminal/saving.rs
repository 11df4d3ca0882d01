//! Has a session save its files while a terminal is in use, and once more when the client leaves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use berth_machine::{ChangeWorkspace, Command};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::super::hold::Workspace;
use crate::service::{Error, Result, Service, inbox};

const INTERVAL: Duration = Duration::from_secs(10);
/// A program that only prints, such as `top`, is saved less and less often, up to this.
const MAX_INTERVAL: Duration = Duration::from_secs(300);

/// What has happened in a terminal since its files were last saved.
#[derive(Default)]
pub struct Activity {
    has_input: AtomicBool,
    has_output: AtomicBool,
}

impl Activity {
    pub fn note_input(&self) {
        self.has_input.store(true, Ordering::Relaxed);
    }

    pub fn note_output(&self) {
        self.has_output.store(true, Ordering::Relaxed);
    }
}

/// Dropping it closes the workspace in the background.
pub struct Saver {
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<()>>,
}

impl Saver {
    pub fn start(service: Service, workspace: Workspace, activity: Arc<Activity>) -> Self {
        let (stop, mut stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let (mut typed_at, mut saved_at) = (Instant::now(), Instant::now());
            while timeout(INTERVAL, &mut stopped).await.is_err() {
                let has_input = activity.has_input.swap(false, Ordering::Relaxed);
                let is_due = saved_at.elapsed() >= (saved_at - typed_at).min(MAX_INTERVAL);
                if has_input {
                    typed_at = Instant::now();
                } else if !(is_due && activity.has_output.swap(false, Ordering::Relaxed)) {
                    continue;
                }
                saved_at = Instant::now();
                let sandbox_id = workspace.sandbox_id.clone();
                let change = ChangeWorkspace { sandbox_id, interim: true, ..Default::default() };
                let change = Command::ChangeWorkspace(change);
                if inbox::send(&service, &workspace.session, change).await.is_err() {
                    activity.note_input();
                }
            }
            workspace.close(Vec::new()).await
        });
        Self { stop, task }
    }

    /// Returns once the session has ended the hold.
    pub async fn close(self) -> Result<()> {
        drop(self.stop);
        self.task.await.map_err(Error::task_failed)?
    }
}
