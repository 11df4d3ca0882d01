//! Writes and removes the session's files just before the agent's next use of the sandbox, so that
//! giving a file never starts a container.
//!
//! A new file replaces what is at its path. After that it is the agent's to change, so it is written
//! again only if it is missing from files that have gone back to a checkpoint. Only a file
//! that is known to have been written is removed, since anything else at its path is not ours.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    FileResource, ReleaseReason, ResourceChanged, ResourcesMounted, ResourcesMounting, RewindScope,
};

use super::{fallback, file_of, files, moved_note};
use crate::core::effect::{Completion, Recoverable};
use crate::core::slots::slot;
use crate::core::workspace::Location;
use crate::core::{Effect, EffectId, EffectResult, Entry, Ruling, State};

/// Make these changes, removals first. Retried, since no command runs in between.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub sandbox: Location,
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Remove { path: String },
    Write { path: String, file: FileResource, keep_existing: bool },
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkResult(pub ResourcesMounted);

impl Recoverable for Work {
    fn failure(&self, error: String) -> Option<EffectResult> {
        Some(WorkResult(ResourcesMounted { error, ..Default::default() }).into())
    }
}

impl Completion for WorkResult {}

/// The path of each file that has been written, and where it went.
type Written = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
struct Progress {
    /// The paths where a file has been added or removed.
    due: BTreeSet<String>,
    /// Whether any other file may be missing.
    must_verify: bool,
    /// The paths that have been changed since the latest checkpoint began.
    unsaved: BTreeSet<String>,
    /// Those that only a checkpoint under way, or one that failed, has.
    saving: BTreeSet<String>,
    /// The next turn then tries again.
    has_failed: bool,
    written: Written,
    /// `written` as it was when the latest checkpoint began.
    written_saving: Written,
    /// `written` as the latest good checkpoint has it.
    written_saved: Written,
}
slot!(Progress, Lineage);

#[derive(Clone, Debug, Default, PartialEq)]
struct InFlight(Option<(EffectId, Work)>);
slot!(InFlight, Workspace);

/// Runs after the list of resources has taken in the event.
pub fn apply(state: &mut State, Entry { kind, id, .. }: Entry) {
    match kind {
        // A sub-agent starts with its parent's files, in which these may have been edited.
        Kind::SessionCreated(created) if created.parent.is_some() => verify(state),
        Kind::SessionCreated(created) => {
            for file in &created.files {
                state.get_mut::<Progress>().due.insert(file.path.clone());
            }
        }
        Kind::ResourceChanged(ResourceChanged { resource: Some(resource), .. })
            if file_of(resource).is_some() =>
        {
            state.get_mut::<Progress>().due.insert(resource.path.clone());
        }
        Kind::ResourcesMounting(_) => {
            let changes = changes(state);
            let removed = BTreeSet::from_iter(removals(state).map(|(path, _)| path.clone()));
            let work = state.workspace.location().map(|sandbox| (id, Work { sandbox, changes }));
            *state.get_mut() = InFlight(work);
            let progress = state.get_mut::<Progress>();
            progress.written.retain(|path, _| !removed.contains(path));
            progress.unsaved.append(&mut progress.due);
            progress.must_verify = false;
            state.workspace.files.note_write();
        }
        Kind::ResourcesMounted(mounted) => {
            let InFlight(work) = take(state.get_mut::<InFlight>());
            let progress = state.get_mut::<Progress>();
            progress.has_failed |= !mounted.error.is_empty();
            if let Some((_, work)) = work {
                note_written(&mut progress.written, work, mounted);
            }
        }
        // Most sessions never have a file, and so need no slot.
        _ if *state.get::<Progress>() == Progress::default() && files(state).next().is_none() => {}
        _ => follow_files(state, kind),
    }
}

/// After a failure it is not known which files were written, apart from those that were moved.
fn note_written(written: &mut Written, work: Work, mounted: &ResourcesMounted) {
    for change in work.changes {
        let Change::Write { path, keep_existing, .. } = change else { continue };
        if mounted.moved.contains(&moved_note(&path)) {
            written.insert(path.clone(), fallback(&path));
        } else if !keep_existing && mounted.error.is_empty() {
            written.insert(path.clone(), path);
        }
    }
}

/// Notes what is saved, and what is lost when the files go back to a checkpoint.
fn follow_files(state: &mut State, kind: &Kind) {
    let progress = state.get_mut::<Progress>();
    match kind {
        Kind::TurnStarted(_) => progress.must_verify |= take(&mut progress.has_failed),
        Kind::CheckpointStarted(_) => {
            progress.saving.append(&mut progress.unsaved);
            progress.written_saving.clone_from(&progress.written);
        }
        Kind::CheckpointFinished(finished) => {
            if finished.error.is_empty() {
                progress.saving.clear();
                progress.written_saved.clone_from(&progress.written_saving);
            }
            progress.must_verify |= !finished.replacement_boot_id.is_empty();
        }
        Kind::SandboxReady(ready) => progress.must_verify |= ready.container_lost,
        Kind::SessionRewound(rewound) => {
            progress.must_verify |= rewound.scope() != RewindScope::Conversation
        }
        Kind::SessionForked(_) => {
            *progress = Progress {
                due: take(&mut progress.due),
                written_saved: progress.written.clone(),
                written: take(&mut progress.written),
                ..Default::default()
            };
            verify(state);
        }
        Kind::SandboxReleased(released) => {
            progress.due.append(&mut progress.unsaved);
            progress.due.append(&mut progress.saving);
            progress.written.clone_from(&progress.written_saved);
            progress.must_verify |= released.reason() == ReleaseReason::Abandoned;
            *state.get_mut() = InFlight(None);
        }
        _ => {}
    }
}

fn verify(state: &mut State) {
    if files(state).next().is_some() {
        state.get_mut::<Progress>().must_verify = true;
    }
}

/// The written files that have been taken back: the path of each, and where it went.
fn removals(state: &State) -> impl Iterator<Item = (&String, &String)> {
    let Progress { due, written, .. } = state.get();
    let removed = due.iter().filter(move |due| files(state).all(|(path, _)| path != *due));
    removed.filter_map(move |path| written.get_key_value(path))
}

fn changes(state: &State) -> Vec<Change> {
    let Progress { due, must_verify, .. } = state.get();
    let removed = removals(state).map(|(_, place)| Change::Remove { path: place.clone() });
    let mut changes = Vec::from_iter(removed);
    for (path, file) in files(state) {
        let keep_existing = !due.contains(path);
        if *must_verify || !keep_existing {
            changes.push(Change::Write { path: path.clone(), file: file.clone(), keep_existing });
        }
    }
    changes
}

/// The owner of a shared sandbox has done this before it lends it.
pub fn rule(state: &State) -> Ruling {
    if is_in_flight(state) {
        Ruling::WAIT
    } else if state.workspace.is_borrowed() || changes(state).is_empty() {
        Ruling::Pass
    } else {
        Ruling::Emit(vec![Kind::ResourcesMounting(ResourcesMounting {})])
    }
}

pub fn pending(state: &State) -> Option<(EffectId, Effect)> {
    let (id, work) = state.get::<InFlight>().0.clone()?;
    Some((id, Effect::new(work)))
}

pub fn is_in_flight(state: &State) -> bool {
    state.get::<InFlight>().0.is_some()
}
