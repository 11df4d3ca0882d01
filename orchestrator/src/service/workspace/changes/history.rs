//! Reads from a session's log which files the user gave it, and which snapshots hold them.
//!
//! The *original* is the clone, or the checkpoint that a sub-agent starts from, with each upload laid
//! over it. An upload's files are taken from the first kept checkpoint after it. If anything else
//! may have written before that was saved, they are checked against the upload's digests.
//!
//! The steps form a tree, since a rewind goes back to an earlier checkpoint and continues from there.

use std::collections::{HashMap, HashSet};
use std::iter::successors;
use std::ops::Range;

use berth_api::sandbox::v1::{FileSet, SnapshotPart, WrittenFile};
use berth_api::v1::event::Kind;
use berth_api::v1::{
    Checkpoint, CheckpointFinished, Event, RewindScope, SandboxPlaced, SandboxStopReason,
    UploadedFile,
};

use crate::ids::{self, SessionKey};
use crate::service::{Result, Service};

#[derive(Default)]
pub struct History {
    /// The snapshot ids of the checkpoints that the session still has.
    kept: HashSet<String>,
    has_repository: bool,
    steps: Vec<Step>,
    /// The latest step that the present files come from.
    head: Option<usize>,
    /// The latest step that each snapshot has saved.
    saved: HashMap<String, usize>,
    saving: Option<usize>,
    last: Option<Checkpoint>,
    last_before_turn: HashMap<i32, Option<Checkpoint>>,
    placed: Option<SandboxPlaced>,
    is_unparked: bool,
    /// The events between which an agent or a client's command may have written.
    writes: Vec<Range<i64>>,
    /// The first event of each client's hold that is open and may write.
    holds: HashMap<String, i64>,
    turn_writes_since: Option<i64>,
    latest_upload: i64,
}

struct Step {
    parent: Option<usize>,
    what: What,
}

enum What {
    /// All the files of this checkpoint are original.
    Start(Checkpoint),
    Upload {
        sequence: i64,
        files: Vec<UploadedFile>,
    },
    /// Where a checkpoint began. If it succeeded, its snapshot and the event that ended it.
    Save(Option<(String, i64)>),
}

impl History {
    pub async fn read(service: &Service, session: &SessionKey) -> Result<Self> {
        let mut history = Self::default();
        service.store.log().replay(&session.id, 0, |event| history.apply(event)).await?;
        history.kept = service.store.checkpoints().kept(&session.id).await?;
        let secrets = service.secrets.for_session(session).await?;
        for step in &mut history.steps {
            let What::Upload { files, .. } = &mut step.what else { continue };
            for file in files.iter_mut().filter(|file| !file.sealed_path.is_empty()) {
                if let Some(exact) = secrets.open(&file.sealed_path) {
                    file.path = exact;
                }
            }
        }
        Ok(history)
    }

