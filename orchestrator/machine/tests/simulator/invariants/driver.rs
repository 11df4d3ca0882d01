//! The driver's own guarantees: what it does after a panic, and during a shutdown.

use berth_api::v1::Event;
use berth_api::v1::event::Kind;

use super::Audit;
use super::Invariant::{PanicsAreContained, ShutdownIsGraceful};

#[derive(Default)]
pub struct Progress {
    /// The running turn, unless it is stopping.
    working_turn: Option<i32>,
    is_calling_model: bool,
    is_saving: bool,
}

impl Progress {
    pub fn logged(&mut self, kind: &Kind) {
        match kind {
            Kind::TurnStarted(started) => self.working_turn = Some(started.turn),
            Kind::TurnStopping(_) => self.working_turn = None,
            Kind::ModelCallStarted(_) => self.is_calling_model = true,
            Kind::ModelCallFinished(_) | Kind::ModelCallFailed(_) => self.is_calling_model = false,
            Kind::CheckpointStarted(_) => self.is_saving = true,
            Kind::CheckpointFinished(_) | Kind::SandboxReleased(_) | Kind::SessionForked(_) => {
                self.is_saving = false
            }
            _ => {}
        }
    }
}

impl Audit {
    /// The first batch since a panic in `turn` has been committed.
    pub fn recovered(&mut self, turn: i32) {
        self.require(PanicsAreContained, self.progress.working_turn != Some(turn), || {
            format!("turn {turn} continues after a panic")
        });
    }

    /// A driver that is stopping, or recovering from a panic, has committed `events`.
    pub fn held_back(&mut self, events: &[Event]) {
        let step = events.iter().find(|event| {
            matches!(event.kind, Some(Kind::ModelCallStarted(_) | Kind::ToolCallStarted(_)))
        });
        self.require(ShutdownIsGraceful, step.is_none(), || {
            format!("a driver that is stopping or recovering starts {step:?}")
        });
    }

    pub fn handed_over(&mut self) {
        let loses_work = self.progress.is_calling_model || self.progress.is_saving;
        self.require(ShutdownIsGraceful, !loses_work, || {
            "the lease is handed over during a model call or a checkpoint".into()
        });
    }
}
