//! Mounts memory stores as folders under `/mnt/memory`. The `memory` feature is a different thing:
//! it recalls short notes into the prompt.
//!
//! A *sync* stores what has changed in the folders, and fetches what others have changed. One runs
//! before a turn's first use of the sandbox, and after everything that may have written there. The
//! turn waits for it, so the model hears of a conflict at its next step. A sync never asks for a
//! sandbox, and a failed one fails no turn: the next makes up for it.
//!
//! What a folder was last synced with is recorded beside it in the sandbox, and so is forked,
//! rewound and lost together with the files. A session that borrows a sandbox leaves syncing to the
//! owner.

#[cfg(test)]
mod tests;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CheckpointPurpose, MemoryStoreMount, MemoryStoresSynced, MemoryStoresSyncing, Session,
    StopReason,
};

use crate::core::calls::OpenCall;
use crate::core::effect::{Completion, Recoverable};
use crate::core::feature::{Priority, Sections, Verdict};
use crate::core::notice::notice_ahead;
use crate::core::slots::slot;
use crate::core::workspace::Location;
use crate::core::{Activity, Boundary, Entry, Feature, Ruling, State, Turn};
use crate::core::{Effect, EffectId, EffectResult, Events};

pub const ROOT: &str = "/mnt/memory";
const TOPIC: &str = "memory_stores";
const MAX_UNREPORTED: usize = 200;

pub(crate) struct MemoryStores;

/// Sync these folders. Retried: a change that the store's history already has is not stored again.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub sandbox: Location,
    pub mounts: Vec<MemoryStoreMount>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkResult(pub MemoryStoresSynced);

impl Recoverable for Work {
    fn failure(&self, error: String) -> Option<EffectResult> {
        let problems = vec![format!("{ROOT} could not be synced: {error}")];
        Some(WorkResult(MemoryStoresSynced { problems, ..Default::default() }).into())
    }
}

impl Completion for WorkResult {}

#[derive(Clone, Debug, Default, PartialEq)]
struct Folders {
    /// Whether a sync has started since the turn began, or last waited for a client.
    are_fresh: bool,
    /// Whether anything may have written to them since the last sync started.
    are_dirty: bool,
    in_flight: Option<(EffectId, Location)>,
}
slot!(Folders, Workspace);

/// Whether the turn has synced. A background process may write afterwards, so it then syncs again
/// at its end.
#[derive(Clone, Debug, Default, PartialEq)]
struct HasSynced(bool);
slot!(HasSynced, Turn);

#[derive(Clone, Debug, Default, PartialEq)]
struct Problems {
    /// Those of the last sync. One that lasts is reported only once.
    known: Vec<String>,
    unreported: Vec<String>,
}
slot!(Problems, Conversation);

impl Feature for MemoryStores {
    fn apply(&self, state: &mut State, Entry { kind, id, .. }: Entry) {
        if state.created.memory_stores.is_empty() || state.workspace.is_borrowed() {
            return;
        }
        if may_write(state, kind) && state.workspace.placement().is_some() {
            state.get_mut::<Folders>().are_dirty = true;
        }
        match kind {
            Kind::TurnStarted(_) | Kind::SandboxReady(_) | Kind::ApprovalGranted(_) => {
                state.get_mut::<Folders>().are_fresh = false
            }
            Kind::MemoryStoresSyncing(_) => {
                let in_flight = state.workspace.location().map(|sandbox| (id, sandbox));
                *state.get_mut() = Folders { are_fresh: true, are_dirty: false, in_flight };
                *state.get_mut() = HasSynced(true);
            }
            Kind::MemoryStoresSynced(synced) => {
                state.get_mut::<Folders>().in_flight = None;
                let Problems { known, unreported } = state.get_mut();
                let new = synced.problems.iter().filter(|problem| !known.contains(problem));
                unreported.extend(new.cloned());
                unreported.truncate(MAX_UNREPORTED);
                known.clone_from(&synced.problems);
            }
            Kind::SandboxReleased(_) => *state.get_mut() = Folders::default(),
            Kind::NoticeAdded(notice) if notice.topic == TOPIC => {
                state.get_mut::<Problems>().unreported.clear()
            }
            _ => {}
        }
    }

    fn background(&self, priority: Priority, state: &State) -> Option<Events> {
        let workspace = &state.workspace;
        let is_due = priority == Priority::First
            && state.get::<Folders>().are_dirty
            && !is_in_flight(state)
            && !state.turn.as_ref().is_some_and(|turn| turn.calls.use_sandbox())
            && (workspace.boot().is_some() || !workspace.is_in_transit());
        is_due.then(start)
    }

