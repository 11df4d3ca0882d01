//! Parks a session's sandbox, and has an idle one parked when a node is at capacity.

use std::sync::Arc;
use std::time::Duration;

use berth_api::sandbox::v1::{FileType, ListFilesRequest, ParkSandboxRequest};
use berth_machine::{Command, IdleSince, Location, Outcome};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::{Job, Runtime};
use crate::clock;
use crate::fleet::reason;
use crate::ids::{self, SessionKey};
use crate::store::{Sweep, Ticket};

/// Where a sandbox can write files that do not outlive its container.
const TEMPORARY_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
const MAX_NAMES: i32 = 50;
const LISTING_TIMEOUT: Duration = Duration::from_secs(5);

const MAX_CANDIDATES: usize = 16;
/// A sandbox that is slow to save is not waited for alone: the next is asked too.
const CANDIDATE_WAIT: Duration = Duration::from_secs(5);
const PARK_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn park(job: Job, sandbox: Location) -> Outcome {
    // Listing would wake a sandbox that an earlier driver has parked.
    let lost_paths = if job.is_first {
        timeout(LISTING_TIMEOUT, temporary_files(&job, &sandbox)).await.unwrap_or_default()
    } else {
        Vec::new()
    };
    let request = ParkSandboxRequest {
        sandbox_id: sandbox.sandbox_id,
        lease: job.lease(),
        quarantine: false,
    };
    let parked = job.call(&sandbox.node, request, |mut client, park| async move {
        client.park_sandbox(park).await
    });
    let confirmed = match parked.await {
        Err(error) if error.reason().as_deref() != Some(reason::SANDBOX_NOT_FOUND) => {
            tracing::warn!(error = error.message(), "could not park");
            false
        }
        _ => true,
    };
    Outcome::Parked { confirmed, lost_paths }
}

async fn temporary_files(job: &Job, sandbox: &Location) -> Vec<String> {
    let mut paths = Vec::new();
    for folder in TEMPORARY_FOLDERS {
        let request = ListFilesRequest {
            sandbox_id: sandbox.sandbox_id.clone(),
            path: folder.into(),
            page_size: MAX_NAMES,
            ..Default::default()
        };
        let listed = job.call(&sandbox.node, request, |mut client, list| async move {
            client.list_files(list).await
        });
        for file in listed.await.unwrap_or_default().files {
            let slash = if file.r#type() == FileType::Directory { "/" } else { "" };
            paths.push(file.path + slash);
        }
    }
    paths
}

impl Runtime {
    /// Has the longest-idle sandbox on `node` saved and parked. False if none could be.
    pub async fn make_room(self: &Arc<Self>, node: &str) -> bool {
        let sweep = Sweep::Park { idle_since: clock::now(), node: Some(node.into()) };
        let candidates = self.store.candidates(&sweep, None, MAX_CANDIDATES).await;
        let mut candidates = candidates.unwrap_or_default().into_iter();
        let mut asked = FuturesUnordered::new();
        loop {
            if let Some(next) = candidates.next() {
                asked.push(timeout(PARK_TIMEOUT, self.ask_to_park(next.session)));
            }
            tokio::select! {
                answer = asked.next() => match answer {
                    Some(Ok(Ok(true))) => return true,
                    Some(_) => {}
                    None => return false,
                },
                () = sleep(CANDIDATE_WAIT) => {}
            }
        }
    }

    /// Whether the session's sandbox has stopped, once the session has dealt with the request.
    async fn ask_to_park(self: &Arc<Self>, session: SessionKey) -> anyhow::Result<bool> {
        metrics::counter!("berth_sweep_actions_total", "action" => "make_room").increment(1);
        let mut updates = self.store.bus.watch_session(&session.id, false);
        let park = Command::Park(IdleSince { micros: clock::now().0 });
        self.submit(Ticket::new(&session, ids::mint(), &park), park, None).await?;
        loop {
            let has_work = self.store.has_work(&session.id).await?;
            let sandbox = self.store.summary(&session.id).await?.sandbox;
            let has_stopped = sandbox.is_none_or(|sandbox| !sandbox.running);
            if has_stopped || !has_work {
                return Ok(has_stopped);
            }
            updates.next().await;
        }
    }
}
