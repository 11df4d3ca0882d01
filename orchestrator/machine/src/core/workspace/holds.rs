//! Holds: a client's command, transfer, terminal or forwarded connection keeps the sandbox from
//! being parked or released.
//!
//! The replica that serves one renews its hold. If that replica dies, the hold expires.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{CheckpointPurpose, WorkspaceChanged, WorkspaceHeld, WorkspaceReleased};

use super::checkpoints;
use crate::command::{ChangeWorkspace, HoldWorkspace, Rejection};
use crate::core::{Events, State, Time, time};

impl HoldWorkspace {
    /// Each renewal is an event, and a terminal may be open for days.
    pub fn lifetime(&self) -> Duration {
        Duration::from_secs(if self.is_long { 600 } else { 30 })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holds(BTreeMap<String, Hold>);

#[derive(Clone, Debug, PartialEq)]
struct Hold {
    expiry: Time,
    writes: bool,
}

impl Holds {
    pub fn apply(&mut self, kind: &Kind, time: Time) {
        match kind {
            Kind::WorkspaceHeld(held) => {
                let expiry = time + time::span(held.lifetime).unwrap_or_default();
                self.0.insert(held.hold_id.clone(), Hold { expiry, writes: held.writes });
            }
            Kind::WorkspaceReleased(released) => _ = self.0.remove(&released.hold_id),
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.0.values().map(|hold| hold.expiry).min()
    }

    pub fn release(&self, hold_id: &str) -> Events {
        if !self.0.contains_key(hold_id) {
            return Vec::new();
        }
        vec![Kind::WorkspaceReleased(WorkspaceReleased { hold_id: hold_id.into() })]
    }
}

pub fn hold(request: HoldWorkspace) -> Kind {
    let lifetime = request.lifetime().try_into().ok();
    Kind::WorkspaceHeld(WorkspaceHeld {
        hold_id: request.hold_id,
        writes: request.writes,
        lifetime,
    })
}

/// A write is refused while the files of a turn that has ended are being saved, or that checkpoint
/// could include it. One for parking or a release need not be exact, so a client overrides it.
pub fn open(state: &State, request: Option<HoldWorkspace>) -> Result<Events, Rejection> {
    use CheckpointPurpose::{Progress, Unspecified};
    let files = &state.workspace.files;
    let is_saving_turn = state.turn.is_none()
        && files.is_awaited()
        && files.in_flight().is_some_and(|it| matches!(it.purpose, Unspecified | Progress));
    if is_saving_turn && request.as_ref().is_some_and(|it| it.writes) {
        return Err(Rejection::Busy);
    }
    Ok(request.map(hold).into_iter().chain(state.workspace.open()).collect())
}

pub fn changed(state: &State, change: ChangeWorkspace) -> Result<Events, Rejection> {
    let ChangeWorkspace { sandbox_id, hold_id, uploaded_files, interim } = change;
    if state.workspace.placement().is_none_or(|placed| placed.sandbox_id != sandbox_id) {
        return Err(Rejection::SandboxReplaced);
    }
    if interim && (state.turn.is_some() || state.workspace.files.have_failed()) {
        // A terminal never stops changing files, so it must not make a turn wait, or hurry a retry.
        let is_working = state.turn.as_ref().is_some_and(|turn| turn.stopping.is_none());
        return Ok(Vec::from_iter(
            is_working.then(|| checkpoints::request(CheckpointPurpose::Progress)),
        ));
    }
    let changed = WorkspaceChanged { uploaded_files, interim, ..Default::default() };
    let mut events = vec![Kind::WorkspaceChanged(changed)];
    events.extend(state.workspace.holds.release(&hold_id));
    Ok(events)
}

/// Ends a hold that was not renewed. What it may have written is saved.
pub(super) fn expire(state: &State, now: Time) -> Option<Events> {
    let holds = &state.workspace.holds;
    let (hold_id, hold) = holds.0.iter().find(|(_, hold)| hold.expiry <= now)?;
    let mut events = holds.release(hold_id);
    if hold.writes && state.workspace.exists {
        events.push(Kind::WorkspaceChanged(WorkspaceChanged::default()));
    }
    Some(events)
}
