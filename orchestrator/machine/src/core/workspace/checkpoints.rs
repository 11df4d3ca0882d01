//! Decides when the workspace's files are saved.
//!
//! A checkpoint follows each turn that used the sandbox and each change by a client, and comes before
//! the sandbox is parked or released. One that fails is retried with back-off until it succeeds.
//! Meanwhile the sandbox is kept, and no turn is reported as successful. [`super::progress`] adds
//! others in the middle of a turn.

use std::fmt;
use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Checkpoint, CheckpointFinished, CheckpointPurpose, CheckpointRequested, CheckpointStarted,
    Environment, ReleaseReason, StopReason, TurnStopping,
};

use super::{Phase, SandboxFault};
use crate::command::Rejection;
use crate::core::{Effect, EffectId, Events, State, Time, Work};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(300);
/// A completed turn waits for this many tries. It then ends unsuccessfully, so that its user can
/// fix the cause.
const TRIES_IN_TURN: u32 = 3;

/// How a checkpoint succeeded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Saved {
    /// The previous checkpoint already holds these files, so nothing was stored.
    pub unchanged: bool,
    pub added_bytes: i64,
    pub size_bytes: i64,
    /// The files that could not be read, each with the reason.
    pub left_out: Vec<String>,
    /// The sandbox's boot, if that began with a new container because the old one was removed.
    pub replacement_boot_id: String,
}

/// The status of a checkpoint that is needed in the middle of a turn.
pub enum Saving {
    /// These events start it; none if it is under way.
    Wait(Events),
    /// `None` for a session that has no files.
    Saved(Option<Checkpoint>),
    Failed,
}

pub fn request(purpose: CheckpointPurpose) -> Kind {
    Kind::CheckpointRequested(CheckpointRequested { purpose: purpose.into() })
}

/// A client or the sweeper asks for a checkpoint.
pub fn save(state: &State, purpose: CheckpointPurpose) -> Result<Events, Rejection> {
    if !state.is_at_rest() {
        return Err(Rejection::Busy);
    }
    let has_files = state.workspace.exists && !state.workspace.is_borrowed;
    Ok(Vec::from_iter(has_files.then(|| request(purpose))))
}

/// The sandbox is parked when this checkpoint succeeds, if it is still idle then.
pub fn save_and_park(state: &State) -> Events {
    let is_running = state.workspace.exists && state.workspace.awake;
    Vec::from_iter(is_running.then(|| request(CheckpointPurpose::Park)))
}

/// Starts the checkpoint that is due, or the retry of one that failed.
pub(super) fn start_due(state: &State, now: Time) -> Option<Events> {
    let files = &state.workspace.files;
    let is_due = files.due().is_some() || files.retry_at().is_some_and(|time| time <= now);
    if is_due && can_start(state) { start(state, now) } else { None }
}

pub fn retry_at(state: &State) -> Option<Time> {
    let time = state.workspace.files.retry_at()?;
    can_start(state).then_some(time)
}

fn can_start(state: &State) -> bool {
    !super::is_in_use(state)
        && state.workspace.files.in_flight().is_none()
        && !matches!(state.workspace.phase, Phase::Parking { .. })
}

fn start(state: &State, now: Time) -> Option<Events> {
    let workspace = &state.workspace;
    let purpose = match workspace.leaving {
        Some(_) => CheckpointPurpose::Release,
        None => workspace.files.due().unwrap_or_default(),
    };
    Some(vec![Kind::CheckpointStarted(CheckpointStarted {
        snapshot_id: state.unique_id(now),
        snapshot_store_id: workspace.location()?.snapshot_store_id,
        purpose: purpose.into(),
        step: 0,
    })])
}

/// `is_stale` says that another session may have changed the files.
pub fn save_now(state: &State, is_stale: bool) -> Saving {
    let files = &state.workspace.files;
    let is_writing = files.in_flight().is_some() || state.activity().writes_files;
    if is_writing || matches!(state.workspace.phase, Phase::Parking { .. }) {
        Saving::Wait(Vec::new())
    } else if files.is_saving() || is_stale {
        start(state, state.session.active_time).map_or(Saving::Failed, Saving::Wait)
    } else if files.have_failed() {
        Saving::Failed
    } else {
        Saving::Saved(files.last_checkpoint())
    }
}

