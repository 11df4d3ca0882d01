//! Tracks whether the sandbox's files are saved, and in which checkpoint.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Checkpoint, CheckpointFinished, CheckpointPurpose, CheckpointStarted, RewindScope,
    SandboxPlaced,
};

use super::progress::INTERVAL;
use crate::core::{EffectId, Entry, Time, time};

/// A longer wait for a retry is left to the sweeper, so that the session needs no driver meanwhile.
const MAX_DRIVEN_WAIT: Duration = Duration::from_secs(60);

/// Counts the writes that the log knows of. A background process makes others, at any time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version(u64);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Files {
    version: Version,
    saved_version: Version,
    /// The checkpoint that is to be started.
    due: Option<CheckpointPurpose>,
    /// Whether a turn or a call waits for that one. None waits for a client's later writes, which
    /// may never end.
    is_due_awaited: bool,
    /// Whether it is only for a terminal's work so far. The next one then replaces it, so that an
    /// hour of editing does not evict the checkpoints of earlier turns.
    is_due_interim: bool,
    in_flight: Option<InFlight>,
    failure: Option<Failure>,
    /// Failures in a row, reset when a turn stops.
    failures: u32,
    /// A call has read files since the last checkpoint, and may have seen a background job's work.
    were_read: bool,
    /// The same, since the last checkpoint of any purpose.
    were_read_since_capture: bool,
    /// The running turn began while earlier changes were being saved.
    is_catching_up: bool,
    /// The last checkpoint left out files that could not be read.
    are_incomplete: bool,
    last: Option<Last>,
    /// When the running turn began, or its latest checkpoint ended.
    quiet_since: Time,
    /// The version that the latest checkpoint to succeed began with, whatever its purpose.
    captured_version: Version,
    /// A terminal, or a session that has borrowed the sandbox, has work that should be saved.
    is_progress_wanted: bool,
}

/// The checkpoint that a new sandbox would start from.
#[derive(Clone, Debug, PartialEq)]
struct Last {
    checkpoint: Checkpoint,
    position: Position,
    /// It holds only a turn's or a terminal's progress, and is dropped once another succeeds.
    is_replaceable: bool,
}

/// When a checkpoint was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    /// The turn that it was taken in or after.
    pub turn: i32,
    /// For one in the middle of that turn, how many steps came before it.
    pub step: Option<i32>,
    /// How many calls that may write have started since.
    pub later_calls: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InFlight {
    pub id: EffectId,
    pub snapshot_id: String,
    pub purpose: CheckpointPurpose,
    version: Version,
    is_awaited: bool,
    is_interim: bool,
    position: Position,
}

#[derive(Clone, Debug, PartialEq)]
struct Failure {
    time: Time,
    /// `None` if only the sweeper retries.
    wait: Option<Duration>,
}

