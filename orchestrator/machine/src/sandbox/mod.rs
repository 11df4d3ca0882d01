//! The session's sandbox: placed and started on first use, parked when idle, moved when its node
//! drains, and replaced from the last checkpoint when its node is lost.
//!
//! A placement is logged before the sandbox is created, and a boot before anything runs on it. A
//! sandbox that was given up is never used again, which fences it should its node return.

mod files;
mod loss;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CheckpointStarted, ReleaseReason, SandboxFailed, SandboxMoving, SandboxParking, SandboxPlaced,
    SandboxReady, SandboxReleased, SandboxRequested, SandboxStopReason, SandboxStopped,
    SessionSandbox, StopReason, WorkspaceChanged,
};

use self::files::Files;
use self::loss::Loss;
use crate::turn::stop_running;
use crate::{Checkpoint, Effect, EffectId, Events, Rejection, State, Time, Work};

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
    /// It cannot be used until someone mends what this says.
    Broken(String),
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
    pub fn apply(&mut self, kind: &Kind, id: EffectId, turn: i32) {
        self.loss.apply(kind, &self.files);
        self.files.apply(kind, id, turn, self.placement.as_ref());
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
            (Kind::SandboxMoving(_), _) => self.leaving = Some(Departure::Moving),
            (Kind::SessionClosed(_), Phase::Starting(_)) if self.placement.is_none() => {
                self.phase = Phase::Stopped
            }
            (Kind::SessionClosed(_), _) if self.placement.is_some() => {
                self.leaving = Some(Departure::Closing)
            }
            // Files that cannot be saved stay where they are; the sweeper asks again.
            (Kind::CheckpointFinished(checkpoint), _) if !checkpoint.error.is_empty() => {
                self.leaving = self.leaving.filter(|departure| *departure == Departure::Closing);
            }
            (Kind::SandboxReleased(_), _) => {
                (self.phase, self.placement, self.leaving) = (Phase::Stopped, None, None);
                (self.exists, self.awake) = (false, false);
            }
            _ => {}
        }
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

    /// The checkpoint in flight, or else the last one.
    pub fn newest_checkpoint(&self) -> Option<Checkpoint> {
        let in_flight =
            self.files.in_flight().zip(self.placement.as_ref()).map(|((_, id), placed)| {
                Checkpoint {
                    snapshot_id: id.into(),
                    snapshot_store_id: placed.snapshot_store_id.clone(),
                }
            });
        in_flight.or_else(|| self.files.last_checkpoint())
    }

    /// Gives the sandbox up for deletion, whatever is in it.
    pub fn discard(&self) -> Option<Kind> {
        self.placement.as_ref().map(|_| self.released(ReleaseReason::Saved))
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
        self.is_changing() || self.leaving.is_some() || self.files.is_saving()
    }

    pub fn boot(&self) -> Option<Boot> {
        Some(Boot { id: self.usable_boot(true)?.into(), sandbox: self.location()? })
    }

    /// The boot that a call may go to. A sandbox that is being left only finishes what it has begun.
    pub fn usable_boot(&self, has_begun: bool) -> Option<&str> {
        match &self.phase {
            Phase::Running { boot_id } if has_begun || self.leaving.is_none() => Some(boot_id),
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

    pub fn changed(&self, sandbox_id: &str) -> Result<Events, Rejection> {
        let current = self.placement.as_ref().filter(|placed| placed.sandbox_id == sandbox_id);
        current
            .map(|_| vec![Kind::WorkspaceChanged(WorkspaceChanged {})])
            .ok_or(Rejection::SandboxReplaced)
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
        if is_there && self.leaving.is_none() {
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
        let mut events = self.files.finish_checkpoint(Some(error.into()));
        match self.phase {
            Phase::Starting(_) => events.extend(self.fail(error)),
            Phase::Parking { .. } => events.extend(parked(false)),
            Phase::Stopped | Phase::Running { .. } => {}
        }
        events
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
    let sandbox = &state.sandbox;
    let turn = state.turn.as_ref();
    let in_use = turn.is_some_and(|turn| {
        turn.calls.use_sandbox(&turn.catalog)
            || (turn.threads.share_sandbox()
                && (turn.threads.are_working() || sandbox.leaving.is_some()))
            || turn.judging.is_inspecting()
            || (turn.stopping.is_none() && !turn.is_waiting() && sandbox.leaving.is_none())
    });
    if in_use || sandbox.files.in_flight().is_some() || state.deliveries.are_in_flight() {
        return None;
    }
    if sandbox.files.is_saving() && !matches!(sandbox.phase, Phase::Parking { .. }) {
        return start_checkpoint(state, now);
    }
    let reason =
        if sandbox.files.are_saved() { ReleaseReason::Saved } else { ReleaseReason::Abandoned };
    (sandbox.leaving.is_some() && !sandbox.is_changing()).then(|| vec![sandbox.released(reason)])
}

fn start_checkpoint(state: &State, now: Time) -> Option<Events> {
    let (snapshot_id, snapshot_store_id) =
        (state.mint(now), state.sandbox.location()?.snapshot_store_id);
    Some(vec![Kind::CheckpointStarted(CheckpointStarted { snapshot_id, snapshot_store_id })])
}

/// How a checkpoint that is wanted in mid-turn stands.
pub enum Saving {
    /// These events take it, or none while it is under way.
    Wait(Events),
    /// `None` for a session that has no files.
    Saved(Option<Checkpoint>),
    Failed,
}

/// `is_stale` says that another session may have changed the files.
pub fn save_now(state: &State, is_stale: bool) -> Saving {
    let Sandbox { files, phase, .. } = &state.sandbox;
    let is_writing = files.in_flight().is_some() || state.deliveries.are_in_flight();
    if is_writing || matches!(phase, Phase::Parking { .. }) {
        Saving::Wait(Vec::new())
    } else if files.is_saving() || is_stale {
        start_checkpoint(state, state.active_time).map_or(Saving::Failed, Saving::Wait)
    } else if files.have_failed() {
        Saving::Failed
    } else {
        Saving::Saved(files.last_checkpoint())
    }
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
    // A turn that has failed already does not wait for a missing node just to save its files.
    let stopping = state.turn.as_ref().and_then(|turn| turn.stopping.as_ref());
    let cancelled =
        stopping.is_some_and(|stopping| stopping.stop_reason() != StopReason::Completed);
    let checkpoint =
        sandbox.files.in_flight().zip(sandbox.location()).map(|((id, snapshot_id), sandbox)| {
            (
                id,
                Effect {
                    work: Work::Checkpoint { sandbox, snapshot_id: snapshot_id.into() },
                    cancelled,
                },
            )
        });
    change.map(|(id, work)| (id, Effect { work, cancelled: false })).into_iter().chain(checkpoint)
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
        SandboxFault::Gone(error) | SandboxFault::Broken(error) => error,
        SandboxFault::Reset => {
            "the sandbox stopped as it started; see the sandbox service's log".into()
        }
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
        SandboxFault::Reset => stopped(SandboxStopReason::Reset),
        SandboxFault::Gone(_) => vec![state.sandbox.released(ReleaseReason::Abandoned)],
        SandboxFault::Broken(error) => {
            stop_running(state, StopReason::SandboxError, error).into_iter().collect()
        }
    }
}

pub fn parked(confirmed: bool) -> Events {
    stopped(if confirmed { SandboxStopReason::Parked } else { SandboxStopReason::ParkUnconfirmed })
}

fn requested() -> Kind {
    Kind::SandboxRequested(SandboxRequested {})
}

fn stopped(reason: SandboxStopReason) -> Events {
    vec![Kind::SandboxStopped(SandboxStopped { reason: reason.into() })]
}
