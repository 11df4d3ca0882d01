//! Frees capacity on a full node by parking an idle sandbox. The request goes through the session's
//! inbox, so its driver saves the files first and declines if the session has become busy.

use std::sync::Arc;
use std::time::Duration;

use berth_machine::{Command, IdleSince};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::{Runtime, SubmitError};
use crate::clock;
use crate::ids::{self, SessionKey};
use crate::store::{Sweep, Ticket};

const MAX_CANDIDATES: usize = 16;
/// If a sandbox takes longer than this to save, the next candidate is asked too.
const CANDIDATE_WAIT: Duration = Duration::from_secs(5);
const PARK_TIMEOUT: Duration = Duration::from_secs(120);

/// Parks a sandbox on `node`, trying the longest idle first. False if none could be parked.
pub async fn free_capacity(runtime: &Arc<Runtime>, node: String) -> bool {
    let sweep = Sweep::Park { idle_since: clock::now(), node: Some(node) };
    let candidates = runtime.store.sweeps().candidates(&sweep, None, MAX_CANDIDATES).await;
    let mut candidates = candidates.unwrap_or_default().into_iter();
    let mut asked = FuturesUnordered::new();
    loop {
        if let Some(next) = candidates.next() {
            asked.push(timeout(PARK_TIMEOUT, ask_to_park(runtime, next.session)));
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

/// Waits until the session has handled the request, and returns whether its sandbox has stopped.
async fn ask_to_park(runtime: &Arc<Runtime>, session: SessionKey) -> Result<bool, SubmitError> {
    metrics::counter!("berth_sweep_actions_total", "action" => "make_room").increment(1);
    let sessions = runtime.store.sessions();
    let mut updates = runtime.store.bus().watch_session(&session.id, false);
    let park = Command::Park(IdleSince { micros: clock::now().0 });
    runtime.submit(Ticket::new(&session, ids::generate(), &park), park, None).await?;
    loop {
        let has_work = sessions.has_work(&session.id).await?;
        let sandbox = sessions.summary(&session.id).await?.sandbox;
        let has_stopped = sandbox.is_none_or(|sandbox| !sandbox.running);
        if has_stopped || !has_work {
            return Ok(has_stopped);
        }
        updates.next().await;
    }
}
