//! Sends webhooks' deliveries, and expires old ones.
//!
//! Each webhook with something to send has a task of its own ([`sender`]), and the tasks share no
//! queue or limit, so a slow receiver delays only itself. The replica that stores a delivery wakes
//! its own task. A slow poll finds the rest, such as those of a replica that crashed.

mod sender;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{self, error::TrySendError};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Runtime, step, sweeper};
use crate::clock;
use crate::ids::WebhookId;
use crate::store::webhooks::Deliveries;

const POLL_INTERVAL: Duration = Duration::from_secs(5);

pub async fn run(runtime: &Arc<Runtime>) {
    let deliveries = runtime.store.webhooks().deliveries();
    let sweep = async {
        sleep(sweeper::first_delay(runtime)).await;
        loop {
            step::run(expire(&deliveries)).await;
            sleep(runtime.settings.sweep_interval).await;
        }
    };
    tokio::join!(dispatch(runtime, &deliveries), poll(&deliveries), sweep);
}

/// Passes each wake-up to the webhook's task, and starts that task if it has none.
async fn dispatch(runtime: &Arc<Runtime>, deliveries: &Deliveries) {
    let mut wakers = HashMap::<WebhookId, mpsc::Sender<()>>::new();
    let mut tasks = JoinSet::new();
    loop {
        tokio::select! {
            webhooks = deliveries.wakeups().take() => for webhook in webhooks {
                let sent = wakers.get(&webhook).map(|waker| waker.try_send(()));
                if matches!(sent, None | Some(Err(TrySendError::Closed(())))) {
                    let (waker, mut wakes) = mpsc::channel(1);
                    wakers.insert(webhook.clone(), waker);
                    let runtime = runtime.clone();
                    tasks.spawn(async move {
                        if let Err(error) = sender::run(&runtime, &webhook, &mut wakes).await {
                            tracing::debug!(%error, "could not send a webhook's deliveries");
                        }
                        (webhook, wakes)
                    });
                }
            },
            Some(ended) = tasks.join_next() => if let Ok((webhook, wakes)) = ended {
                wakers.remove(&webhook);
                // It was woken as it ended.
                if !wakes.is_empty() {
                    deliveries.wakeups().add([webhook]);
                }
            },
        }
    }
}

async fn poll(deliveries: &Deliveries) {
    loop {
        match deliveries.webhooks_due(clock::now() + POLL_INTERVAL).await {
            Ok(webhooks) => deliveries.wakeups().add(webhooks),
            Err(error) => tracing::debug!(%error, "could not look for webhooks' deliveries"),
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn expire(deliveries: &Deliveries) -> anyhow::Result<()> {
    let now = clock::now();
    let given_up =
        [("expired", deliveries.expire(now).await?), ("backlog", deliveries.trim(now).await?)];
    for (reason, count) in given_up {
        metrics::counter!("berth_webhook_failures_total", "reason" => reason).increment(count);
        if count > 0 {
            tracing::warn!(count, reason, "gave up deliveries of webhooks");
        }
    }
    let pending = deliveries.count_all_pending().await?;
    metrics::gauge!("berth_webhook_pending_deliveries").set(pending as f64);
    Ok(())
}
