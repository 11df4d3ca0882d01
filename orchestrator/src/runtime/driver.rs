//! The async shell around the machine's [`Driver`]: it supplies the store, the clock and the tasks,
//! and makes no decisions about the session.
//!
//! After a store error or a panic it drops the driver, backs off, and starts again from the log.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::Event;
use berth_machine::driver::{Batch, Driver, Recovery};
use berth_machine::{Meter, State};
use berth_shared::spec;
use futures::FutureExt;
use tokio::time::sleep;

use super::observe::Observer;
use super::pool::DriverStart;
use super::tasks::{Ended, Tasks};
use super::{Runtime, models};
use crate::clock;
use crate::ids::SessionId;
use crate::store::{self, Commit, Retention};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A session's checkpoints may add this many times its sandbox's disk to the snapshot store.
const CHECKPOINT_DISKS: i64 = 2;

/// Drives the session until it has no work for this replica, or the replica stops.
pub async fn run(runtime: Arc<Runtime>, id: SessionId, mut start: DriverStart) {
    let mut backoff = FIRST_BACKOFF;
    let mut recovery = Recovery::default();
    loop {
        start.wakeups.mark_unchanged();
        match AssertUnwindSafe(drive(&runtime, &id, &mut start, &mut recovery)).catch_unwind().await
        {
            Ok(Ok(())) => {
                if runtime.pool.retire(&id, &mut start) || runtime.stopping.is_cancelled() {
                    return;
                }
                continue;
            }
            Ok(Err(store::Error::Fenced)) => {
                metrics::counter!("berth_leases_lost_total").increment(1)
            }
            Ok(Err(error)) => tracing::warn!(session = %id, %error, "reloading the session"),
            Err(_panic) => recovery.panicked(),
        }
        sleep(backoff).await;
        backoff = MAX_BACKOFF.min(backoff * 2);
    }
}

/// Claims the session's lease, and drives the session until a commit releases it.
async fn drive(
    runtime: &Arc<Runtime>,
    id: &SessionId,
    start: &mut DriverStart,
    recovery: &mut Recovery,
) -> store::Result<()> {
    if runtime.stopping.is_cancelled() {
        return Ok(());
    }
    let Some(mut lease) = runtime.store.leases().claim(id, &runtime.replica).await? else {
        return Ok(());
    };
    let mut state = start
        .state
        .take()
        .unwrap_or_else(|| Box::new(State::new(&**id).with_cipher(runtime.keyring.masking())));
    runtime.store.log().replay(id, state.head(), |event| state.apply(event)).await?;

    let retention = retention(&state, runtime);
    let mut observer = Observer::new(&lease.session, &state);
    let mut meter = Meter::after(&state);
    let mut tasks = Tasks::default();
    let mut driver = Driver::resume(state, recovery, clock::now());
    loop {
        if runtime.stopping.is_cancelled() {
            driver.stop();
        }
        if driver.should_read_inbox() {
            start.wakeups.mark_unchanged();
            let commands = runtime.store.inbox().unread(&lease).await?;
            let lookup = models::for_commands(
                runtime,
                &lease,
                driver.state(),
                &commands,
                &mut start.wakeups,
            );
            let Some(found) = lookup.await? else { continue };
            driver.models_described(found, clock::now());
            driver.take_commands(commands, recovery, clock::now());
        }

        let commit = to_commit(driver.decide(recovery, clock::now()), &mut meter, retention);
        let events = commit.events.clone();
        let committed = runtime.store.log().commit(&mut lease, commit).await?;
        driver.committed(committed.has_commands, recovery);
        observer.committed(driver.state(), &events);
        runtime.remove_in_background(committed.removals);
        if committed.released {
            start.state = Some(driver.into_state());
            return Ok(());
        }

        let now = clock::now();
        for action in driver.task_actions(now) {
            tasks.apply(action, |assignment| {
                runtime.perform(&lease, driver.state(), assignment, observer.span())
            });
        }

        let alarm = driver.alarm().map(|time| time.since(now));
        tokio::select! {
            biased;
            ended = tasks.next() => match ended {
                Ended::Returned(id, result) => driver.task_ended(id, result, clock::now()),
                Ended::Panicked(id) => driver.task_panicked(id, clock::now()),
            },
            () = async {}, if driver.should_read_inbox() => {}
            _ = start.wakeups.changed() => driver.inbox_changed(),
            () = runtime.stopping.cancelled(), if !driver.is_stopping() => {}
            () = sleep(alarm.unwrap_or_default()), if alarm.is_some() => {
                // Models are looked up as the inbox is read, and a retry may be due.
                if !driver.state().models_to_describe([]).is_empty() {
                    driver.inbox_changed();
                }
            }
        }
    }
}

fn retention(state: &State, runtime: &Runtime) -> Retention {
    let resources = spec::resources(state.environment().resources).unwrap_or_default();
    let bytes = resources.disk_bytes.saturating_mul(CHECKPOINT_DISKS);
    Retention { count: runtime.settings.checkpoints_kept, bytes }
}

fn to_commit(batch: Batch, meter: &mut Meter, retention: Retention) -> Commit {
    Commit {
        spends: batch.events.iter().filter_map(|event| meter.read(event)).collect(),
        events: Arc::<[Event]>::from(batch.events),
        taken: batch.taken,
        summary: batch.summary,
        busy: batch.is_busy,
        hand_over: batch.hands_over,
        retention,
    }
}
