//! Checkpoints: whether the sandbox's files are saved, and where.

use berth_api::v1::event::Kind;
use berth_api::v1::{CheckpointFinished, RewindScope, SandboxPlaced};

use crate::tools::Builtin;
use crate::{Checkpoint, EffectId, Events};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Files {
    /// A checkpoint is to be started.
    due: bool,
    /// The last try failed. It is not repeated until something else happens.
    failed: bool,
    /// It failed in mid-turn, so the turn's stop tries once more.
    failed_in_turn: bool,
    in_flight: Option<(EffectId, String)>,
    /// With the turn that it was taken in or after.
    last: Option<(Checkpoint, i32)>,
}

impl Files {
    pub fn apply(
        &mut self,
        kind: &Kind,
        id: EffectId,
        turn: i32,
        placement: Option<&SandboxPlaced>,
    ) {
        match kind {
            Kind::CellResumed(_) | Kind::CellStopping(_) | Kind::FilesDelivering(_) => {
                self.due = true
            }
            Kind::ToolCallStarted(started) if !started.boot_id.is_empty() => {
                self.due |= !Builtin::named(&started.name).is_some_and(Builtin::is_read_only)
            }
            // Before a move, even with no call since: a background process may have written.
            Kind::WorkspaceChanged(_) | Kind::SandboxMoving(_) => self.due = true,
            Kind::ThreadEnded(_) => self.due |= placement.is_some(),
            Kind::SessionCreated(created) => *self = Self::starting_from(&created.checkpoint, 0),
            Kind::SessionForked(forked) => {
                *self = Self::starting_from(&forked.checkpoint, forked.turn)
            }
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Conversation => {
                *self = Self::starting_from(&rewound.checkpoint, rewound.turn)
            }
            Kind::SessionClosed(_) => self.due |= self.failed,
            Kind::TurnStarted(_) => self.failed_in_turn = false,
            Kind::TurnStopping(_) => self.due |= self.failed_in_turn,
            Kind::CheckpointStarted(started) => {
                self.failed_in_turn = false;
                (self.due, self.in_flight) = (false, Some((id, started.snapshot_id.clone())));
            }
            Kind::CheckpointFinished(finished) => {
                (self.in_flight, self.failed) = (None, !finished.error.is_empty());
                self.failed_in_turn = self.failed;
                if let Some(placed) = placement.filter(|_| !self.failed) {
                    let (snapshot_id, snapshot_store_id) =
                        (finished.snapshot_id.clone(), placed.snapshot_store_id.clone());
                    self.last = Some((Checkpoint { snapshot_id, snapshot_store_id }, turn));
                }
            }
            Kind::SandboxReleased(_) => *self = Self { last: self.last.take(), ..Self::default() },
            _ => {}
        }
    }

    fn starting_from(checkpoint: &Option<Checkpoint>, turn: i32) -> Self {
        Self { last: checkpoint.clone().map(|checkpoint| (checkpoint, turn)), ..Self::default() }
    }

    pub fn leave_to_owner(&mut self) {
        self.due = false;
    }

    pub fn have_failed(&self) -> bool {
        self.failed
    }

    /// Whether a checkpoint is due or in flight.
    pub fn is_saving(&self) -> bool {
        self.due || self.in_flight.is_some()
    }

    pub fn are_saved(&self) -> bool {
        !self.is_saving() && !self.failed
    }

    pub fn in_flight(&self) -> Option<(EffectId, &str)> {
        self.in_flight.as_ref().map(|(id, snapshot_id)| (*id, snapshot_id.as_str()))
    }

    pub fn last_checkpoint(&self) -> Option<Checkpoint> {
        self.last.as_ref().map(|(checkpoint, _)| checkpoint.clone())
    }

    pub fn last_saved_turn(&self) -> Option<i32> {
        self.last.as_ref().map(|(_, turn)| *turn)
    }

    pub fn finish_checkpoint(&self, error: Option<String>) -> Events {
        let finished = |(_, snapshot_id): (EffectId, &str)| {
            Kind::CheckpointFinished(CheckpointFinished {
                snapshot_id: snapshot_id.into(),
                error: error.unwrap_or_default(),
            })
        };
        self.in_flight().map(finished).into_iter().collect()
    }
}
