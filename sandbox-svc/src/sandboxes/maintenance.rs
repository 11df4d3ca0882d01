//! The service's background jobs: the sweep, snapshot collection, the disk monitor, gauges and the
//! warm pools. The jobs run concurrently, and no job overlaps itself.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use metrics::gauge;
use tokio_util::sync::CancellationToken;

use super::disk;
use super::reconcile::{self, GracePeriods};
use super::{Parts, Sandboxes};
use crate::snapshots::{Baseline, Scope, SnapshotError};

const GAUGE_INTERVAL: Duration = Duration::from_secs(1);
const MIN_COLLECTION_INTERVAL: Duration = Duration::from_millis(250);
const STORE_RETRY_DELAY: Duration = Duration::from_secs(60);

pub struct Schedule {
    pub sweep_interval: Duration,
    pub grace_periods: GracePeriods,
    pub snapshot_grace: Duration,
}

pub async fn run(sandboxes: Arc<Sandboxes>, schedule: Schedule, stop: CancellationToken) {
    let sweeps =
        every(schedule.sweep_interval, || reconcile::sweep(&sandboxes, schedule.grace_periods));
    let grace = schedule.snapshot_grace;
    let collections =
        async { tokio::join!(collect_all(&sandboxes, grace), collect_deleted(&sandboxes)) };
    let gauges = every(GAUGE_INTERVAL, || async { update_gauges(&sandboxes) });
    let disk = disk::watch(&sandboxes, schedule.sweep_interval);
    // These jobs survive a crash at any point, so they can simply be dropped. The pools are
    // awaited, because they remove their spares first.
    let jobs = stop.run_until_cancelled(async { tokio::join!(sweeps, collections, gauges, disk) });
    tokio::join!(jobs, sandboxes.parts.pools.run(stop.clone()));
}

async fn every<F: Future<Output = ()>>(interval: Duration, job: impl Fn() -> F) {
    loop {
        job().await;
        tokio::time::sleep(interval).await;
    }
}

/// Scans the whole store for what this service was not told about: expired snapshots, and data left
/// by a crash.
async fn collect_all(sandboxes: &Sandboxes, grace: Duration) {
    let mut is_first_round = true;
    loop {
        let Some(tenants) = log_failure(sandboxes.parts.store.tenants().await) else {
            tokio::time::sleep(grace.min(STORE_RETRY_DELAY)).await;
            continue;
        };
        sandboxes.delete_leftover_layers(&tenants).await;
        for tenant in tenants {
            if is_first_round {
                sandboxes.delete_leftover_fork_snapshots(&tenant);
            }
            collect(sandboxes, &tenant, Scope::Everything).await;
        }
        is_first_round = false;
        tokio::time::sleep(grace).await;
    }
}

/// Frees the data of snapshots that were just deleted. Deletes that arrive during a pass or the
/// wait after it share the next pass.
async fn collect_deleted(sandboxes: &Sandboxes) {
    loop {
        let tenants = sandboxes.parts.store.tenants_with_backlog().await;
        let started = Instant::now();
        for tenant in tenants {
            collect(sandboxes, &tenant, Scope::Backlog).await;
        }
        tokio::time::sleep(started.elapsed().max(MIN_COLLECTION_INTERVAL)).await;
    }
}

async fn collect(sandboxes: &Sandboxes, tenant: &str, scope: Scope) {
    let store = &sandboxes.parts.store;
    if let Some(live) = log_failure(store.collect(tenant, scope, SystemTime::now()).await) {
        remove_baselines(sandboxes, tenant, live).await;
    }
}

/// Removes the baselines of deleted snapshots, since a baseline lists its snapshot's file names.
/// `live` has the nonces of the snapshots last seen.
async fn remove_baselines(sandboxes: &Sandboxes, tenant: &str, live: HashSet<String>) {
    let Parts { store, registry, .. } = &sandboxes.parts;
    let own = sandboxes.all().into_iter().filter(|sandbox| sandbox.key.tenant == tenant);
    let paths: Vec<_> = own.map(|sandbox| registry.baseline_path(sandbox.files)).collect();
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

fn log_failure<T>(result: Result<T, SnapshotError>) -> Option<T> {
    if let Err(error) = &result {
        tracing::warn!(%error, "cannot collect unused snapshots");
        metrics::counter!("berth_sandbox_snapshot_collection_failures_total").increment(1);
    }
    result.ok()
}

fn update_gauges(sandboxes: &Sandboxes) {
    let node = sandboxes.node();
    gauge!("berth_sandbox_sandboxes", "state" => "running").set(node.running_sandboxes);
    gauge!("berth_sandbox_sandboxes", "state" => "parked").set(node.parked_sandboxes);
    gauge!("berth_sandbox_max_sandboxes").set(node.max_sandboxes);
    gauge!("berth_sandbox_reserved_memory_bytes").set(node.reserved_memory_bytes as f64);
    gauge!("berth_sandbox_max_memory_bytes").set(node.max_memory_bytes as f64);
    gauge!("berth_sandbox_warm_containers").set(node.warm_containers);
    gauge!("berth_sandbox_warm_pools").set(sandboxes.parts.pools.count() as f64);
    gauge!("berth_sandbox_draining").set(u8::from(node.draining));
    if let Some(free) = sandboxes.parts.free_space.known() {
        gauge!("berth_sandbox_disk_free_bytes").set(free as f64);
    }
}
