//! The session's workspace: its files, and the sandbox that holds them.
//!
//! The sandbox is placed and started on first use, parked when idle, moved when its node drains, and
//! replaced from the last checkpoint when its node is lost. A placement is logged before the sandbox
//! is created, and a boot before anything runs on it. A released sandbox is never used again, which
//! fences it off if its node comes back.

pub mod checkpoints;
mod files;
pub mod holds;
mod loss;
mod progress;
#[cfg(test)]
mod tests;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CheckpointPurpose, ReleaseReason, SandboxFailed, SandboxMoving, SandboxParking, SandboxPlaced,
    SandboxReady, SandboxReleased, SandboxRequested, SandboxStopReason, SandboxStopped,
    SessionSandbox, StopReason,
};

use self::files::Files;
pub use self::files::Version;
use self::holds::Holds;
use self::loss::Loss;
use super::calls::job;
use super::turn::stop_running;
use super::{Effect, EffectId, Entry, Events, State, Time, Turn, Work};
use crate::command::{Rejection, SandboxStatus};

/// How many nodes in a row may refuse a new sandbox.
const MAX_PLACEMENTS: u32 = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    pub node: String,
    pub sandbox_id: String,
    pub snapshot_store_id: String,
}

/// One start of one sandbox.
#[derive(Clone, Debug, PartialEq)]
pub struct Boot {
    pub sandbox: Location,
    pub id: String,
}

/// What an effect found wrong with the sandbox.
#[derive(Clone, Debug, PartialEq)]
pub enum SandboxFault {
    /// It is on another boot. Its files are intact.
    Reset,
    /// Its node will not or cannot serve it, and another might.
    Gone(String),
    /// Unusable until the reported error is fixed.
    Broken(String),
}

