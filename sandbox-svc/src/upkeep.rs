//! What the service does with nobody asking. Each job runs beside the others and never overlaps itself.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use metrics::gauge;
use tokio_util::sync::CancellationToken;

use crate::disk;
use crate::reconcile::{self, Patience};
use crate::sandboxes::Sandboxes;

const GAUGE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Schedule {
    pub sweep_interval: Duration,
    pub patience: Patience,
    pub snapshot_grace: Duration,
}

pub async fn run(sandboxes: Arc<Sandboxes>, schedule: Schedule, stop: CancellationToken) {
    let sweeps = every(schedule.sweep_interval, || reconcile::sweep(&sandboxes, schedule.patience));
    let collections =
        every(schedule.snapshot_grace, || collect(&sandboxes, schedule.snapshot_grace));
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

async fn collect(sandboxes: &Sandboxes, grace: Duration) {
    if let Err(error) = sandboxes.parts.store.collect(SystemTime::now(), grace).await {
        tracing::warn!(%error, "cannot collect unused snapshots");
        metrics::counter!("berth_sandbox_snapshot_collection_failures_total").increment(1);
    }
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