/// What a stopping turn must still do about its files. No events while it waits. Only a completed turn
/// waits: any other ends at once, and its checkpoint finishes in the background.
pub fn before_turn_ends(state: &State, stopping: &TurnStopping) -> Option<Events> {
    let files = &state.workspace.files;
    let has_failed = files.have_failed() && !state.workspace.is_borrowed;
    let is_untried = has_failed && files.failures() == 0 && !files.is_saving();
    if files.were_read() || is_untried {
        return Some(vec![request(CheckpointPurpose::Unspecified)]);
    }
    let will_retry = files.is_saving() || files.retry_at().is_some();
    let awaits_retry = has_failed && will_retry && files.failures() < TRIES_IN_TURN;
    let is_completed = stopping.stop_reason() == StopReason::Completed;
    (is_completed && (files.is_awaited() || awaits_retry)).then(Vec::new)
}

pub fn pending(state: &State) -> Option<(EffectId, Effect)> {
    let files = &state.workspace.files;
    let in_flight = files.in_flight()?;
    let work = Work::Checkpoint {
        sandbox: state.workspace.location()?,
        snapshot_id: in_flight.snapshot_id.clone(),
        previous: files.last_checkpoint(),
        purpose: in_flight.purpose,
    };
    Some((in_flight.id, Effect::new(work)))
}

pub fn finished(state: &State, result: Result<Saved, SandboxFault>) -> Events {
    let workspace = &state.workspace;
    let Some(in_flight) = workspace.files.in_flight() else { return Vec::new() };
    let mut finished = CheckpointFinished {
        snapshot_id: in_flight.snapshot_id.clone(),
        purpose: in_flight.purpose.into(),
        ..Default::default()
    };
    let mut then = Vec::new();
    match result.map_err(|fault| workspace.classify(fault)) {
        Ok(saved) => {
            finished.unchanged = saved.unchanged;
            finished.added_bytes = saved.added_bytes;
            finished.size_bytes = saved.size_bytes;
            finished.left_out = saved.left_out;
            if !saved.unchanged {
                finished.replaced_snapshot_id =
                    workspace.files.replaceable_snapshot().unwrap_or_default().into();
            }
            if workspace.loss.is_new_boot(&saved.replacement_boot_id) {
                finished.replacement_boot_id = saved.replacement_boot_id;
                // The default user can write only temporary files outside the volumes.
                let Environment { user, workdir, .. } = &state.environment;
                let can_write = !user.is_empty() || !workdir.is_empty();
                finished.lost_changes = can_write && workspace.files.have_changed();
            }
            if in_flight.purpose == CheckpointPurpose::Park && can_park(state) {
                then = workspace.park();
            }
        }
        // A call in flight finds the loss itself, and reports it.
        Err(SandboxFault::Gone(error)) if !super::is_in_use(state) && !workspace.is_changing() => {
            finished.error = error;
            then.push(workspace.released(ReleaseReason::Abandoned));
        }
        Err(fault) => {
            finished.error = fault.into_message();
            if !workspace.is_borrowed && in_flight.purpose != CheckpointPurpose::Progress {
                finished.retry_after = backoff(workspace.files.failures()).try_into().ok();
            }
        }
    }
    [vec![Kind::CheckpointFinished(finished)], then].concat()
}

/// What a checkpoint did not save, for the turn's result.
#[derive(Clone, Debug, PartialEq)]
pub enum Shortfall {
    Failed(String),
    LeftOut(Vec<String>),
    ContainerLost,
}

impl Shortfall {
    pub fn of(finished: &CheckpointFinished) -> Option<Self> {
        if finished.purpose() == CheckpointPurpose::Progress {
            None
        } else if !finished.error.is_empty() {
            Some(Self::Failed(finished.error.clone()))
        } else if finished.lost_changes {
            Some(Self::ContainerLost)
        } else if !finished.left_out.is_empty() {
            Some(Self::LeftOut(finished.left_out.clone()))
        } else {
            None
        }
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Failed(error) => write!(out, "the turn's files were not saved: {error}"),
            Self::ContainerLost => out.write_str(
                "the sandbox's container was removed, so the turn's latest changes outside \
                 /workspace and /home/user are gone",
            ),
            Self::LeftOut(files) => {
                write!(out, "some files were not saved; move or remove them: {}", files.join("; "))
            }
        }
    }
}

fn can_park(state: &State) -> bool {
    let workspace = &state.workspace;
    state.is_at_rest()
        && workspace.holds.is_empty()
        && workspace.files.due().is_none()
        && workspace.leaving.is_none()
        && !workspace.is_changing()
}

fn backoff(earlier_failures: u32) -> Duration {
    FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(earlier_failures)).min(MAX_BACKOFF)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_five_minutes() {
        let waits = [0, 1, 2, 9, 10, u32::MAX].map(|failures| backoff(failures).as_secs_f64());
        assert_eq!(waits, [0.5, 1.0, 2.0, 256.0, 300.0, 300.0]);
    }
}
