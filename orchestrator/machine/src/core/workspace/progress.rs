//! Saves a long turn's files as it goes, so that a lost node costs little of its work.
//!
//! Such a checkpoint starts between commands, while the model or a delegate is working, and nothing
//! waits for it. A command may therefore overlap it, so it never stands for a turn's files: the turn
//! still ends with a checkpoint of its own, which replaces it. One that fails only waits for the next.
//!
//! A session that has borrowed its sandbox asks the owner instead, which has no timer while it waits.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{CheckpointPurpose, CheckpointStarted};

use crate::core::model::Step;
use crate::core::{Events, State, Time};

/// Counted from the start of the turn, or from the end of the last checkpoint.
pub(super) const INTERVAL: Duration = Duration::from_secs(60);

/// `None` while one cannot start, or would hold nothing new.
pub fn due_at(state: &State) -> Option<Time> {
    let turn = state.turn.as_ref()?;
    let workspace = &state.workspace;
    let files = &workspace.files;
    let is_free = workspace.usable_boot(false).is_some()
        && !workspace.is_borrowed
        && turn.stopping.is_none()
        && files.in_flight().is_none()
        && !files.have_failed();
    if !is_free {
        return None;
    }
    let activity = state.activity();
    let is_between_commands =
        !turn.calls.use_sandbox() && !activity.writes_files && !activity.uses_sandbox;
    let has_work = matches!(turn.step, Step::InFlight { .. }) && files.may_have_changed();
    (is_between_commands && (has_work || files.is_progress_wanted()))
        .then(|| files.quiet_since() + INTERVAL)
}

pub fn start_due(state: &State, now: Time) -> Option<Events> {
    if due_at(state)? > now {
        return None;
    }
    Some(vec![Kind::CheckpointStarted(CheckpointStarted {
        snapshot_id: state.unique_id(now),
        snapshot_store_id: state.workspace.location()?.snapshot_store_id,
        purpose: CheckpointPurpose::Progress.into(),
        step: state.turn.as_ref()?.steps,
    })])
}
