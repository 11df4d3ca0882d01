//! Periodic maintenance: saves, parks, expires and moves sessions, finishes pending deletes, and
//! quarantines sandboxes that no session claims. Sweeps on one replica never overlap.
//!
//! The sweeper changes no session itself. It puts a command in the session's inbox, and the driver
//! checks the condition again under its lease. A failed step does not stop the others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_api::sandbox::v1::{ListSandboxesRequest, ParkSandboxRequest, SandboxState};
use berth_api::v1::CheckpointRequested;
use berth_machine::{Command, IdleSince, Move};
use futures::TryFutureExt;
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::{Runtime, step};
use crate::clock;
use crate::fleet::{self, DEPLOYMENT_LABEL, Node};
use crate::ids::{self, SessionKey, Tenant};
use crate::store::{Sweep, Ticket};

const MAX_BATCHES: usize = 200;
pub(super) const LISTING_PAGE: i32 = 1_000;
/// The first sweep comes early to finish what a crash interrupted, but after nodes are discovered.
const FIRST_SWEEP_DELAY: Duration = Duration::from_secs(2);

/// For each node and tenant, the page of sandboxes that the next sweep lists.
type PageTokens = HashMap<(String, Tenant), String>;

pub async fn run(runtime: &Arc<Runtime>) {
    let mut page_tokens = PageTokens::new();
    sleep(first_delay(runtime)).await;
    loop {
        let start = Instant::now();
        sweep(runtime, &mut page_tokens).await;
        metrics::histogram!("berth_sweep_seconds").record(start.elapsed());
        sleep(runtime.settings.sweep_interval).await;
    }
}

pub(super) fn first_delay(runtime: &Runtime) -> Duration {
    runtime.settings.sweep_interval.min(FIRST_SWEEP_DELAY)
}

async fn sweep(runtime: &Arc<Runtime>, page_tokens: &mut PageTokens) {
    let (now, nodes) = (clock::now(), runtime.fleet.up());
    let idle_since = |span| now.before(span);
    let mut sweeps = vec![
        Sweep::Save { now },
        Sweep::Expire { idle_since: idle_since(runtime.settings.idle_ttl) },
        Sweep::Park { idle_since: idle_since(runtime.settings.idle_timeout), node: None },
    ];
    let can_be_drained = |node: &&Node| {
        node.status.draining
            && runtime
                .fleet
                .has_migration_target(&node.status.instance, &node.status.snapshot_store_id)
    };
    sweeps.extend(
        nodes
            .iter()
            .filter(can_be_drained)
            .map(|node| Sweep::Move { node: node.status.instance.clone() }),
    );
    for sweep in sweeps {
        step::run(ask_sessions(runtime, &sweep, &nodes)).await;
    }
    step::run(finish_removals(runtime)).await;
    step::run(runtime.store.files().erase_expired()).await;
    step::run(runtime.store.attempts().forget_old()).await;
    for node in &nodes {
        for tenant in node.tenants() {
            let key = (node.status.instance.clone(), tenant.clone());
            let page_token = page_tokens.entry(key).or_default();
            let quarantine = quarantine_unclaimed(runtime, node.clone(), tenant, page_token);
            step::run_with_timeout(quarantine).await;
        }
    }
    page_tokens.retain(|_, page_token| !page_token.is_empty());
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
        let mut batch = runtime
            .store
            .sweeps()
            .candidates(sweep, last.as_ref(), runtime.settings.sweep_batch)
            .await?;
        let asked = batch
            .iter()
            .filter(|candidate| is_reachable(&candidate.node))
            .map(|candidate| ask(runtime, &candidate.session, action, command.clone()));
        drop(timeout(step::TIMEOUT, join_all(asked)).await);
        let Some(candidate) = batch.pop() else { break };
        last = Some(candidate);
    }
    Ok(())
}

/// Waits for the session's driver to exit, so that only one batch is in memory at a time.
async fn ask(runtime: &Arc<Runtime>, session: &SessionKey, action: &'static str, command: Command) {
    metrics::counter!("berth_sweep_actions_total", "action" => action).increment(1);
    let ticket = Ticket::new(session, ids::generate(), &command);
    step::run(runtime.submit(ticket, command, None)).await;
    runtime.pool.idle(&session.id).await;
}

async fn finish_removals(runtime: &Runtime) -> anyhow::Result<()> {
    let mut after = String::new();
    for _ in 0..MAX_BATCHES {
        let batch =
            runtime.store.cleanup().pending_removals(&after, runtime.settings.sweep_batch).await?;
        let Some(last) = batch.last() else { break };
        after.clone_from(&last.name);
        runtime.remove(batch).await;
    }
    Ok(())
}

/// A placement is logged before its sandbox is created, so a sandbox that no session refers to is
/// no longer wanted. It is parked rather than deleted, in case it is the database that is wrong.
async fn quarantine_unclaimed(
    runtime: &Runtime,
    mut node: Node,
    tenant: Tenant,
    page_token: &mut String,
) -> anyhow::Result<()> {
    let labels = [(DEPLOYMENT_LABEL.into(), runtime.deployment.clone())].into();
    let listing = ListSandboxesRequest {
        page_size: LISTING_PAGE,
        page_token: std::mem::take(page_token),
        labels,
    };
    let page = node.client.list_sandboxes(fleet::request(&tenant, listing)).await?.into_inner();
    for sandbox in
        page.sandboxes.into_iter().filter(|sandbox| sandbox.state() != SandboxState::Quarantined)
    {
        if !runtime.store.cleanup().is_sandbox_claimed(&sandbox.sandbox_id).await? {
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
            let parked = node.client.park_sandbox(fleet::request(&tenant, park));
            step::run(parked.map_ok(drop)).await;
        }
    }
    *page_token = page.next_page_token;
    Ok(())
}
