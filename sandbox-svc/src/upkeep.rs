//! What the service does with nobody asking. Each job runs beside the others and never overlaps itself.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use metrics::gauge;
use tokio_util::sync::CancellationToken;

use crate::disk;
use crate::reconcile::{self, Patience};
use crate::sandboxes::{Parts, Sandboxes};
use crate::snapshots::{Baseline, Scope, SnapshotError};

const GAUGE_INTERVAL: Duration = Duration::from_secs(1);
const COLLECTION_PAUSE: Duration = Duration::from_millis(250);
const STORE_RETRY_PAUSE: Duration = Duration::from_secs(60);

pub struct Schedule {
    pub sweep_interval: Duration,
    pub patience: Patience,
    pub snapshot_grace: Duration,
}

pub async fn run(sandboxes: Arc<Sandboxes>, schedule: Schedule, stop: CancellationToken) {
    let sweeps = every(schedule.sweep_interval, || reconcile::sweep(&sandboxes, schedule.patience));
    let grace = schedule.snapshot_grace;
    let collections =
        async { tokio::join!(collect_all(&sandboxes, grace), collect_deleted(&sandboxes)) };
    let gauges = every(GAUGE_INTERVAL, || async { report(&sandboxes) });
    let disk = disk::watch(&sandboxes, schedule.sweep_interval);
    // These may stop anywhere, as they must be able to in a crash. The pool tidies up first.
    let jobs = stop.run_until_cancelled(async { tokio::join!(sweeps, collections, gauges, disk) });
    tokio::join!(jobs, sandboxes.parts.pool.run(stop.clone()));
}

async fn every<F: Future<Output = ()>>(pause: Duration, job: impl Fn() -> F) {
    loop {
        job().await;
        tokio::time::sleep(pause).await;
    }
}

/// Finds what nobody told this service about: expired snapshots, and what a crash left.
async fn collect_all(sandboxes: &Sandboxes, grace: Duration) {
    let mut is_first_round = true;
    loop {
        let Some(tenants) = unless_failed(sandboxes.parts.store.tenants().await) else {
            tokio::time::sleep(grace.min(STORE_RETRY_PAUSE)).await;
            continue;
        };
        for tenant in tenants {
            if is_first_round {
                sandboxes.delete_left_fork_snapshots(&tenant);
            }
            collect(sandboxes, &tenant, Scope::Everything).await;
        }
        is_first_round = false;
        tokio::time::sleep(grace).await;
    }
}

/// Frees what was just deleted. The deletes that arrive during a pass or its pause share the next.
async fn collect_deleted(sandboxes: &Sandboxes) {
    loop {
        let tenants = sandboxes.parts.store.tenants_with_backlog().await;
        let started = Instant::now();
        for tenant in tenants {
            collect(sandboxes, &tenant, Scope::Backlog).await;
        }
        tokio::time::sleep(started.elapsed().max(COLLECTION_PAUSE)).await;
    }
}

async fn collect(sandboxes: &Sandboxes, tenant: &str, scope: Scope) {
    let store = &sandboxes.parts.store;
    if let Some(live) = unless_failed(store.collect(tenant, scope, SystemTime::now()).await) {
        remove_baselines(sandboxes, tenant, live).await;
    }
}

/// A baseline names its snapshot's files, so it goes with it. `live` has the nonces last seen.
async fn remove_baselines(sandboxes: &Sandboxes, tenant: &str, live: HashSet<String>) {
    let Parts { store, launcher, .. } = &sandboxes.parts;
    let own = sandboxes.all().into_iter().filter(|sandbox| sandbox.key.tenant == tenant);
    let paths: Vec<_> = own.map(|sandbox| launcher.registry.baseline_path(sandbox.files)).collect();
    let unseen = tokio::task::spawn_blocking(move || {
        let roots = paths.into_iter().filter_map(|path| Some((Baseline::peek(&path)?, path)));
        roots.filter(|(root, _)| !live.contains(&root.nonce)).collect::<Vec<_>>()
    });
    for (root, path) in unseen.await.unwrap_or_default() {
        if matches!(store.still_has(tenant, &root).await, Ok(false)) {
            let _ = tokio::fs::remove_file(path).await;
        }
    }
}

fn unless_failed<T>(result: Result<T, SnapshotError>) -> Option<T> {
    if let Err(error) = &result {
        tracing::warn!(%error, "cannot collect unused snapshots");
        metrics::counter!("berth_sandbox_snapshot_collection_failures_total").increment(1);
    }
    result.ok()
}

fn report(sandboxes: &Sandboxes) {
    let node = sandboxes.node();
    gauge!("berth_sandbox_sandboxes", "state" => "running").set(node.running_sandboxes);
    gauge!("berth_sandbox_sandboxes", "state" => "parked").set(node.parked_sandboxes);
    gauge!("berth_sandbox_max_sandboxes").set(node.max_sandboxes);
    gauge!("berth_sandbox_reserved_memory_bytes").set(node.reserved_memory_bytes as f64);
    gauge!("berth_sandbox_max_memory_bytes").set(node.max_memory_bytes as f64);
    gauge!("berth_sandbox_warm_containers").set(node.warm_containers);
    gauge!("berth_sandbox_warm_pools").set(sandboxes.parts.pool.shelf_count() as f64);
    gauge!("berth_sandbox_draining").set(u8::from(node.draining));
    if let Some(free) = sandboxes.parts.free_space.known() {
        gauge!("berth_sandbox_disk_free_bytes").set(free as f64);
    }
}
