//! One session's driver: admit, decide, commit, then make the running tasks match `pending()`.
//!
//! Nothing is dispatched before its event is committed. After any failure the driver drops its
//! state and starts again from the log, as a successor would.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::Event;
use berth_api::v1::event::Kind;
use berth_machine::{Input, Rejection, State};
use berth_shared::spec;
use futures::FutureExt;
use tokio::time::sleep;

use super::Runtime;
use super::observe::Observer;
use super::pool::Seat;
use super::tasks::Tasks;
use crate::clock;
use crate::ids::SessionId;
use crate::store::{self, Commit, Lease, Retention, Taken};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A session's checkpoints may add this many times its sandbox's disk to the snapshot store.
const CHECKPOINT_DISKS: i64 = 2;

pub async fn run(runtime: Arc<Runtime>, id: SessionId, mut seat: Seat) {
    let mut backoff = FIRST_BACKOFF;
    let mut recovery = Recovery::default();
    loop {
        seat.doorbell.mark_unchanged();
        match AssertUnwindSafe(drive(&runtime, &id, &mut seat, &mut recovery)).catch_unwind().await
        {
            Ok(Ok(()))
                if runtime.pool.retire(&id, &mut seat) || runtime.stopping.is_cancelled() =>
            {
                return;
            }
            Ok(Ok(())) => continue,
            Ok(Err(store::Error::Fenced)) => {
                metrics::counter!("berth_leases_lost_total").increment(1)
            }
            Ok(Err(error)) => tracing::warn!(session = %id, %error, "reloading the session"),
            Err(_panic) => recovery.panicked = true,
        }
        sleep(backoff).await;
        backoff = MAX_BACKOFF.min(backoff * 2);
    }
}

/// What outlives a panic, so that its cause is not tried again.
#[derive(Default)]
struct Recovery {
    panicked: bool,
    /// The last command that was admitted and not committed.
    command: Option<i64>,
}

struct Driver<'a> {
    runtime: &'a Arc<Runtime>,
    lease: Lease,
    state: Box<State>,
    events: Vec<Event>,
    taken: Vec<Taken>,
}

/// Holds the session's lease until it has no more work, or the replica stops.
async fn drive(
    runtime: &Arc<Runtime>,
    id: &SessionId,
    seat: &mut Seat,
    recovery: &mut Recovery,
) -> store::Result<()> {
    if runtime.stopping.is_cancelled() {
        return Ok(());
    }
    let Some(lease) = runtime.store.claim(id, &runtime.replica).await? else { return Ok(()) };
    let mut state = seat
        .state
        .take()
        .unwrap_or_else(|| Box::new(State::new(&**id).with_cipher(runtime.keyring.masking())));
    runtime.store.replay(id, state.head(), |event| state.apply(event)).await?;

    let mut observer = Observer::new(&lease.session, &state);
    let mut tasks = Tasks::new(state.head());
    let mut driver = Driver { runtime, lease, state, events: Vec::new(), taken: Vec::new() };
    driver.admit(if recovery.panicked { Input::Panicked } else { Input::Resumed });
    let mut has_commands = true;
    loop {
        if has_commands && !runtime.stopping.is_cancelled() {
            seat.doorbell.mark_unchanged();
            driver.take_commands(recovery).await?;
        }
        // The aborted turn's end is committed before the next turn can panic too.
        let has_panicked = recovery.panicked;
        driver.decide(!has_panicked);
        let (events, committed) = driver.commit().await?;
        *recovery = Recovery::default();
        observer.committed(&driver.state, &events);
        runtime.remove_in_background(committed.removals);
        if committed.released {
            seat.state = Some(driver.state);
            return Ok(());
        }
        let stopping = runtime.stopping.is_cancelled();
        tasks.sync(driver.state.pending(), |job| {
            runtime.perform(&driver.lease, &driver.state, job, observer.span())
        });

        let alarm = driver.state.wake_at().map(|time| time.since(clock::now()));
        has_commands = (committed.has_commands || has_panicked) && !stopping;
        tokio::select! {
            biased;
            input = tasks.next() => drop(driver.admit(input)),
            () = async {}, if has_commands => {}
            _ = seat.doorbell.changed() => has_commands = true,
            () = runtime.stopping.cancelled(), if !stopping => {}
            () = sleep(alarm.unwrap_or_default()), if alarm.is_some() && !stopping => {}
        }
    }
}

impl Driver<'_> {
    fn admit(&mut self, input: Input) -> Option<Rejection> {
        let events = self.state.admit(input);
        events.map(|events| self.state.record(events, clock::now(), &mut self.events)).err()
    }

    /// A replica that is stopping still ends a turn, but starts no new step.
    fn decide(&mut self, may_start: bool) {
        let stopping = !may_start || self.runtime.stopping.is_cancelled();
        let starts_step = |kind: &Kind| {
            matches!(
                kind,
                Kind::TurnStarted(_) | Kind::ModelCallStarted(_) | Kind::ToolCallStarted(_)
            )
        };
        self.state.run(clock::now(), &mut self.events, |kind| !(stopping && starts_step(kind)));
    }

    async fn take_commands(&mut self, recovery: &mut Recovery) -> store::Result<()> {
        let culprit = recovery.command.filter(|_| recovery.panicked);
        for (position, command) in self.runtime.store.unread(&self.lease).await? {
            // Deciding in between lets an interrupt find the turn of the message before it.
            self.decide(!recovery.panicked);
            let (head, turn) = (self.state.head(), self.state.running_turn().unwrap_or(0));
            recovery.command = Some(position);
            let rejection = if culprit == Some(position) {
                Some(Rejection::Internal)
            } else {
                self.admit(Input::Command(command))
            };
            self.taken.push(Taken { position, head, turn, rejection });
            if culprit == Some(position) {
                break;
            }
        }
        Ok(())
    }

    fn retention(&self) -> Retention {
        let resources = spec::resources(self.state.environment().resources).unwrap_or_default();
        let bytes = resources.disk_bytes.saturating_mul(CHECKPOINT_DISKS);
        Retention { count: self.runtime.settings.checkpoints_kept, bytes }
    }

    async fn commit(&mut self) -> store::Result<(Arc<[Event]>, store::Committed)> {
        let hand_over = self.runtime.stopping.is_cancelled()
            && !self.state.pending().values().any(|effect| effect.work.is_worth_finishing());
        let events: Arc<[Event]> = std::mem::take(&mut self.events).into();
        let commit = Commit {
            events: events.clone(),
            taken: std::mem::take(&mut self.taken),
            summary: self.state.summary(),
            busy: self.state.is_busy(),
            hand_over,
            retention: self.retention(),
        };
        Ok((events, self.runtime.store.commit(&mut self.lease, commit).await?))
    }
}
