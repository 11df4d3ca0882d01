//! Writes and removes the session's files just before the agent's next use of the sandbox, so that
//! giving a file never starts a container.
//!
//! A new file replaces what is at its path. After that it is the agent's to change, so it is written
//! again only if it is missing from files that have gone back to a checkpoint.

use std::collections::BTreeSet;
use std::mem::take;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    FileResource, ReleaseReason, ResourceChanged, ResourcesMounted, ResourcesMounting, RewindScope,
};

use super::{file_of, files};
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
            let work = state.workspace.location().map(|sandbox| (id, Work { sandbox, changes }));
            *state.get_mut() = InFlight(work);
            let progress = state.get_mut::<Progress>();
            progress.unsaved.append(&mut progress.due);
            progress.must_verify = false;
            state.workspace.files.note_write();
        }
        Kind::ResourcesMounted(mounted) => {
            *state.get_mut() = InFlight(None);
            state.get_mut::<Progress>().has_failed |= !mounted.error.is_empty();
        }
        // Most sessions never have a file, and so need no slot.
        _ if *state.get::<Progress>() == Progress::default() && files(state).next().is_none() => {}
        _ => follow_files(state, kind),
    }
}

/// Notes what is saved, and what is lost when the files go back to a checkpoint.
fn follow_files(state: &mut State, kind: &Kind) {
    let progress = state.get_mut::<Progress>();
    match kind {
        Kind::TurnStarted(_) => progress.must_verify |= take(&mut progress.has_failed),
        Kind::CheckpointStarted(_) => progress.saving.append(&mut progress.unsaved),
        Kind::CheckpointFinished(finished) => {
            if finished.error.is_empty() {
                progress.saving.clear();
            }
            progress.must_verify |= !finished.replacement_boot_id.is_empty();
        }
        Kind::SandboxReady(ready) => progress.must_verify |= ready.container_lost,
        Kind::SessionRewound(rewound) => {
            progress.must_verify |= rewound.scope() != RewindScope::Conversation
        }
        Kind::SessionForked(_) => {
            *progress = Progress { due: take(&mut progress.due), ..Default::default() };
            verify(state);
        }
        Kind::SandboxReleased(released) => {
            progress.due.append(&mut progress.unsaved);
            progress.due.append(&mut progress.saving);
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

fn changes(state: &State) -> Vec<Change> {
    let Progress { due, must_verify, .. } = state.get();
    let removed = due.iter().filter(|due| files(state).all(|(path, _)| path != *due));
    let mut changes = Vec::from_iter(removed.map(|path| Change::Remove { path: path.clone() }));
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
