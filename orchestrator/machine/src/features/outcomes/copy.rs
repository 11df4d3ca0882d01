//! The temporary sandbox in which checks are run, and the snapshots that it is made from. Adding
//! uploads to the baseline needs only such snapshots.
//!
//! It is first tried on the same node as the session's own sandbox. Any other node is logged before
//! the copy is made there, and the copy is removed only once its result is logged. So after a crash
//! the next driver finds the same copy, and no check runs twice.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    BaselineAmended, Checkpoint, CopyPlaced, CopyRefused, CopyRemoved, CopyRemoving, Inspection,
    OutcomeCriteria, OutcomeOpened, UploadedFile,
};

use super::baseline::Baseline;
use super::protected_path;
use crate::core::effect::{self, Completion, Recoverable};
use crate::core::slots::slot;
use crate::core::workspace::{Location, SandboxFault};
use crate::core::{Effect, EffectId, EffectResult, Entry, Events, State, time};

const CHECK_TIMEOUT: Duration = Duration::from_secs(600);
/// How many nodes in a row may refuse a copy.
const MAX_REFUSALS: u32 = 5;

/// Work on the copy `sandbox_id`. After a crash it re-attaches to its checks, or else starts again on
/// a fresh copy. It ends as a [`WorkResult`], or as `NotStarted` if the node refuses the copy before
/// anything has run in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub node: String,
    pub sandbox_id: String,
    pub task: CopyTask,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkResult(pub Inspection);

impl Recoverable for Work {
    fn failure(&self, error: String) -> Option<EffectResult> {
        Some(WorkResult(Inspection { error, ..Default::default() }).into())
    }
}

impl Completion for WorkResult {}

#[derive(Clone, Debug, PartialEq)]
pub enum CopyTask {
    Check(Origin, Checks),
    /// Put these files of the source's over the baseline's, and save that as `snapshot_id`. Those that
    /// are not as they were sent are left out, and listed as `changed_files`.
    Amend {
        origin: Origin,
        files: Vec<UploadedFile>,
        snapshot_id: String,
    },
    Remove,
}

