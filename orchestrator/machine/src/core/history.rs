//! Fork and rewind: finds the conversation and the files as they were at the end of a turn.
//!
//! A state forgets what has been summarised, so finding a moment takes a fresh replay. A rewind logs
//! what it returns to, so that later replays still take one pass.

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Checkpoint, CheckpointPurpose, Event, Message, RewindScope, SessionRewound};

use super::notice::notice;
use super::workspace::Version;
use super::{Events, State};
use crate::command::Rejection;

/// Which moment is wanted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// Now, or just before the running turn if there is one.
    Present,
    /// The end of this turn, or for 0 the start of the first.
    Turn(i32),
    /// The same, but if a rewind left that turn while it was the latest, with the files that it
    /// left. Rewinding back therefore also restores what was uploaded after the turn.
    TurnAsLeft(i32),
    /// Just before this turn.
    TurnStart(i32),
    /// Just before the rewind that has this sequence.
    BeforeRewind(i64),
}

/// Reads a log for one moment in it.
pub struct Search {
    state: State,
    target: Target,
    found: Option<Moment>,
    /// The turn that the present files descend from.
    files_turn: i32,
    left_behind: Option<Files>,
    /// The latest checkpoint, if it failed: the sequence of its end, and why.
    save_error: Option<(i64, String)>,
}

#[derive(Clone)]
pub struct Moment {
    /// Without its messages and checkpoint.
    point: SessionRewound,
    messages: Vec<Arc<Message>>,
    files: Files,
}

#[derive(Clone, PartialEq)]
enum Files {
    /// `None` if there were no files.
    Saved(Option<Checkpoint>),
    /// A later checkpoint may hold them.
    Unsaved(Version),
    /// They changed again before any checkpoint succeeded.
    Gone,
}

impl Search {
    /// `state` has no events yet.
    pub(crate) fn over(state: State, target: Target) -> Self {
        Self { state, target, found: None, files_turn: 0, left_behind: None, save_error: None }
    }

    pub fn apply(&mut self, event: &Event) {
        let Some(kind) = &event.kind else { return self.state.apply(event) };
        match kind {
            Kind::TurnStarted(started) => {
                let is_wanted = self.target == Target::Present
                    || self.target == Target::TurnStart(started.turn)
                    || (self.turn(), started.turn) == (Some(0), 1);
                if is_wanted {
                    self.found = Some(Moment::of(&self.state));
                }
                self.files_turn = started.turn;
            }
            Kind::SessionRewound(rewound) => self.note_rewind(rewound, event.sequence),
            Kind::CheckpointFinished(finished)
                if finished.purpose() != CheckpointPurpose::Progress =>
            {
                self.save_error =
                    (!finished.error.is_empty()).then(|| (event.sequence, finished.error.clone()));
            }
            _ => {}
        }
        let version = self.state.workspace.files.version();
        self.state.apply(event);
        self.follow_unsaved_files(kind, version);
        if matches!(kind, Kind::TurnEnded(result) if self.turn() == Some(result.turn)) {
            self.found = Some(Moment::of(&self.state));
        }
    }

    fn turn(&self) -> Option<i32> {
        match self.target {
            Target::Turn(turn) | Target::TurnAsLeft(turn) => Some(turn),
            Target::Present | Target::TurnStart(_) | Target::BeforeRewind(_) => None,
        }
    }

    /// Runs before the rewind is applied to the state.
    fn note_rewind(&mut self, rewound: &SessionRewound, sequence: i64) {
        if self.target == Target::BeforeRewind(sequence) {
            let mut moment = Moment::of(&self.state);
            moment.point.turn = self.files_turn;
            self.found = Some(moment);
        }
        if rewound.scope() == RewindScope::Conversation {
            return;
        }
        if self.target == Target::TurnAsLeft(rewound.turn) {
            self.left_behind = None;
        } else if self.target == Target::TurnAsLeft(self.state.lineage.turns)
            && self.files_turn == self.state.lineage.turns
        {
            self.left_behind = Some(Files::Saved(self.state.workspace.files.last_checkpoint()));
        }
        self.files_turn = rewound.turn;
    }

