//! Finds this deployment's checkpoints that are missing from its database, such as those taken
//! after the backup that it was restored from.
//!
//! It may be the database that is wrong, so they are kept for a week, or until their session is
//! deleted. This loop is separate from the sweep because listing a large snapshot store is slow.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use berth_api::sandbox::v1::ListSnapshotsRequest;
use tokio::time::{sleep, timeout};

use super::sweeper::{LISTING_PAGE, first_delay};
use super::{Runtime, step};
use crate::clock;
use crate::fleet::{self, DEPLOYMENT_LABEL, Node};
use crate::ids::{self, Tenant};

const SEARCH_INTERVAL: Duration = Duration::from_secs(3600);
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

pub async fn run(runtime: &Runtime) {
    let mut searched = HashMap::<String, Instant>::new();
    // The first search comes early, to record a session's checkpoints before it can be deleted.
    sleep(first_delay(runtime)).await;
    loop {
        let nodes = runtime.fleet.up();
        for node in &nodes {
            let store_id = &node.status.snapshot_store_id;
            let is_due = searched.get(store_id).is_none_or(|last| last.elapsed() > SEARCH_INTERVAL);
            if is_due && !store_id.is_empty() {
                searched.insert(store_id.clone(), Instant::now());
                step::run(search_store(runtime, node, &nodes)).await;
            }
        }
        step::run(runtime.store.cleanup().discard_unclaimed(clock::now().before(KEPT_FOR))).await;
        sleep(runtime.settings.sweep_interval).await;
    }
}

async fn search_store(runtime: &Runtime, node: &Node, nodes: &[Node]) -> anyhow::Result<()> {
    let mut tenants = BTreeSet::from([Tenant::from(ids::DEFAULT)]);
    tenants.extend(runtime.store.tenants().list().await?.into_iter().map(|(tenant, _)| tenant));
    tenants.extend(nodes.iter().flat_map(Node::tenants));
    for tenant in tenants {
        step::run(search(runtime, node, &tenant)).await;
    }
    Ok(())
}

async fn search(runtime: &Runtime, node: &Node, tenant: &Tenant) -> anyhow::Result<()> {
    let (mut client, store_id) = (node.client.clone(), &node.status.snapshot_store_id);
    let mut listing = ListSnapshotsRequest {
        page_size: LISTING_PAGE,
        page_token: String::new(),
        labels: [(DEPLOYMENT_LABEL.into(), runtime.deployment.clone())].into(),
    };
    loop {
        let page = client.list_snapshots(fleet::request(tenant, listing.clone()));
        let page = timeout(step::TIMEOUT, page).await??.into_inner();
        for id in page.snapshots.iter().map(|snapshot| &snapshot.snapshot_id) {
            if let Some(session_id) = session_of(id) {
                runtime.store.cleanup().note_if_unclaimed(tenant, store_id, session_id, id).await?;
            }
        }
        if page.next_page_token.is_empty() {
            return Ok(());
        }
        listing.page_token = page.next_page_token;
    }
}

/// A checkpoint's id is `SESSION-SEQUENCE-TIME`. Other snapshots were made by the service's other
/// clients.
fn session_of(snapshot_id: &str) -> Option<&str> {
    let [session, sequence, time] = Vec::from_iter(snapshot_id.split('-'))[..] else { return None };
    let is_checkpoint = session.len() == 32
        && u128::from_str_radix(session, 16).is_ok()
        && sequence.parse::<u64>().is_ok()
        && u64::from_str_radix(time, 16).is_ok();
    is_checkpoint.then_some(session)
}