    fn apply(&mut self, event: &Event) {
        let Some(kind) = &event.kind else { return };
        self.note_writes(kind, event.sequence);
        match kind {
            Kind::SessionCreated(created) => {
                self.has_repository = created.repository.is_some();
                if let Some(checkpoint) = &created.checkpoint {
                    self.push(What::Start(checkpoint.clone()));
                    self.push_saved(checkpoint, event.sequence);
                }
            }
            Kind::SandboxPlaced(placed) => {
                self.placed = Some(placed.clone());
                self.return_to(self.last.clone());
            }
            Kind::SandboxReady(_) => {
                self.is_unparked = true;
                if self.has_repository
                    && self.head.is_none()
                    && let Some(placed) = &self.placed
                {
                    self.push(What::Start(Checkpoint {
                        snapshot_id: ids::clone_snapshot(&placed.sandbox_id),
                        snapshot_store_id: placed.snapshot_store_id.clone(),
                    }));
                }
            }
            Kind::SandboxStopped(stopped) if stopped.reason() == SandboxStopReason::Parked => {
                self.is_unparked = false
            }
            Kind::SandboxReleased(_) => self.return_to(self.last.clone()),
            Kind::WorkspaceChanged(changed) => {
                let mut files = changed.uploaded_files.clone();
                // 0.1.0 logged no names. What a client wrote before the first turn is original.
                if !changed.keeps_baseline && self.last_before_turn.is_empty() {
                    files.push(UploadedFile { path: "/workspace".into(), ..Default::default() });
                }
                if !files.is_empty() {
                    self.latest_upload = event.sequence;
                    self.push(What::Upload { sequence: event.sequence, files });
                }
            }
            Kind::CheckpointStarted(_) => {
                self.push(What::Save(None));
                self.saving = self.head;
            }
            Kind::CheckpointFinished(finished) => self.finish(finished, event.sequence),
            Kind::TurnStarted(started) => {
                self.last_before_turn.insert(started.turn, self.last.clone());
            }
            // The checkpoint of a fork may have ended after the last event that was copied.
            Kind::SessionForked(forked) => {
                if let Some(checkpoint) = &forked.checkpoint {
                    self.push_saved(checkpoint, event.sequence);
                }
                self.return_to(forked.checkpoint.clone());
            }
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Conversation => {
                self.return_to(rewound.checkpoint.clone())
            }
            _ => {}
        }
    }

    fn note_writes(&mut self, kind: &Kind, sequence: i64) {
        match kind {
            Kind::ToolCallStarted(call) if call.boot_id.is_empty() || call.only_reads_files => {}
            Kind::ToolCallStarted(_) | Kind::ThreadStarted(_) | Kind::SpeechStarted(_) => {
                self.turn_writes_since.get_or_insert(sequence);
            }
            Kind::TurnEnded(_) => {
                self.writes.extend(self.turn_writes_since.take().map(|since| since..sequence))
            }
            Kind::WorkspaceHeld(held) if held.writes => {
                self.holds.entry(held.hold_id.clone()).or_insert(sequence);
            }
            // An upload's hold ends with the event after the one that names its files.
            Kind::WorkspaceReleased(released) => {
                if let Some(since) = self.holds.remove(&released.hold_id)
                    && self.latest_upload != sequence - 1
                {
                    self.writes.push(since..sequence);
                }
            }
            Kind::SessionForked(_) => {
                self.writes.extend(self.holds.drain().map(|(_, since)| since..sequence))
            }
            _ => {}
        }
    }

    fn push(&mut self, what: What) {
        self.steps.push(Step { parent: self.head, what });
        self.head = Some(self.steps.len() - 1);
    }

    fn push_saved(&mut self, checkpoint: &Checkpoint, sequence: i64) {
        self.push(What::Save(Some((checkpoint.snapshot_id.clone(), sequence))));
        self.saved.insert(checkpoint.snapshot_id.clone(), self.steps.len() - 1);
        self.last = Some(checkpoint.clone());
    }

    fn finish(&mut self, finished: &CheckpointFinished, sequence: i64) {
        let Some(step) = self.saving.take() else { return };
        if !finished.error.is_empty() {
            return;
        }
        if let Some(placed) = &self.placed
            && !finished.unchanged
        {
            self.last = Some(Checkpoint {
                snapshot_id: finished.snapshot_id.clone(),
                snapshot_store_id: placed.snapshot_store_id.clone(),
            });
        }
        if let Some(Checkpoint { snapshot_id, .. }) = &self.last {
            self.steps[step].what = What::Save(Some((snapshot_id.clone(), sequence)));
            self.saved.insert(snapshot_id.clone(), step);
        }
    }

    /// The sandbox is gone, and the next one starts from `checkpoint`.
    fn return_to(&mut self, checkpoint: Option<Checkpoint>) {
        self.head = checkpoint.as_ref().and_then(|checkpoint| self.step_of(checkpoint));
        self.last = checkpoint;
        self.is_unparked = false;
    }

    fn step_of(&self, checkpoint: &Checkpoint) -> Option<usize> {
        self.saved.get(&checkpoint.snapshot_id).copied()
    }

