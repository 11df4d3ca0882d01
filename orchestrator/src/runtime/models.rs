//! Looks up the models that a session is about to use.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;

use berth_api::v1::ModelFacts;
use berth_machine::{Command, State};
use berth_provider::{Providers, Wait};
use futures::{StreamExt, stream};
use tokio::sync::watch;

use super::Runtime;
use crate::store::{self, Lease};

const CONCURRENT_LOOKUPS: usize = 8;

/// The facts that a session should have before it takes these commands from its inbox.
///
/// A lookup can be slow, so it ends with `None` if an interrupt arrives or the replica stops.
pub(super) async fn for_commands(
    runtime: &Runtime,
    lease: &Lease,
    state: &State,
    commands: &[(i64, Command)],
    wakeups: &mut watch::Receiver<()>,
) -> store::Result<Option<BTreeMap<String, ModelFacts>>> {
    let names = state.models_to_describe(commands.iter().map(|(_, command)| command));
    let wait = if stop_work(commands) { Wait::Never } else { Wait::ForLoading };
    let mut lookup = pin!(describe(&runtime.providers, names, wait));
    loop {
        tokio::select! {
            biased;
            found = &mut lookup => return Ok(Some(found)),
            () = runtime.stopping.cancelled() => return Ok(None),
            Ok(()) = wakeups.changed() => {}
        }
        // Most wakeups are for these same commands. The next commit finds any others.
        if stop_work(&runtime.store.inbox().unread(lease).await?) {
            return Ok(None);
        }
    }
}

fn stop_work(commands: &[(i64, Command)]) -> bool {
    commands.iter().any(|(_, it)| matches!(it, Command::Interrupt(_) | Command::CancelCall(_)))
}

pub async fn describe(
    providers: &Providers,
    names: BTreeSet<String>,
    wait: Wait,
) -> BTreeMap<String, ModelFacts> {
    let lookups = stream::iter(names).map(|name: String| async move {
        let facts = providers.describe(&name, wait).await.facts;
        (name, facts.unwrap_or_default())
    });
    lookups.buffer_unordered(CONCURRENT_LOOKUPS).collect().await
}
