//! When the sandbox's files are saved.
//!
//! A checkpoint follows each turn that used the sandbox and each client's change, and comes before
//! the sandbox is parked or given up. One that fails is retried with back-off until it holds, and
//! meanwhile the sandbox stays and no turn succeeds.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CheckpointFinished, CheckpointPurpose, CheckpointRequested, CheckpointStarted, ReleaseReason,
    StopReason, TurnStopping,
};

use super::Phase;
use crate::{Checkpoint, Effect, EffectId, Events, Rejection, SandboxFault, State, Time, Work};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(300);
/// A completed turn waits for this many tries. It then ends unsuccessfully, so that its user can
/// mend the cause.
const TRIES_IN_TURN: u32 = 3;

/// How a checkpoint succeeded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Saved {
    /// The previous checkpoint already holds these files, so nothing was stored.
    pub unchanged: bool,
    pub added_bytes: i64,
    /// The files that could not be read, each with the reason.
    pub left_out: Vec<String>,
}

/// How a checkpoint that is wanted in mid-turn stands.
pub enum Saving {
    /// These events take it, or none while it is under way.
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
    let has_files = state.sandbox.exists && !state.sandbox.is_borrowed;
    Ok(Vec::from_iter(has_files.then(|| request(purpose))))
}

/// The sandbox is parked when this checkpoint holds, if it is still idle then.
pub fn save_and_park(state: &State) -> Events {
    let is_running = state.sandbox.exists && state.sandbox.awake;
    Vec::from_iter(is_running.then(|| request(CheckpointPurpose::Park)))
}

/// Starts the checkpoint that is due, or the retry of one that failed.
pub fn tend(state: &State, now: Time) -> Option<Events> {
    let files = &state.sandbox.files;
    let is_due = files.due().is_some() || files.retry_at().is_some_and(|time| time <= now);
    if is_due && can_start(state) { start(state, now) } else { None }
}

pub fn retry_at(state: &State) -> Option<Time> {
    state.sandbox.files.retry_at().filter(|_| can_start(state))
}

fn can_start(state: &State) -> bool {
    !super::is_in_use(state)
        && state.sandbox.files.in_flight().is_none()
        && !matches!(state.sandbox.phase, Phase::Parking { .. })
}

fn start(state: &State, now: Time) -> Option<Events> {
    let sandbox = &state.sandbox;
    let purpose = match sandbox.leaving {
        Some(_) => CheckpointPurpose::Release,
        None => sandbox.files.due().unwrap_or_default(),
    };
    Some(vec![Kind::CheckpointStarted(CheckpointStarted {
        snapshot_id: state.mint(now),
        snapshot_store_id: sandbox.location()?.snapshot_store_id,
        purpose: purpose.into(),
    })])
}

/// `is_stale` says that another session may have changed the files.
pub fn save_now(state: &State, is_stale: bool) -> Saving {
    let files = &state.sandbox.files;
    let is_writing = files.in_flight().is_some() || state.deliveries.are_in_flight();
    if is_writing || matches!(state.sandbox.phase, Phase::Parking { .. }) {
        Saving::Wait(Vec::new())
    } else if files.is_saving() || is_stale {
        start(state, state.active_time).map_or(Saving::Failed, Saving::Wait)
    } else if files.have_failed() {
        Saving::Failed
    } else {
        Saving::Saved(files.last_checkpoint())
    }
}

/// What a stopping turn has yet to do about its files. Empty while it waits. Only a completed turn
/// waits: any other ends at once, and its checkpoint finishes in the background.
pub fn wind_up(state: &State, stopping: &TurnStopping) -> Option<Events> {
    let files = &state.sandbox.files;
    let has_failed = files.have_failed() && !state.sandbox.is_borrowed;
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
    let files = &state.sandbox.files;
    let in_flight = files.in_flight()?;
    let work = Work::Checkpoint {
        sandbox: state.sandbox.location()?,
        snapshot_id: in_flight.snapshot_id.clone(),
        previous: files.last_checkpoint(),
        purpose: in_flight.purpose,
    };
    Some((in_flight.id, work.into()))
}

pub fn finished(state: &State, result: Result<Saved, SandboxFault>) -> Events {
    let sandbox = &state.sandbox;
    let Some(in_flight) = sandbox.files.in_flight() else { return Vec::new() };
    let mut finished = CheckpointFinished {
        snapshot_id: in_flight.snapshot_id.clone(),
        purpose: in_flight.purpose.into(),
        ..Default::default()
    };
    let mut then = Vec::new();
    match result.map_err(|fault| sandbox.judge(fault)) {
        Ok(saved) => {
            finished.unchanged = saved.unchanged;
            finished.added_bytes = saved.added_bytes;
            finished.left_out = saved.left_out;
            if in_flight.purpose == CheckpointPurpose::Park && can_park(state) {
                then = sandbox.park();
            }
        }
        // A call in flight finds the loss itself, and settles with it.
        Err(SandboxFault::Gone(error)) if !super::is_in_use(state) && !sandbox.is_changing() => {
            finished.error = error;
            then.push(sandbox.released(ReleaseReason::Abandoned));
        }
        Err(fault) => {
            finished.error = fault.into_message();
            if !sandbox.is_borrowed {
                finished.retry_after = backoff(sandbox.files.failures()).try_into().ok();
            }
        }
    }
    [vec![Kind::CheckpointFinished(finished)], then].concat()
}

/// What a checkpoint did not save, for the turn's result.
pub fn shortfall(finished: &CheckpointFinished) -> Option<String> {
    if !finished.error.is_empty() {
        Some(format!("the turn's files were not saved: {}", finished.error))
    } else if !finished.left_out.is_empty() {
        Some(format!(
            "some files were not saved; move or remove them: {}",
            finished.left_out.join("; ")
        ))
    } else {
        None
    }
}

fn can_park(state: &State) -> bool {
    let sandbox = &state.sandbox;
    state.is_at_rest()
        && sandbox.holds.is_empty()
        && sandbox.files.due().is_none()
        && sandbox.leaving.is_none()
        && !sandbox.is_changing()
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