    /// A stopped turn's checkpoint, or the retry of one that failed, ends after the turn does.
    fn follow_unsaved_files(&mut self, kind: &Kind, version_before: Version) {
        let Some(moment) = &mut self.found else { return };
        let Files::Unsaved(wanted) = moment.files else { return };
        let files = &self.state.workspace.files;
        moment.files = match kind {
            Kind::SessionForked(forked) if version_before == wanted => {
                Files::Saved(forked.checkpoint.clone())
            }
            Kind::SessionForked(_) | Kind::SandboxReleased(_) => Files::Gone,
            _ if files.saved_version() == wanted => Files::Saved(files.last_checkpoint()),
            _ if files.can_still_save(wanted) => return,
            _ => Files::Gone,
        };
    }

    pub fn head(&self) -> i64 {
        self.state.head
    }

    fn is_now(&self) -> bool {
        let is_before_any_turn = self.turn() == Some(0) && self.state.lineage.turns == 0;
        self.state.turn.is_none() && (self.target == Target::Present || is_before_any_turn)
    }

    fn awaits_files(&self) -> bool {
        matches!(self.found, Some(Moment { files: Files::Unsaved(_), .. }))
    }

    /// Whether the sandbox may hold files of the moment that no checkpoint does.
    pub fn needs_checkpoint(&self) -> bool {
        let workspace = &self.state.workspace;
        if self.is_now() {
            workspace.summary().is_some_and(|it| it.running)
                || workspace.files.is_saving()
                || workspace.files.have_only_copy()
        } else {
            self.awaits_files() && !workspace.files.is_saving()
        }
    }

    /// Whether work is under way that decides which files the moment has.
    pub fn is_settling(&self) -> bool {
        if self.is_now() {
            self.state.workspace.is_in_transit() || self.state.workspace.files.is_awaited()
        } else {
            self.awaits_files() && self.state.workspace.files.is_saving()
        }
    }

    /// Why the latest checkpoint failed, if it did so after the event `sequence`.
    pub fn save_error_since(&self, sequence: i64) -> Option<&str> {
        let (ended_at, error) = self.save_error.as_ref()?;
        (*ended_at > sequence).then_some(error)
    }

    /// `None` if the log has no such moment.
    pub fn moment(self) -> Option<Moment> {
        if self.is_now() {
            let files = &self.state.workspace.files;
            let mut moment = Moment::of(&self.state);
            // A client's writes since the caller asked for a checkpoint are not included.
            if !files.have_failed() {
                moment.files = Files::Saved(files.last_checkpoint());
            }
            return Some(moment);
        }
        let found = self.found?;
        Some(Moment { files: self.left_behind.unwrap_or(found.files), ..found })
    }
}

impl Moment {
    fn of(state: &State) -> Self {
        let mut point = SessionRewound {
            turn: state.lineage.turns,
            through_sequence: state.head,
            ..Default::default()
        };
        for feature in state.features() {
            feature.save_point(state, &mut point);
        }
        let files = &state.workspace.files;
        let files = if files.version() == files.saved_version() {
            Files::Saved(files.last_checkpoint())
        } else {
            Files::Unsaved(files.version())
        };
        Self { point, messages: state.conversation.messages().to_vec(), files }
    }

    /// Whether a checkpoint holds the files of that time.
    pub fn has_files(&self) -> bool {
        matches!(self.files, Files::Saved(_))
    }

    pub fn rewind(self, scope: RewindScope) -> SessionRewound {
        let messages = if scope == RewindScope::Files { Vec::new() } else { self.messages };
        let checkpoint = match self.files {
            Files::Saved(checkpoint) if scope != RewindScope::Conversation => checkpoint,
            _ => None,
        };
        SessionRewound {
            scope: scope.into(),
            messages: messages.into_iter().map(Arc::unwrap_or_clone).collect(),
            checkpoint,
            ..self.point
        }
    }
}

/// Restores the files by releasing the sandbox, so that the next one starts from the checkpoint.
/// The caller has already had the current files saved.
pub(super) fn rewind(state: &State, rewound: SessionRewound) -> Result<Events, Rejection> {
    if state.has_turns_to_run() {
        return Err(Rejection::Busy);
    }
    let (release, warning) = match rewound.scope() {
        RewindScope::Conversation => {
            (None, Some("The files may hold changes that this conversation does not show.".into()))
        }
        RewindScope::Files => (
            state.workspace.discard()?,
            Some(format!(
                "The files have been put back as they were after turn {}; later changes are gone.",
                rewound.turn
            )),
        ),
        RewindScope::Both | RewindScope::Unspecified => {
            (state.workspace.discard()?, None::<String>)
        }
    };
    let warning = warning.map(|text| notice("rewind", text));
    Ok(release.into_iter().chain([Kind::SessionRewound(rewound)]).chain(warning).collect())
}