    fn rule(&self, at: Boundary, state: &State, _: &Turn) -> Ruling {
        match at {
            Boundary::BeforeSandboxCall | Boundary::BeforeModelCall | Boundary::BeforeTurnEnds
                if is_in_flight(state) =>
            {
                Ruling::WAIT
            }
            Boundary::BeforeSandboxCall if is_stale(state) => Ruling::Emit(start()),
            Boundary::BeforeModelCall => report(state).into(),
            _ => Ruling::Pass,
        }
    }

    /// Holds back every kind of call, so that the session does not wait for a client with its
    /// changes unstored, and a sub-agent finds the folders filled.
    fn gate(&self, state: &State, turn: &Turn, open: &OpenCall, _: &str) -> Verdict {
        let delegates = || turn.catalog(state).get(&open.call.name).is_some_and(|it| it.delegates);
        if is_in_flight(state) {
            Verdict::Consult(Vec::new())
        } else if is_stale(state) && state.workspace.boot().is_some() && delegates() {
            Verdict::Consult(start())
        } else {
            Verdict::Allow
        }
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        let Some((id, sandbox)) = state.get::<Folders>().in_flight.clone() else { return };
        let work = Work { sandbox, mounts: state.created.memory_stores.clone() }.into();
        let stopping = state.turn.as_ref().and_then(|turn| turn.stopping.as_ref());
        let cancelled = stopping.is_some_and(|it| it.stop_reason() != StopReason::Completed);
        effects.push((id, Effect { work, cancelled }));
    }

    fn settle(&self, _: &State, _: EffectId, result: EffectResult) -> Events {
        let Some(WorkResult(synced)) = result.get() else { return Vec::new() };
        vec![Kind::MemoryStoresSynced(synced.clone())]
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        if is_in_flight(state) {
            activity.needs_driver = true;
            activity.uses_sandbox = true;
            activity.writes_files = true;
        }
        activity.keeps_turn_open |= is_in_flight(state) || state.get::<Folders>().are_dirty;
    }

    fn system_prompt(&self, state: &State, turn: &Turn, sections: &mut Sections) {
        let mounts = &state.created.memory_stores;
        if !mounts.is_empty() && turn.catalog(state).uses_sandbox() {
            let list: String = mounts.iter().map(describe).collect();
            sections.main.push(include_str!("prompt.txt").trim_end().to_owned() + &list);
        }
    }

    fn describe(&self, state: &State, session: &mut Session) {
        session.memory_stores.clone_from(&state.created.memory_stores);
    }
}

fn may_write(state: &State, kind: &Kind) -> bool {
    let is_running = state.workspace.boot().is_some();
    match kind {
        Kind::ToolCallStarted(started) => !started.boot_id.is_empty() && !started.only_reads_files,
        Kind::CellResumed(_) | Kind::WorkspaceChanged(_) => true,
        Kind::ThreadWaiting(_) | Kind::ThreadEnded(_) => state.activity().shares_sandbox,
        // The last chances to store what a background process has written.
        Kind::TurnStopping(_) => is_running && state.get::<HasSynced>().0,
        Kind::CheckpointRequested(it) => is_running && it.purpose() == CheckpointPurpose::Park,
        Kind::SessionClosed(_) | Kind::SandboxMoving(_) => is_running,
        _ => false,
    }
}

fn is_in_flight(state: &State) -> bool {
    state.get::<Folders>().in_flight.is_some()
}

fn is_stale(state: &State) -> bool {
    !state.created.memory_stores.is_empty()
        && !state.workspace.is_borrowed()
        && !state.get::<Folders>().are_fresh
}

fn start() -> Events {
    vec![Kind::MemoryStoresSyncing(MemoryStoresSyncing {})]
}

fn report(state: &State) -> Option<Events> {
    let problems = &state.get::<Problems>().unreported;
    if problems.is_empty() {
        return None;
    }
    Some(vec![notice_ahead(TOPIC, format!("Memory stores:\n- {}", problems.join("\n- ")))])
}

fn describe(mount: &MemoryStoreMount) -> String {
    let access = if mount.read_only { "read-only" } else { "read and write" };
    let mut text = format!("\n- {} ({access}): {}", mount.path, mount.display_name);
    for (label, value) in [("Holds", &mount.description), ("Instructions", &mount.instructions)] {
        if !value.is_empty() {
            text += &format!("\n  {label}: {value}");
        }
    }
    text
}