    /// A step and those that led to it, newest first.
    fn ancestry(&self, step: Option<usize>) -> impl Iterator<Item = usize> {
        successors(step, |step| self.steps[*step].parent)
    }

    fn start_of(&self, step: Option<usize>) -> Option<&Checkpoint> {
        match &self.steps[self.ancestry(step).last()?].what {
            What::Start(checkpoint) => Some(checkpoint),
            _ => None,
        }
    }

    pub fn keeps(&self, checkpoint: &Checkpoint) -> bool {
        self.kept.contains(&checkpoint.snapshot_id)
    }

    pub fn has_lost_clone(&self) -> bool {
        self.start_of(self.head).is_some_and(|start| !self.keeps(start))
    }

    pub fn last(&self) -> Option<Checkpoint> {
        self.last.clone()
    }

    pub fn last_before(&self, turn: i32) -> Option<Checkpoint> {
        self.last_before_turn.get(&turn).cloned().flatten()
    }

    /// The sandbox, if it may have files that the last checkpoint lacks.
    pub fn unparked_sandbox(&self) -> Option<&SandboxPlaced> {
        if self.is_unparked { self.placed.as_ref() } else { None }
    }

    /// `now` is a snapshot of the present files.
    pub fn original_of_present(&self, now: &Checkpoint) -> FileSet {
        self.file_set(self.start_of(self.head), None, self.head, now)
    }

    pub fn original_of(&self, checkpoint: &Checkpoint) -> FileSet {
        let step = self.step_of(checkpoint);
        self.file_set(self.start_of(step), None, step, checkpoint)
    }

    /// The files of `start`, with what was cloned or uploaded between it and `end`. `None` if they
    /// include a clone that is not kept.
    pub fn given_between(&self, start: Option<&Checkpoint>, end: &Checkpoint) -> Option<FileSet> {
        let step = self.step_of(end);
        let base = start.or(self.start_of(step));
        let after = start.and_then(|start| self.step_of(start));
        base.is_none_or(|base| self.keeps(base)).then(|| self.file_set(base, after, step, end))
    }

    /// `base`, with the uploads that came after the step `after` and led to the step `through`.
    /// `newest` is a snapshot from after all of them.
    fn file_set(
        &self,
        base: Option<&Checkpoint>,
        after: Option<usize>,
        through: Option<usize>,
        newest: &Checkpoint,
    ) -> FileSet {
        let mut parts = Vec::<SnapshotPart>::new();
        let mut replaced = HashSet::new();
        let mut holder = (&newest.snapshot_id, i64::MAX);
        for step in self.ancestry(through).take_while(|step| Some(*step) > after) {
            match &self.steps[step].what {
                What::Save(Some((id, ended))) if self.kept.contains(id) => holder = (id, *ended),
                What::Upload { sequence, files } => {
                    let (snapshot_id, ended) = holder;
                    let verify = self.may_have_written(*sequence..ended);
                    let latest = files.iter().filter(|file| replaced.insert(&file.path));
                    let files = Vec::from_iter(latest.map(|file| WrittenFile {
                        path: file.path.clone(),
                        digest: file.digest.clone(),
                    }));
                    match parts.last_mut() {
                        _ if files.is_empty() => {}
                        Some(part) if part.snapshot_id == *snapshot_id && part.verify == verify => {
                            part.files.extend(files)
                        }
                        _ => parts.push(SnapshotPart {
                            snapshot_id: snapshot_id.clone(),
                            files,
                            verify,
                        }),
                    }
                }
                What::Start(_) | What::Save(_) => {}
            }
        }
        if let Some(base) = base
            && self.keeps(base)
        {
            parts
                .push(SnapshotPart { snapshot_id: base.snapshot_id.clone(), ..Default::default() });
        }
        parts.reverse();
        FileSet { parts }
    }

    fn may_have_written(&self, events: Range<i64>) -> bool {
        let mut unended = self.holds.values().chain(&self.turn_writes_since);
        unended.any(|since| *since < events.end)
            || self.writes.iter().any(|it| it.start < events.end && events.start < it.end)
    }
}
