//! Sends one webhook's deliveries as they fall due, and decides when to try a failed one again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::POLL_INTERVAL;
use crate::clock;
use crate::effects::webhooks::TIMEOUT;
use crate::ids::WebhookId;
use crate::runtime::Runtime;
use crate::store;
use crate::store::webhooks::{Claim, StoredWebhook};

const MAX_IN_FLIGHT: usize = 8;
/// After this many failures in a row the receiver is taken to be down, and gets one attempt each
/// [`DOWN_PAUSE`] until one succeeds. Its backlog then costs the database next to nothing.
const DOWN_AFTER: usize = 16;
const DOWN_PAUSE: Duration = Duration::from_secs(1);
/// Covers an attempt and storing its result.
const CLAIM_FOR: Duration = TIMEOUT.saturating_add(Duration::from_secs(5));
/// The wait when another replica is in the middle of claiming what is due.
const CONTENDED_WAIT: Duration = Duration::from_millis(50);
const MAX_RETRY_WAIT: Duration = Duration::from_secs(3_600);

/// Returns once nothing is due before the next poll, which starts it again in time.
pub async fn run(
    runtime: &Arc<Runtime>,
    id: &WebhookId,
    wakes: &mut mpsc::Receiver<()>,
) -> store::Result<()> {
    let mut attempts = JoinSet::new();
    let mut failures = 0;
    loop {
        let limit = if failures < DOWN_AFTER { MAX_IN_FLIGHT } else { 1 };
        let wait = match start_due(runtime, id, limit, &mut attempts).await {
            Ok(wait) => wait,
            Err(error) => {
                // Dropping the attempts in flight would have them made twice.
                attempts.join_all().await;
                return Err(error);
            }
        };
        if attempts.is_empty() && wait > POLL_INTERVAL {
            return Ok(());
        }
        tokio::select! {
            Some(()) = wakes.recv() => {}
            () = sleep(wait.min(POLL_INTERVAL)) => {}
            Some(first) = attempts.join_next() => {
                let others = std::iter::from_fn(|| attempts.try_join_next());
                for is_delivered in std::iter::once(first).chain(others) {
                    failures = if matches!(is_delivered, Ok(true)) { 0 } else { failures + 1 };
                }
                if failures >= DOWN_AFTER {
                    sleep(DOWN_PAUSE).await;
                }
            }
        }
    }
}

/// Starts the attempts that are due, up to `limit` in flight. Returns when to look again.
async fn start_due(
    runtime: &Arc<Runtime>,
    id: &WebhookId,
    limit: usize,
    attempts: &mut JoinSet<bool>,
) -> store::Result<Duration> {
    let deliveries = runtime.store.webhooks().deliveries();
    while attempts.len() < limit {
        let Some((webhook, due)) = deliveries.next_due(id).await? else { break };
        let now = clock::now();
        if due > now {
            return Ok(due.since(now));
        }
        let claims = deliveries.claim(id, limit - attempts.len(), now, now + CLAIM_FOR).await?;
        if claims.is_empty() {
            return Ok(CONTENDED_WAIT);
        }
        let webhook = Arc::new(webhook);
        for claim in claims {
            attempts.spawn(attempt(runtime.clone(), webhook.clone(), claim));
        }
    }
    Ok(Duration::MAX)
}

/// Returns whether the receiver took the delivery.
async fn attempt(runtime: Arc<Runtime>, webhook: Arc<StoredWebhook>, claim: Claim) -> bool {
    let start = Instant::now();
    let posted = runtime.poster.post(&webhook, &claim).await;
    let outcome = if posted.is_ok() { "delivered" } else { "failed" };
    metrics::counter!("berth_webhook_attempts_total", "outcome" => outcome).increment(1);
    metrics::histogram!("berth_webhook_attempt_seconds").record(start.elapsed());

    let (deliveries, now) = (runtime.store.webhooks().deliveries(), clock::now());
    let stored = match &posted {
        Ok(()) => deliveries.mark_delivered(claim, now).await,
        Err(error) => {
            let (tenant, webhook_id) = (&*webhook.tenant, &webhook.name);
            tracing::debug!(tenant, webhook_id, %error, "an attempt at a delivery failed");
            let wait = retry_wait(claim.attempt).mul_f64(1.0 - fastrand::f64() / 5.0);
            deliveries.retry_at(claim, error.to_string(), now + wait).await
        }
    };
    if let Err(error) = stored {
        tracing::warn!(%error, "could not store an attempt's result; the delivery is sent again");
    }
    posted.is_ok()
}

/// The wait after a failed attempt, counted from 1.
fn retry_wait(attempt: i64) -> Duration {
    Duration::from_secs(1 << (attempt - 1).clamp(0, 31)).min(MAX_RETRY_WAIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_an_hour() {
        let waits = [1, 2, 3, 12, 13, 1_000].map(|attempt| retry_wait(attempt).as_secs());
        assert_eq!(waits, [1, 2, 4, 2_048, 3_600, 3_600]);
    }
}