impl Files {
    pub(super) fn apply(&mut self, entry: Entry, turn: i32, placement: Option<&SandboxPlaced>) {
        let Entry { kind, id, time, .. } = entry;
        match kind {
            Kind::CellResumed(_) | Kind::CellStopping(_) => self.note_write(),
            Kind::WorkspaceChanged(changed) => {
                let is_all_interim = self.is_due_interim || self.due.is_none();
                self.is_due_interim = changed.interim && is_all_interim;
                self.version.0 += 1;
                self.due.get_or_insert_default();
            }
            Kind::ToolCallStarted(started) if !started.boot_id.is_empty() => {
                if started.only_reads_files {
                    self.were_read = true;
                    self.were_read_since_capture = true;
                } else {
                    self.note_write();
                    let last = self.last.iter_mut().map(|last| &mut last.position);
                    let in_flight = self.in_flight.iter_mut().map(|it| &mut it.position);
                    last.chain(in_flight).for_each(|position| position.later_calls += 1);
                }
            }
            Kind::CheckpointRequested(requested) => match requested.purpose() {
                CheckpointPurpose::Progress => {
                    self.is_progress_wanted = true;
                    // Such a checkpoint is replaced later, so the turn must end with one of its own.
                    self.were_read |= placement.is_some();
                }
                purpose => self.request(purpose),
            },
            Kind::SessionCreated(created) => self.start_from(&created.checkpoint, 0),
            Kind::SessionForked(forked) => self.start_from(&forked.checkpoint, forked.turn),
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Conversation => {
                self.start_from(&rewound.checkpoint, rewound.turn)
            }
            Kind::TurnStarted(_) => {
                // The last chance to save the earlier turn's files as they are.
                if self.have_failed() && !self.is_saving() {
                    self.due = Some(CheckpointPurpose::Unspecified);
                }
                self.is_due_awaited = self.due.is_some();
                // These are the files from before the turn, so they are kept.
                self.is_due_interim = false;
                if let Some(in_flight) = &mut self.in_flight {
                    in_flight.is_awaited = true;
                    in_flight.is_interim = false;
                }
                if let Some(last) = &mut self.last {
                    last.is_replaceable &= last.position.step.is_some();
                }
                self.is_catching_up = self.is_saving();
                self.quiet_since = time;
                self.were_read = false;
            }
            Kind::TurnStopping(_) => self.failures = 0,
            Kind::CheckpointStarted(started) => self.start(started, id, turn),
            Kind::CheckpointFinished(finished) => self.finish(finished, time, turn, placement),
            // The next sandbox starts from the last checkpoint, so turns may come to rely on it.
            Kind::SandboxReleased(_) => {
                let last = self.last.take().map(|last| Last { is_replaceable: false, ..last });
                *self = Self { last, quiet_since: time, ..Self::default() }
            }
            _ => {}
        }
    }

    /// Notes that the files may have changed, so a checkpoint is due.
    pub fn note_write(&mut self) {
        self.version.0 += 1;
        self.request(CheckpointPurpose::Unspecified);
    }

    pub(super) fn request(&mut self, purpose: CheckpointPurpose) {
        self.due = self.due.max(Some(purpose));
        self.is_due_awaited = true;
        self.is_due_interim = false;
    }

    fn start_from(&mut self, checkpoint: &Option<Checkpoint>, turn: i32) {
        let position = Position { turn, ..Position::default() };
        let last = checkpoint.clone().map(|checkpoint| Last {
            checkpoint,
            position,
            is_replaceable: false,
        });
        *self = Self { last, ..Self::default() };
    }

    fn start(&mut self, started: &CheckpointStarted, id: EffectId, turn: i32) {
        let is_progress = started.purpose() == CheckpointPurpose::Progress;
        self.is_progress_wanted = false;
        self.were_read_since_capture = false;
        let mut is_awaited = false;
        if !is_progress {
            self.due = None;
            self.were_read = false;
            is_awaited = std::mem::take(&mut self.is_due_awaited);
        }
        self.in_flight = Some(InFlight {
            id,
            snapshot_id: started.snapshot_id.clone(),
            purpose: started.purpose(),
            version: self.version,
            is_awaited,
            is_interim: std::mem::take(&mut self.is_due_interim),
            position: Position { turn, step: is_progress.then_some(started.step), later_calls: 0 },
        });
    }

    fn finish(
        &mut self,
        finished: &CheckpointFinished,
        time: Time,
        turn: i32,
        placement: Option<&SandboxPlaced>,
    ) {
        let Some(in_flight) = self.in_flight.take() else { return };
        self.is_catching_up &= self.is_due_awaited;
        self.quiet_since = time;
        let is_progress = in_flight.purpose == CheckpointPurpose::Progress;
        if !finished.error.is_empty() {
            if !is_progress {
                self.failure = Some(Failure { time, wait: time::span(finished.retry_after) });
                self.failures += 1;
                self.is_due_interim = false;
            }
            return;
        }
        self.captured_version = in_flight.version;
        if !is_progress {
            self.failure = None;
            self.failures = 0;
            self.saved_version = in_flight.version;
            self.are_incomplete = !finished.left_out.is_empty();
        }
        let position = Position { turn, ..in_flight.position };
        let is_replaceable = is_progress || in_flight.is_interim;
        self.last = match placement {
            Some(placed) if !finished.unchanged => {
                let checkpoint = Checkpoint {
                    snapshot_id: finished.snapshot_id.clone(),
                    snapshot_store_id: placed.snapshot_store_id.clone(),
                };
                Some(Last { checkpoint, position, is_replaceable })
            }
            _ => self.last.take().map(|last| Last {
                position,
                is_replaceable: last.is_replaceable && is_replaceable,
                ..last
            }),
        };
    }