impl SandboxFault {
    pub fn into_message(self) -> String {
        match self {
            Self::Gone(error) | Self::Broken(error) => error,
            Self::Reset => "the sandbox stopped unexpectedly; see the sandbox service's log".into(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workspace {
    phase: Phase,
    placement: Option<SandboxPlaced>,
    /// Whether this placement has ever been ready.
    exists: bool,
    /// Whether a container may be running, and so is worth parking.
    awake: bool,
    /// Whether it is to be released as soon as its files are saved.
    leaving: Option<Departure>,
    placements: u32,
    /// Whether it belongs to another session.
    is_borrowed: bool,
    loss: Loss,
    pub files: Files,
    pub holds: Holds,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Stopped,
    Starting(EffectId),
    Running {
        boot_id: String,
        /// The sequence of the event that first named this boot.
        since: i64,
    },
    Parking {
        id: EffectId,
        then_start: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Departure {
    Moving,
    Closing,
}

impl Workspace {
    pub(super) fn apply(&mut self, entry: Entry, turn: i32) {
        let Entry { kind, id, time, .. } = entry;
        self.loss.apply(kind, &self.files);
        self.files.apply(entry, turn, self.placement.as_ref());
        self.holds.apply(kind, time);
        if self.is_borrowed {
            self.files.leave_to_owner(entry);
        }
        match (kind, &mut self.phase) {
            (Kind::SessionForked(_), _) => {
                *self =
                    Self { loss: self.loss.clone(), files: self.files.clone(), ..Self::default() }
            }
            (Kind::SessionClosed(_), _) if self.is_borrowed => {}
            (Kind::SandboxRequested(_), Phase::Stopped)
            | (Kind::SandboxStopped(_), Phase::Parking { then_start: true, .. }) => {
                self.phase = Phase::Starting(id);
                self.awake = true;
            }
            (Kind::SandboxRequested(_), Phase::Parking { then_start, .. }) => *then_start = true,
            (Kind::SandboxPlaced(placed), _) => {
                self.phase = Phase::Starting(id);
                self.placement = Some(placed.clone());
                self.placements += 1;
            }
            (Kind::SandboxReady(ready), phase) => {
                if !matches!(phase, Phase::Running { boot_id, .. } if *boot_id == ready.boot_id) {
                    *phase = Phase::Running { boot_id: ready.boot_id.clone(), since: id.0 };
                }
                self.exists = true;
                self.placements = 0;
            }
            (Kind::SandboxFailed(_), _) => {
                self.phase = Phase::Stopped;
                self.placements = 0;
            }
            (Kind::SandboxParking(_), _) => self.phase = Phase::Parking { id, then_start: false },
            (Kind::SandboxStopped(stopped), _) => {
                self.phase = Phase::Stopped;
                self.awake = stopped.reason() != SandboxStopReason::Parked;
            }
            (Kind::SandboxMoving(_), _) => self.depart(Departure::Moving),
            (Kind::SessionClosed(_), Phase::Starting(_)) if self.placement.is_none() => {
                self.phase = Phase::Stopped
            }
            (Kind::SessionClosed(_), _) if self.placement.is_some() => {
                self.depart(Departure::Closing)
            }
            // A session that cannot move yet stays where it is, and the sweeper asks again.
            (Kind::CheckpointFinished(checkpoint), _) if !checkpoint.error.is_empty() => {
                self.stay()
            }
            (Kind::WorkspaceHeld(_), _) => self.stay(),
            (Kind::SandboxReleased(_), _) => {
                self.phase = Phase::Stopped;
                self.placement = None;
                self.leaving = None;
                self.exists = false;
                self.awake = false;
            }
            _ => {}
        }
    }

    /// Uses another session's sandbox. This session never parks, replaces or releases it.
    pub fn borrow(&mut self, placed: SandboxPlaced) {
        self.placement = Some(placed);
        self.exists = true;
        self.is_borrowed = true;
    }

    /// Notes that a session that borrows the sandbox may have woken it.
    pub fn note_woken(&mut self) {
        self.awake |= self.exists;
    }

    /// Saves even with no call since the last checkpoint: a background process may have written.
    fn depart(&mut self, departure: Departure) {
        self.leaving = Some(departure);
        if self.exists {
            self.files.request(CheckpointPurpose::Release);
        }
    }

    fn stay(&mut self) {
        self.leaving.take_if(|departure| *departure == Departure::Moving);
    }

    pub fn location(&self) -> Option<Location> {
        self.placement.as_ref().map(Location::from)
    }

    pub fn placement(&self) -> Option<&SandboxPlaced> {
        self.placement.as_ref()
    }

    pub fn is_borrowed(&self) -> bool {
        self.is_borrowed
    }

    /// Refuses while releasing the sandbox could lose a file.
    pub fn check_releasable(&self) -> Result<(), Rejection> {
        if !self.holds.is_empty() {
            return Err(Rejection::WorkspaceInUse);
        }
        if self.files.have_only_copy() {
            return Err(Rejection::Unsaved);
        }
        Ok(())
    }

    /// Releases a sandbox whose files are saved, for deletion.
    pub fn discard(&self) -> Result<Option<Kind>, Rejection> {
        self.check_releasable()?;
        if self.is_settling() {
            return Err(Rejection::Busy);
        }
        Ok(self.placement.as_ref().map(|_| self.released(ReleaseReason::Saved)))
    }

    /// Only its owner can replace a sandbox, so a borrowed one that is gone counts as broken.
    pub fn classify(&self, fault: SandboxFault) -> SandboxFault {
        match fault {
            SandboxFault::Gone(error) if self.is_borrowed => SandboxFault::Broken(error),
            fault => fault,
        }
    }

    pub fn summary(&self) -> Option<SessionSandbox> {
        if self.is_borrowed {
            return None;
        }
        let Location { node, sandbox_id, .. } = self.location()?;
        Some(SessionSandbox { node, sandbox_id, running: self.awake })
    }

    pub fn is_busy(&self) -> bool {
        self.is_settling() || self.files.retry_at().is_some()
    }

    /// Whether it is being started, stopped, saved or released.
    pub fn is_settling(&self) -> bool {
        self.is_in_transit() || self.files.is_saving()
    }

    /// Whether it is being started, stopped or released.
    pub fn is_in_transit(&self) -> bool {
        self.is_changing() || (self.leaving.is_some() && !self.files.have_failed())
    }

    pub fn boot(&self) -> Option<Boot> {
        Some(Boot { id: self.usable_boot(true)?.into(), sandbox: self.location()? })
    }

    /// The boot that a call may go to. A sandbox that is about to be released takes only work
    /// that `has_begun` there, and a turn's calls wait for the checkpoint of what came before the turn.
    pub fn usable_boot(&self, has_begun: bool) -> Option<&str> {
        let takes_work = self.leaving.is_none() && !self.files.is_catching_up();
        match &self.phase {
            Phase::Running { boot_id, .. } if has_begun || takes_work => Some(boot_id),
            _ => None,
        }
    }

    /// Asks for a running sandbox, unless it is already starting, stopping or being released.
    pub fn request(&self, has_begun: bool) -> Option<Events> {
        let may_start = has_begun || self.leaving.is_none();
        (self.phase == Phase::Stopped && may_start).then(|| vec![requested()])
    }

    /// `None` once the sandbox can take work. Until then, the events that start it, if any are due.
    pub fn await_running(&self, has_begun: bool) -> Option<Events> {
        let is_usable = self.usable_boot(has_begun).is_some();
        (!is_usable).then(|| self.request(has_begun).unwrap_or_default())
    }

    /// Every client's request is answered by a later `SandboxReady` or `SandboxFailed`.
    pub fn open(&self) -> Events {
        match &self.phase {
            Phase::Running { boot_id, .. } => {
                let ready = SandboxReady { boot_id: boot_id.clone(), ..Default::default() };
                vec![requested(), Kind::SandboxReady(ready)]
            }
            Phase::Stopped | Phase::Starting(_) | Phase::Parking { .. } => vec![requested()],
        }
    }

    pub fn park(&self) -> Events {
        if self.exists && self.awake {
            vec![Kind::SandboxParking(SandboxParking {})]
        } else {
            Vec::new()
        }
    }

    pub fn leave(&self, node: &str) -> Events {
        let is_there =
            self.exists && self.placement.as_ref().is_some_and(|placed| placed.node == node);
        if is_there && self.leaving.is_none() && self.holds.is_empty() {
            vec![Kind::SandboxMoving(SandboxMoving {})]
        } else {
            Vec::new()
        }
    }

    /// The losses that the model has not been told of, including any that `fault` implies.
    pub fn loss_notice(&self, fault: Option<&SandboxFault>) -> Option<String> {
        self.loss.notice(fault, &self.files)
    }

    /// Ends the effects in flight without waiting for their results.
    pub fn abandon(&self, error: &str) -> Events {
        match self.phase {
            Phase::Starting(_) => self.fail(error),
            Phase::Parking { .. } => parked(false, Vec::new()),
            Phase::Stopped | Phase::Running { .. } => Vec::new(),
        }
    }

    fn released(&self, reason: ReleaseReason) -> Kind {
        let SandboxPlaced { node, sandbox_id, .. } = self.placement.clone().unwrap_or_default();
        Kind::SandboxReleased(SandboxReleased { reason: reason.into(), node, sandbox_id })
    }

    fn is_changing(&self) -> bool {
        matches!(self.phase, Phase::Starting(_) | Phase::Parking { .. })
    }

    /// A placement that never worked is dropped, so that the next try chooses a node again.
    fn fail(&self, error: &str) -> Events {
        let unused = (self.placement.is_some() && !self.exists)
            .then(|| self.released(ReleaseReason::Abandoned));
        unused
            .into_iter()
            .chain([Kind::SandboxFailed(SandboxFailed { error: error.into() })])
            .collect()
    }
}

impl From<&SandboxPlaced> for Location {
    fn from(placed: &SandboxPlaced) -> Self {
        let SandboxPlaced { node, sandbox_id, snapshot_store_id, .. } = placed.clone();
        Self { node, sandbox_id, snapshot_store_id }
    }
}

/// Expires holds, saves the files and releases the sandbox, whenever no command is running.
pub(super) fn maintain(state: &State, now: Time) -> Option<Events> {
    holds::expire(state, now)
        .or_else(|| checkpoints::start_due(state, now))
        .or_else(|| progress::start_due(state, now))
        .or_else(|| release(state))
}

pub fn wake_at(state: &State) -> Option<Time> {
    let expiry = state.workspace.holds.next_expiry();
    [expiry, checkpoints::retry_at(state), progress::due_at(state)].into_iter().flatten().min()
}

fn release(state: &State) -> Option<Events> {
    let workspace = &state.workspace;
    let is_free = workspace.holds.is_empty() && !workspace.is_changing() && !is_in_use(state);
    (workspace.leaving.is_some() && workspace.files.are_saved() && is_free)
        .then(|| vec![workspace.released(ReleaseReason::Saved)])
}

/// Whether the turn has work in the sandbox, or may start some at any time.
fn is_in_use(state: &State) -> bool {
    let workspace = &state.workspace;
    let activity = state.activity();
    let Some(turn) = &state.turn else { return activity.uses_sandbox };
    let is_leaving = workspace.leaving.is_some();
    let may_start_calls =
        (!is_leaving && !workspace.files.is_catching_up()) || job::is_in_use(state, turn);
    activity.uses_sandbox
        || turn.calls.use_sandbox()
        || (activity.shares_sandbox && (activity.has_working_delegates || is_leaving))
        || (turn.stopping.is_none() && !turn.is_waiting(state) && may_start_calls)
}

pub fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    let workspace = &state.workspace;
    let change = match (&workspace.phase, &workspace.placement) {
        (Phase::Starting(id), None) => {
            Some((*id, Work::PlaceSandbox { checkpoint: workspace.files.last_checkpoint() }))
        }
        (Phase::Starting(id), Some(placed)) if workspace.exists => {
            Some((*id, Work::WakeSandbox(placed.into())))
        }
        (Phase::Starting(id), Some(placed)) => Some((*id, Work::CreateSandbox(placed.clone()))),
        (Phase::Parking { id, .. }, Some(placed)) if workspace.is_borrowed => {
            Some((*id, Work::LeaveSandbox(placed.into())))
        }
        (Phase::Parking { id, .. }, Some(placed)) => Some((*id, Work::ParkSandbox(placed.into()))),
        (Phase::Parking { .. } | Phase::Stopped | Phase::Running { .. }, _) => None,
    };
    change.map(|(id, work)| (id, Effect::new(work))).into_iter().chain(checkpoints::pending(state))
}

pub fn not_started(state: &State, fault: SandboxFault) -> Events {
    let error = match fault {
        SandboxFault::Gone(_) if state.session.closed.is_some() => {
            return vec![state.workspace.released(ReleaseReason::Abandoned)];
        }
        SandboxFault::Gone(_) if state.workspace.placements < MAX_PLACEMENTS => {
            return vec![state.workspace.released(ReleaseReason::Abandoned), requested()];
        }
        fault => fault.into_message(),
    };
    let mut events = state.workspace.fail(&error);
    let calls_wait = |turn: &Turn| !turn.calls.is_empty() && !turn.is_waiting(state);
    if state.turn.as_ref().is_some_and(calls_wait) || state.activity().needs_sandbox {
        events.extend(stop_running(state, StopReason::SandboxError, error));
    }
    events
}

/// The events that follow when a tool call finds a fault in the sandbox.
pub fn faulted(state: &State, fault: &SandboxFault) -> Events {
    match fault {
        SandboxFault::Reset => stopped(SandboxStopReason::Reset, Vec::new()),
        SandboxFault::Gone(_) => vec![state.workspace.released(ReleaseReason::Abandoned)],
        SandboxFault::Broken(error) => {
            stop_running(state, StopReason::SandboxError, error).into_iter().collect()
        }
    }
}

/// Logs a reset that no call has found yet, so that the next turn starts with the notice of it.
pub(super) fn check_boot(state: &State, status: &SandboxStatus) -> Events {
    let Phase::Running { boot_id, since } = &state.workspace.phase else { return Vec::new() };
    let has_ended = *since <= status.last_sequence && *boot_id != status.boot_id;
    if has_ended && state.turn.is_none() {
        stopped(SandboxStopReason::Reset, Vec::new())
    } else {
        Vec::new()
    }
}

pub fn parked(confirmed: bool, lost_paths: Vec<String>) -> Events {
    let reason =
        if confirmed { SandboxStopReason::Parked } else { SandboxStopReason::ParkUnconfirmed };
    stopped(reason, lost_paths)
}

fn requested() -> Kind {
    Kind::SandboxRequested(SandboxRequested {})
}

fn stopped(reason: SandboxStopReason, lost_paths: Vec<String>) -> Events {
    vec![Kind::SandboxStopped(SandboxStopped { reason: reason.into(), lost_paths })]
}
