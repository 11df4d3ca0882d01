//! The session's sandbox: placed and started on first use, parked when idle, moved when its node
//! drains, and replaced from the last checkpoint when its node is lost.
//!
//! A placement is logged before the sandbox is created, and a boot before anything runs on it. A
//! sandbox that was given up is never used again, which fences it should its node return.

pub mod checkpoints;
mod files;
pub mod holds;
mod loss;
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
use crate::turn::stop_running;
use crate::{Effect, EffectId, Events, Rejection, State, Time, Work};

/// How many nodes in a row may turn a new sandbox away.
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
pub struct Sandbox {
    phase: Phase,
    placement: Option<SandboxPlaced>,
    /// Whether this placement has ever been ready.
    exists: bool,
    /// Whether a container may be running, and so is worth parking.
    awake: bool,
    /// Whether it is to be released as soon as its files are saved.
    leaving: Option<Departure>,
    placements: u32,
    /// Whether it is a parent's, which this session uses, but never parks or gives up.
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

impl Sandbox {
    pub fn apply(&mut self, kind: &Kind, id: EffectId, time: Time, turn: i32) {
        self.loss.apply(kind, &self.files);
        self.files.apply(kind, id, time, turn, self.placement.as_ref());
        self.holds.apply(kind, time);
        if self.is_borrowed {
            self.files.leave_to_owner();
        }
        match (kind, &mut self.phase) {
            (Kind::SessionCreated(created), _) => {
                self.placement = created.parent.as_ref().and_then(|parent| parent.sandbox.clone());
                (self.exists, self.is_borrowed) =
                    (self.placement.is_some(), self.placement.is_some());
            }
            (Kind::SessionForked(_), _) => {
                *self =
                    Self { loss: self.loss.clone(), files: self.files.clone(), ..Self::default() }
            }
            // A sub-agent may have woken it.
            (Kind::ThreadAnswered(_) | Kind::ThreadEnded(_), _) => self.awake |= self.exists,
            (Kind::SessionClosed(_), _) if self.is_borrowed => {}
            (Kind::SandboxRequested(_), Phase::Stopped)
            | (Kind::SandboxStopped(_), Phase::Parking { then_start: true, .. }) => {
                (self.phase, self.awake) = (Phase::Starting(id), true);
            }
            (Kind::SandboxRequested(_), Phase::Parking { then_start, .. }) => *then_start = true,
            (Kind::SandboxPlaced(placed), _) => {
                (self.phase, self.placement) = (Phase::Starting(id), Some(placed.clone()));
                self.placements += 1;
            }
            (Kind::SandboxReady(ready), _) => {
                self.phase = Phase::Running { boot_id: ready.boot_id.clone() };
                (self.exists, self.placements) = (true, 0);
            }
            (Kind::SandboxFailed(_), _) => (self.phase, self.placements) = (Phase::Stopped, 0),
            (Kind::SandboxParking(_), _) => self.phase = Phase::Parking { id, then_start: false },
            (Kind::SandboxStopped(stopped), _) => {
                (self.phase, self.awake) =
                    (Phase::Stopped, stopped.reason() != SandboxStopReason::Parked);
            }
            (Kind::SandboxMoving(_), _) => self.depart(Departure::Moving),
            (Kind::SessionClosed(_), Phase::Starting(_)) if self.placement.is_none() => {
                self.phase = Phase::Stopped
            }
            (Kind::SessionClosed(_), _) if self.placement.is_some() => {
                self.depart(Departure::Closing)
            }
            // A session that cannot move yet goes on where it is; the sweeper asks again.
            (Kind::CheckpointFinished(checkpoint), _) if !checkpoint.error.is_empty() => {
                self.stay()
            }
            (Kind::WorkspaceHeld(_), _) => self.stay(),
            (Kind::SandboxReleased(_), _) => {
                (self.phase, self.placement, self.leaving) = (Phase::Stopped, None, None);
                (self.exists, self.awake) = (false, false);
            }
            _ => {}
        }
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

    /// Refuses while giving the sandbox up could cost a file.
    pub fn check_releasable(&self) -> Result<(), Rejection> {
        if !self.holds.is_empty() {
            return Err(Rejection::WorkspaceInUse);
        }
        if self.files.have_only_copy() {
            return Err(Rejection::Unsaved);
        }
        Ok(())
    }

    /// Gives up a sandbox whose files are saved, for deletion.
    pub fn discard(&self) -> Result<Option<Kind>, Rejection> {
        self.check_releasable()?;
        if self.is_settling() {
            return Err(Rejection::Busy);
        }
        Ok(self.placement.as_ref().map(|_| self.released(ReleaseReason::Saved)))
    }

    /// Only its owner can replace a sandbox.
    pub fn judge(&self, fault: SandboxFault) -> SandboxFault {
        match fault {
            SandboxFault::Gone(error) if self.is_borrowed => SandboxFault::Broken(error),
            fault => fault,
        }
    }

    pub fn summary(&self) -> Option<SessionSandbox> {
        let Location { node, sandbox_id, .. } = self.location().filter(|_| !self.is_borrowed)?;
        Some(SessionSandbox { node, sandbox_id, running: self.awake })
    }

    pub fn is_busy(&self) -> bool {
        self.is_settling() || self.files.retry_at().is_some()
    }

    /// Whether it is being started, stopped, saved or given up.
    pub fn is_settling(&self) -> bool {
        self.is_in_transit() || self.files.is_saving()
    }

    /// Whether it is being started, stopped or given up.
    pub fn is_in_transit(&self) -> bool {
        self.is_changing() || (self.leaving.is_some() && !self.files.have_failed())
    }

    pub fn boot(&self) -> Option<Boot> {
        Some(Boot { id: self.usable_boot(true)?.into(), sandbox: self.location()? })
    }

    /// The boot that a call may go to. A sandbox that is being left only finishes what it has
    /// begun, and a turn's calls wait for the checkpoint of what came before the turn.
    pub fn usable_boot(&self, has_begun: bool) -> Option<&str> {
        let takes_work = self.leaving.is_none() && !self.files.is_catching_up();
        match &self.phase {
            Phase::Running { boot_id } if has_begun || takes_work => Some(boot_id),
            _ => None,
        }
    }

    /// Asks for a running sandbox, unless it is already on its way somewhere.
    pub fn request(&self, has_begun: bool) -> Option<Events> {
        let may_start = has_begun || self.leaving.is_none();
        (self.phase == Phase::Stopped && may_start).then(|| vec![requested()])
    }

    /// Every client's request is answered by a later `SandboxReady` or `SandboxFailed`.
    pub fn open(&self) -> Events {
        match &self.phase {
            Phase::Running { boot_id } => [vec![requested()], started(boot_id.clone())].concat(),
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

    /// What the model has yet to hear of its sandbox, with `fault` taken into account.
    pub fn loss_notice(&self, fault: Option<&SandboxFault>) -> Option<String> {
        self.loss.notice(fault, &self.files)
    }

    /// Settles the effects in flight without hearing how they ended.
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

    /// A placement that never worked is dropped, so that the next try chooses afresh.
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

/// Saves the files and gives the sandbox up, whenever no command is in the way.
pub fn tend(state: &State, now: Time) -> Option<Events> {
    holds::lapse(state, now).or_else(|| checkpoints::tend(state, now)).or_else(|| release(state))
}

pub fn wake_at(state: &State) -> Option<Time> {
    state.sandbox.holds.next_lapse().into_iter().chain(checkpoints::retry_at(state)).min()
}

fn release(state: &State) -> Option<Events> {
    let sandbox = &state.sandbox;
    let is_free = sandbox.holds.is_empty() && !sandbox.is_changing() && !is_in_use(state);
    (sandbox.leaving.is_some() && sandbox.files.are_saved() && is_free)
        .then(|| vec![sandbox.released(ReleaseReason::Saved)])
}

/// Whether the turn has work in the sandbox, or may start some at any time.
fn is_in_use(state: &State) -> bool {
    let sandbox = &state.sandbox;
    let Some(turn) = &state.turn else { return state.deliveries.are_in_flight() };
    let is_held_back = sandbox.leaving.is_some() || sandbox.files.is_catching_up();
    state.deliveries.are_in_flight()
        || turn.calls.use_sandbox(&turn.catalog)
        || (turn.threads.share_sandbox()
            && (turn.threads.are_working() || sandbox.leaving.is_some()))
        || turn.judging.is_inspecting()
        || (turn.stopping.is_none() && !turn.is_waiting() && !is_held_back)
}

pub fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    let sandbox = &state.sandbox;
    let change = match (&sandbox.phase, &sandbox.placement) {
        (Phase::Starting(id), None) => {
            Some((*id, Work::PlaceSandbox { checkpoint: sandbox.files.last_checkpoint() }))
        }
        (Phase::Starting(id), Some(placed)) if sandbox.exists => {
            Some((*id, Work::WakeSandbox(placed.into())))
        }
        (Phase::Starting(id), Some(placed)) => Some((*id, Work::CreateSandbox(placed.clone()))),
        (Phase::Parking { id, .. }, Some(placed)) if sandbox.is_borrowed => {
            Some((*id, Work::LeaveSandbox(placed.into())))
        }
        (Phase::Parking { id, .. }, Some(placed)) => Some((*id, Work::ParkSandbox(placed.into()))),
        (Phase::Parking { .. } | Phase::Stopped | Phase::Running { .. }, _) => None,
    };
    change.map(|(id, work)| (id, work.into())).into_iter().chain(checkpoints::pending(state))
}

pub fn started(boot_id: String) -> Events {
    vec![Kind::SandboxReady(SandboxReady { boot_id })]
}

pub fn not_started(state: &State, fault: SandboxFault) -> Events {
    let error = match fault {
        SandboxFault::Gone(_) if state.closed.is_some() => {
            return vec![state.sandbox.released(ReleaseReason::Abandoned)];
        }
        SandboxFault::Gone(_) if state.sandbox.placements < MAX_PLACEMENTS => {
            return vec![state.sandbox.released(ReleaseReason::Abandoned), requested()];
        }
        fault => fault.into_message(),
    };
    let mut events = state.sandbox.fail(&error);
    if state.turn.as_ref().is_some_and(|turn| {
        (!turn.calls.is_empty() && !turn.is_waiting())
            || crate::mcp::needs_sandbox(state)
            || (turn.options.outcome.is_some() && turn.calls.is_empty())
    }) {
        events.extend(stop_running(state, StopReason::SandboxError, error));
    }
    events
}

/// What follows from a tool call's finding the sandbox at fault.
pub fn faulted(state: &State, fault: &SandboxFault) -> Events {
    match fault {
        SandboxFault::Reset => stopped(SandboxStopReason::Reset, Vec::new()),
        SandboxFault::Gone(_) => vec![state.sandbox.released(ReleaseReason::Abandoned)],
        SandboxFault::Broken(error) => {
            stop_running(state, StopReason::SandboxError, error).into_iter().collect()
        }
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