    /// The owner of a borrowed sandbox saves its files. This session does so only to fork them.
    pub(super) fn leave_to_owner(&mut self, Entry { kind, time, .. }: Entry) {
        if matches!(kind, Kind::ModelCallStarted(_)) && time >= self.quiet_since + INTERVAL {
            self.is_progress_wanted |= self.may_have_changed();
        }
        self.due = None;
        self.is_due_awaited = false;
        self.is_catching_up &= self.in_flight.is_some();
        self.were_read = false;
        if let Some(failure) = &mut self.failure {
            failure.wait = None;
        }
    }

    pub fn is_progress_wanted(&self) -> bool {
        self.is_progress_wanted
    }

    /// Notes that the owner of a borrowed sandbox has been asked to save it.
    pub fn note_owner_asked(&mut self, time: Time) {
        self.is_progress_wanted = false;
        self.were_read_since_capture = false;
        self.captured_version = self.version;
        self.quiet_since = time;
    }

    pub fn due(&self) -> Option<CheckpointPurpose> {
        self.due
    }

    pub fn in_flight(&self) -> Option<&InFlight> {
        self.in_flight.as_ref()
    }

    /// Whether a checkpoint is due or in flight.
    pub fn is_saving(&self) -> bool {
        self.due.is_some() || self.in_flight.is_some()
    }

    /// Whether a checkpoint that a turn or a call waits for is due or in flight.
    pub fn is_awaited(&self) -> bool {
        self.is_due_awaited || self.in_flight().is_some_and(|it| it.is_awaited)
    }

    /// Whether the sandbox is known to have files that the last checkpoint could not take.
    pub fn have_only_copy(&self) -> bool {
        self.have_failed() || self.are_incomplete
    }

    pub fn are_saved(&self) -> bool {
        !self.is_saving() && !self.have_failed()
    }

    pub fn have_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn retry_at(&self) -> Option<Time> {
        let Failure { time, wait } = self.failure.as_ref()?;
        wait.filter(|wait| *wait <= MAX_DRIVEN_WAIT).map(|wait| *time + wait)
    }

    /// Whether a call has read files that no coming checkpoint is sure to hold.
    pub fn were_read(&self) -> bool {
        self.were_read && !self.is_due_awaited
    }

    pub fn is_catching_up(&self) -> bool {
        self.is_catching_up
    }

    pub fn version(&self) -> Version {
        self.version
    }

    pub fn saved_version(&self) -> Version {
        self.saved_version
    }

    /// Whether a checkpoint can still come that holds `version` and no later write.
    pub fn can_still_save(&self, version: Version) -> bool {
        self.version == version || self.in_flight().is_some_and(|it| it.version == version)
    }

    pub fn last_checkpoint(&self) -> Option<Checkpoint> {
        self.last.as_ref().map(|last| last.checkpoint.clone())
    }

    pub fn last_position(&self) -> Option<Position> {
        self.last.as_ref().map(|last| last.position)
    }

    /// The id of the last checkpoint, if a later one makes it unnecessary.
    pub(super) fn replaceable_snapshot(&self) -> Option<&str> {
        self.last
            .as_ref()
            .filter(|last| last.is_replaceable)
            .map(|last| &last.checkpoint.snapshot_id[..])
    }

    /// Whether anything has been written that no checkpoint of any purpose holds.
    pub(super) fn have_changed(&self) -> bool {
        self.version != self.captured_version
    }

    /// The same, or a call may have seen a background job's work.
    pub(super) fn may_have_changed(&self) -> bool {
        self.have_changed() || self.were_read_since_capture
    }

    pub(super) fn quiet_since(&self) -> Time {
        self.quiet_since
    }
}
