//! Housekeeping, in one loop that never overlaps itself.
//!
//! The sweeper parks, expires and moves nothing by itself: it asks through each session's inbox,
//! and the session's driver checks again under its lease. A step that fails stops no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_api::sandbox::v1::{ListSandboxesRequest, ParkSandboxRequest, SandboxState};
use berth_api::v1::CheckpointRequested;
use berth_machine::{Command, IdleSince, Move};
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::Runtime;
use crate::clock;
use crate::fleet::{self, DEPLOYMENT_LABEL, Node};
use crate::ids::{self, SessionKey, Tenant};
use crate::store::{Sweep, Ticket};

/// How long one call or one batch may hold the sweep up.
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BATCHES: usize = 200;
const LISTING_PAGE: i32 = 1_000;

/// Where each listing of a node's sandboxes goes on in the next sweep.
type Bookmarks = HashMap<(String, Tenant), String>;

pub async fn run(runtime: &Arc<Runtime>) {
    tokio::join!(keep_sweeping(runtime), super::unclaimed::run(runtime));
}

async fn keep_sweeping(runtime: &Arc<Runtime>) {
    let mut bookmarks = Bookmarks::new();
    // The first sweep comes soon, to finish what a crash cut short, but after the nodes are known.
    let mut pause = runtime.settings.sweep_interval.min(Duration::from_secs(2));
    loop {
        sleep(pause).await;
        let start = Instant::now();
        sweep(runtime, &mut bookmarks).await;
        metrics::histogram!("berth_sweep_seconds").record(start.elapsed());
        pause = runtime.settings.sweep_interval;
    }
}

async fn sweep(runtime: &Arc<Runtime>, bookmarks: &mut Bookmarks) {
    let (now, nodes) = (clock::now(), runtime.fleet.up());
    let idle_since = |span| now.before(span);
    let mut sweeps = vec![
        Sweep::Save { now },
        Sweep::Expire { idle_since: idle_since(runtime.settings.idle_ttl) },
        Sweep::Park { idle_since: idle_since(runtime.settings.idle_timeout), node: None },
    ];
    let can_be_left = |node: &&Node| {
        node.status.draining
            && runtime.fleet.has_refuge(&node.status.instance, &node.status.snapshot_store_id)
    };
    sweeps.extend(
        nodes
            .iter()
            .filter(can_be_left)
            .map(|node| Sweep::Move { node: node.status.instance.clone() }),
    );
    for sweep in sweeps {
        report(ask_sessions(runtime, &sweep, &nodes).await);
    }
    report(finish_removals(runtime).await);
    for node in &nodes {
        for tenant in node
            .status
            .tenants
            .iter()
            .filter(|name| berth_shared::id::ClientId::parse("tenant", name).is_ok())
        {
            let bookmark =
                bookmarks.entry((node.status.instance.clone(), tenant.into())).or_default();
            let step = timeout(
                STEP_TIMEOUT,
                quarantine_unclaimed(runtime, node.clone(), tenant.into(), bookmark),
            );
            report(step.await.unwrap_or_else(|elapsed| Err(elapsed.into())));
        }
    }
    bookmarks.retain(|_, bookmark| !bookmark.is_empty());
}

async fn ask_sessions(runtime: &Arc<Runtime>, sweep: &Sweep, up: &[Node]) -> anyhow::Result<()> {
    let (action, command) = match sweep {
        Sweep::Park { idle_since, .. } => {
            ("park", Command::Park(IdleSince { micros: idle_since.0 }))
        }
        Sweep::Expire { idle_since } => {
            ("expire", Command::Expire(IdleSince { micros: idle_since.0 }))
        }
        Sweep::Save { .. } => ("save", Command::Save(CheckpointRequested::default())),
        Sweep::Move { node } => ("move", Command::Move(Move { node: node.clone() })),
    };
    let is_reachable = |node: &str| {
        matches!(sweep, Sweep::Expire { .. }) || up.iter().any(|up| up.status.instance == node)
    };
    let mut last = None;
    for _ in 0..MAX_BATCHES {
        let mut batch =
            runtime.store.candidates(sweep, last.as_ref(), runtime.settings.sweep_batch).await?;
        let asked = batch
            .iter()
            .filter(|candidate| is_reachable(&candidate.node))
            .map(|candidate| ask(runtime, &candidate.session, action, command.clone()));
        drop(timeout(STEP_TIMEOUT, join_all(asked)).await);
        let Some(candidate) = batch.pop() else { break };
        last = Some(candidate);
    }
    Ok(())
}

/// Waits for the session to be done with it, so that only one batch is in memory at a time.
async fn ask(runtime: &Arc<Runtime>, session: &SessionKey, action: &'static str, command: Command) {
    metrics::counter!("berth_sweep_actions_total", "action" => action).increment(1);
    report(
        runtime
            .submit(Ticket::new(session, ids::mint(), &command), command, None)
            .await
            .map_err(Into::into),
    );
    runtime.pool.idle(&session.id).await;
}

async fn finish_removals(runtime: &Runtime) -> anyhow::Result<()> {
    let mut after = String::new();
    for _ in 0..MAX_BATCHES {
        let batch = runtime.store.removals(&after, runtime.settings.sweep_batch).await?;
        let Some(last) = batch.last() else { break };
        after.clone_from(&last.name);
        runtime.remove(batch).await;
    }
    Ok(())
}

/// A placement is logged before its sandbox is created, so one that no session names is no longer
/// wanted. Its files are still not deleted: the database may be the one that is wrong.
async fn quarantine_unclaimed(
    runtime: &Runtime,
    mut node: Node,
    tenant: Tenant,
    bookmark: &mut String,
) -> anyhow::Result<()> {
    let labels = [(DEPLOYMENT_LABEL.into(), runtime.deployment.clone())].into();
    let listing = ListSandboxesRequest {
        page_size: LISTING_PAGE,
        page_token: std::mem::take(bookmark),
        labels,
    };
    let page = node.client.list_sandboxes(fleet::request(&tenant, listing)).await?.into_inner();
    for sandbox in
        page.sandboxes.into_iter().filter(|sandbox| sandbox.state() != SandboxState::Quarantined)
    {
        if !runtime.store.is_sandbox_claimed(&sandbox.sandbox_id).await? {
            tracing::info!(
                node = node.status.instance,
                sandbox_id = sandbox.sandbox_id,
                "quarantining a sandbox that no session claims"
            );
            metrics::counter!("berth_sweep_actions_total", "action" => "quarantine").increment(1);
            let park = ParkSandboxRequest {
                sandbox_id: sandbox.sandbox_id,
                lease: None,
                quarantine: true,
            };
            report(
                node.client
                    .park_sandbox(fleet::request(&tenant, park))
                    .await
                    .map(drop)
                    .map_err(Into::into),
            );
        }
    }
    *bookmark = page.next_page_token;
    Ok(())
}

pub(super) fn report(result: anyhow::Result<()>) {
    if let Err(error) = result {
        metrics::counter!("berth_sweep_failures_total").increment(1);
        tracing::warn!(
            error = format!("{error:#}"),
            "a step of the sweep failed; the next sweep tries again"
        );
    }
}
