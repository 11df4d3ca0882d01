//! The throwaway sandbox in which checks are run, or uploads are added to the baseline.
//!
//! It is first tried beside the session's own sandbox. Any other node is logged before the copy is
//! made there, and the copy is removed only once its result is logged. So after a crash a successor
//! finds the same copy, and no check runs twice.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    BaselineAmended, Checkpoint, CopyPlaced, CopyRefused, CopyRemoved, CopyRemoving, Inspection,
    OutcomeCriteria, OutcomeOpened, UploadedFile,
};

use super::workspace_path;
use crate::{Effect, EffectId, Events, Location, Outcome, SandboxFault, State, Work, time};

const CHECK_TIMEOUT: Duration = Duration::from_secs(600);
/// How many nodes in a row may turn a copy away.
const MAX_REFUSALS: u32 = 5;

/// Work on the copy `sandbox_id`. It ends as [`Outcome::Inspected`], or as [`Outcome::NotStarted`] if
/// the node turns the copy away before anything has run in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Inspect {
    pub node: String,
    pub sandbox_id: String,
    pub task: CopyTask,
}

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

/// A copy starts from `baseline`, and is given files from `source`.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub source: Location,
    pub baseline: Option<Checkpoint>,
    /// Whether its node was chosen for having the most room, so that parking is the only way to more.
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
pub enum Copy {
    #[default]
    None,
    Wanted(Wanted),
    Removing(EffectId, CopyRemoving),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    id: EffectId,
    /// `None` while one is being chosen.
    node: Option<String>,
    refusals: u32,
    source: Location,
    /// The new baseline, for a copy that is to make one.
    amended: Option<Checkpoint>,
}

impl Copy {
    pub fn apply(&mut self, kind: &Kind, id: EffectId, source: impl FnOnce() -> Option<Location>) {
        let start = |amended| {
            let Some(source) = source() else { return Self::None };
            let node = Some(source.node.clone());
            Self::Wanted(Wanted { id, node, refusals: 0, source, amended })
        };
        match (kind, &mut *self) {
            (Kind::EvaluationStarted(_), _) => *self = start(None),
            (Kind::BaselineAmending(amending), _) => *self = start(amending.checkpoint.clone()),
            (Kind::CopyRefused(_), Self::Wanted(wanted)) => {
                (wanted.id, wanted.node) = (id, None);
                wanted.refusals += 1;
            }
            (Kind::CopyPlaced(placed), Self::Wanted(wanted)) => {
                (wanted.id, wanted.node) = (id, Some(placed.node.clone()))
            }
            (Kind::CopyRemoving(removing), _) => *self = Self::Removing(id, removing.clone()),
            (Kind::TurnStopping(_), Self::Wanted(Wanted { node: None, .. }))
            | (Kind::InspectionFinished(_) | Kind::BaselineAmended(_) | Kind::CopyRemoved(_), _) => {
                *self = Self::None
            }
            _ => {}
        }
    }

    pub fn effect_id(&self) -> Option<EffectId> {
        match self {
            Self::None => None,
            Self::Wanted(Wanted { id, .. }) | Self::Removing(id, _) => Some(*id),
        }
    }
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
    let wanted = match &turn.judging.copy {
        Copy::None => return None,
        Copy::Wanted(wanted) => wanted,
        Copy::Removing(id, removing) => {
            let CopyRemoving { node, sandbox_id } = removing.clone();
            let remove = Inspect { node, sandbox_id, task: CopyTask::Remove };
            return Some((*id, Work::Inspect(remove).into()));
        }
    };
    let baseline = state.baseline.checkpoint();
    let Some(node) = wanted.node.clone() else {
        let checkpoint = wanted.amended.clone().or(baseline);
        return Some((wanted.id, Work::PlaceSandbox { checkpoint }.into()));
    };
    let origin = Origin { source: wanted.source.clone(), baseline, may_park: wanted.refusals > 0 };
    let task = match &wanted.amended {
        Some(amended) => CopyTask::Amend {
            origin,
            files: state.baseline.amended_files(),
            snapshot_id: amended.snapshot_id.clone(),
        },
        None => CopyTask::Check(origin, checks(turn.options.outcome.as_ref()?)),
    };
    let work = Work::Inspect(Inspect { node, sandbox_id: wanted.sandbox_id(state), task });
    Some((wanted.id, Effect { work, cancelled: turn.stopping.is_some() }))
}

fn checks(criteria: &OutcomeCriteria) -> Checks {
    let protected_paths = criteria.protected_paths.iter().filter_map(|path| workspace_path(path));
    Checks {
        commands: criteria.checks.clone(),
        protected_paths: protected_paths.collect(),
        timeout: time::span(criteria.check_timeout).unwrap_or(CHECK_TIMEOUT),
        wants_diff: !criteria.rubric.trim().is_empty(),
    }
}

/// Whether `id` is the effect that [`pending`] gives.
pub fn has(state: &State, id: EffectId) -> bool {
    state.turn.as_ref().is_some_and(|turn| turn.judging.copy.effect_id() == Some(id))
}

pub fn settle(state: &State, outcome: Outcome) -> Events {
    let Some(turn) = &state.turn else { return Vec::new() };
    let Copy::Wanted(wanted) = &turn.judging.copy else {
        return vec![Kind::CopyRemoved(CopyRemoved {})];
    };
    match outcome {
        Outcome::Placed(placed) => vec![Kind::CopyPlaced(CopyPlaced { node: placed.node })],
        Outcome::NotStarted(SandboxFault::Gone(error))
            if wanted.refusals < MAX_REFUSALS && turn.stopping.is_none() =>
        {
            vec![Kind::CopyRefused(CopyRefused { error })]
        }
        Outcome::NotStarted(SandboxFault::Gone(error) | SandboxFault::Broken(error)) => {
            wanted.finish(Inspection { error, ..Default::default() })
        }
        Outcome::Inspected(inspection) => {
            let removing = wanted.node.clone().map(|node| {
                Kind::CopyRemoving(CopyRemoving { node, sandbox_id: wanted.sandbox_id(state) })
            });
            wanted.finish(inspection).into_iter().chain(removing).collect()
        }
        _ => Vec::new(),
    }
}