/// A copy has the files of `source`, with some put back from `baseline`.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub source: Location,
    pub baseline: Option<Checkpoint>,
    /// Whether its node was chosen for having the most free capacity, so only parking can free more.
    pub may_park: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Checks {
    pub commands: Vec<String>,
    pub protected_paths: Vec<String>,
    pub timeout: Duration,
    pub wants_diff: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Copy {
    #[default]
    None,
    Wanted(Wanted),
    Removing(EffectId, CopyRemoving),
}
slot!(Copy, Turn);

#[derive(Clone, Debug, PartialEq)]
struct Wanted {
    id: EffectId,
    /// `None` while a node is being chosen.
    node: Option<String>,
    refusals: u32,
    source: Location,
    /// The new baseline, for a copy that is to make one.
    amended: Option<Checkpoint>,
}

pub fn apply(state: &mut State, Entry { kind, id, .. }: Entry) {
    let start = |amended| {
        let Some(boot) = state.workspace.boot() else { return Copy::None };
        let node = Some(boot.sandbox.node.clone());
        Copy::Wanted(Wanted { id, node, refusals: 0, source: boot.sandbox, amended })
    };
    let next = match (kind, state.get()) {
        (Kind::EvaluationStarted(_), _) => start(None),
        (Kind::BaselineAmending(amending), _) => start(amending.checkpoint.clone()),
        (Kind::CopyRefused(_), Copy::Wanted(wanted)) => {
            Copy::Wanted(Wanted { id, node: None, refusals: wanted.refusals + 1, ..wanted.clone() })
        }
        (Kind::CopyPlaced(placed), Copy::Wanted(wanted)) => {
            Copy::Wanted(Wanted { id, node: Some(placed.node.clone()), ..wanted.clone() })
        }
        (Kind::CopyRemoving(removing), _) => Copy::Removing(id, removing.clone()),
        (Kind::TurnStopping(_), Copy::Wanted(Wanted { node: None, .. }))
        | (Kind::InspectionFinished(_) | Kind::BaselineAmended(_) | Kind::CopyRemoved(_), _) => {
            Copy::None
        }
        _ => return,
    };
    *state.get_mut() = next;
}

/// Whether a copy is being placed, used or removed.
pub fn is_in_use(state: &State) -> bool {
    *state.get::<Copy>() != Copy::None
}

impl Wanted {
    fn sandbox_id(&self, state: &State) -> String {
        format!("check-{}-{}", state.id, self.id.0)
    }

    fn finish(&self, inspection: Inspection) -> Events {
        let Some(checkpoint) = self.amended.clone() else {
            return vec![Kind::InspectionFinished(inspection)];
        };
        let Inspection { error, changed_files: skipped_paths, .. } = inspection;
        let opened = error.is_empty().then_some(OutcomeOpened { checkpoint: Some(checkpoint) });
        let amended = Kind::BaselineAmended(BaselineAmended { error, skipped_paths });
        [amended].into_iter().chain(opened.map(Kind::OutcomeOpened)).collect()
    }
}

pub fn pending(state: &State) -> Option<(EffectId, Effect)> {
    let turn = state.turn.as_ref()?;
    let wanted = match state.get::<Copy>() {
        Copy::None => return None,
        Copy::Wanted(wanted) => wanted,
        Copy::Removing(id, removing) => {
            let CopyRemoving { node, sandbox_id } = removing.clone();
            let remove = Work { node, sandbox_id, task: CopyTask::Remove };
            return Some((*id, Effect::new(remove)));
        }
    };
    let baseline = state.get::<Baseline>().checkpoint();
    let Some(node) = wanted.node.clone() else {
        // The copy is made from a snapshot of the source, so its node must share that store.
        let snapshot_store_id = wanted.source.snapshot_store_id.clone();
        let checkpoint = Some(Checkpoint { snapshot_store_id, ..Default::default() });
        return Some((wanted.id, Effect::new(effect::Work::PlaceSandbox { checkpoint })));
    };
    let origin = Origin { source: wanted.source.clone(), baseline, may_park: wanted.refusals > 0 };
    let task = match &wanted.amended {
        Some(amended) => CopyTask::Amend {
            origin,
            files: state.get::<Baseline>().amended_files(),
            snapshot_id: amended.snapshot_id.clone(),
        },
        None => CopyTask::Check(origin, checks(turn.options.outcome.as_ref()?)),
    };
    let work = Work { node, sandbox_id: wanted.sandbox_id(state), task }.into();
    Some((wanted.id, Effect { work, cancelled: turn.stopping.is_some() }))
}

fn checks(criteria: &OutcomeCriteria) -> Checks {
    let protected_paths = criteria.protected_paths.iter().filter_map(|path| protected_path(path));
    Checks {
        commands: criteria.checks.clone(),
        protected_paths: protected_paths.collect(),
        timeout: time::span(criteria.check_timeout).unwrap_or(CHECK_TIMEOUT),
        wants_diff: !criteria.rubric.trim().is_empty(),
    }
}

pub fn settle(state: &State, result: EffectResult) -> Events {
    let Some(turn) = &state.turn else { return Vec::new() };
    let Copy::Wanted(wanted) = state.get::<Copy>() else {
        return vec![Kind::CopyRemoved(CopyRemoved {})];
    };
    match result {
        EffectResult::Placed(placed) => vec![Kind::CopyPlaced(CopyPlaced { node: placed.node })],
        EffectResult::NotStarted(SandboxFault::Gone(error))
            if wanted.refusals < MAX_REFUSALS && turn.stopping.is_none() =>
        {
            vec![Kind::CopyRefused(CopyRefused { error })]
        }
        EffectResult::NotStarted(SandboxFault::Gone(error) | SandboxFault::Broken(error)) => {
            wanted.finish(Inspection { error, ..Default::default() })
        }
        result => {
            let Some(WorkResult(inspection)) = result.get().cloned() else { return Vec::new() };
            let removing = wanted.node.clone().map(|node| {
                Kind::CopyRemoving(CopyRemoving { node, sandbox_id: wanted.sandbox_id(state) })
            });
            wanted.finish(inspection).into_iter().chain(removing).collect()
        }
    }
}
