//! Renews this replica's leases, and finds sessions that have work but no driver. Notifications
//! only reduce latency: polling finds all work, including that of a crashed replica.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::Runtime;

const CLAIM_INTERVAL: Duration = Duration::from_millis(250);
const CLAIM_BATCH: usize = 200;

pub async fn heartbeat(runtime: &Runtime) {
    let lease = runtime.settings.lease;
    loop {
        let renewed =
            timeout(lease, runtime.store.leases().heartbeat(&runtime.replica, lease)).await;
        if matches!(renewed, Ok(Ok(()))) {
            sleep(lease / 3).await;
        } else {
            metrics::counter!("berth_lease_renewal_failures_total").increment(1);
            tracing::warn!(error = ?renewed, "could not renew the leases");
            sleep((lease / 10).max(CLAIM_INTERVAL)).await;
        }
    }
}

pub async fn run(runtime: &Arc<Runtime>) {
    let notifications = async {
        let mut notifications = runtime.store.bus().watch_work();
        loop {
            // The poll covers any notifications that were dropped.
            if let Ok(id) = notifications.recv().await {
                runtime.pool.notify(&id);
            }
        }
    };
    let poll = async {
        let mut ticks = interval(CLAIM_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            match runtime.store.leases().sessions_with_work(&runtime.replica, CLAIM_BATCH).await {
                Ok(ids) => ids.iter().for_each(|id| runtime.wake(id, None)),
                Err(error) => tracing::debug!(%error, "could not look for work"),
            }
        }
    };
    // A lease with no driver here would keep every other replica from running its session.
    let undriven = async {
        loop {
            sleep(runtime.settings.lease).await;
            let held = runtime.store.leases().held_by(&runtime.replica).await.unwrap_or_default();
            held.iter()
                .filter(|id| !runtime.pool.is_driven(id))
                .for_each(|id| runtime.wake(id, None));
        }
    };
    tokio::select! {
        () = undriven => {}
        () = notifications => {}
        () = poll => {}
    }
}
