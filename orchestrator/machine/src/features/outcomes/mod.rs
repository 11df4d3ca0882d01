//! Outcomes: each answer is judged by checks on a copy of the files, then by a grader, and is sent
//! back until it is satisfactory or out of revisions. Whatever cannot be judged has not passed.

mod baseline;
mod copy;
mod evaluation;
mod grader;
#[cfg(test)]
mod tests;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CheckpointPurpose, ModelSettings, OutcomeCriteria, OutcomeOpened, SessionRewound,
    SideCallPurpose, SideCallStarted, StopReason, TurnOptions,
};

use self::baseline::Baseline;
pub use self::copy::{Checks, CopyTask, Origin, Work, WorkResult};
pub use self::evaluation::DEFAULT_MAX_REVISIONS;
use self::evaluation::Judging;
use crate::core::notice::notice_ahead;
use crate::core::side_calls::{Fit, Question};
use crate::core::turn::stop;
use crate::core::workspace::checkpoints::{self, Saving};
use crate::core::{Activity, Boundary, Entry, Feature, Ruling, State, Turn};
use crate::core::{Effect, EffectId, EffectResult, Events};

const TOPIC: &str = "outcome";

pub(crate) struct Outcomes;

impl Feature for Outcomes {
    fn apply(&self, state: &mut State, entry: Entry) {
        baseline::apply(state, entry.kind, entry.id);
        copy::apply(state, entry);
        evaluation::apply(state, entry.kind);
        state.keep_for_turn(entry.kind, TOPIC);
    }

    fn annotate(&self, state: &State, kind: &mut Kind) {
        match kind {
            Kind::WorkspaceChanged(changed) => changed.keeps_baseline = true,
            Kind::TurnEnded(result) => {
                result.evaluation = state.get::<Judging>().evaluation.clone()
            }
            _ => {}
        }
    }

    fn save_point(&self, _: &State, point: &mut SessionRewound) {
        point.keeps_baseline = true;
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        match (at, &turn.options.outcome) {
            (Boundary::BeforeModelCall, criteria) => baseline::amend(state, turn)
                .or_else(|| baseline::report_missed(state).map(|notice| vec![notice]))
                .or_else(|| open(state, turn, criteria.as_ref()?))
                .into(),
            (Boundary::BeforeSteering, Some(criteria)) => {
                evaluation::complete(state, turn, criteria)
            }
            (Boundary::JudgeAnswer, Some(criteria)) => evaluation::judge(state, turn, criteria),
            _ => Ruling::Pass,
        }
    }

    fn other_models(&self, _: &State, options: &TurnOptions, models: &mut Vec<ModelSettings>) {
        let graded = options.outcome.iter().filter(|it| !it.rubric.trim().is_empty());
        models.extend(graded.filter_map(|it| it.grader.clone()));
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        effects.extend(copy::pending(state));
    }

    fn settle(&self, state: &State, _: EffectId, result: EffectResult) -> Events {
        copy::settle(state, result)
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        let Some(turn) = &state.turn else { return };
        activity.needs_sandbox |= turn.options.outcome.is_some() && turn.calls.is_empty();
        if copy::is_in_use(state) {
            activity.keeps_turn_open = true;
            activity.uses_sandbox = true;
        }
    }

    fn side_question(&self, state: &State, call: &SideCallStarted, fit: Fit) -> Option<Question> {
        if call.purpose() == SideCallPurpose::Grade { grader::question(state, fit) } else { None }
    }
}

/// Saves the files that the turn starts from, and tells the agent what counts as done.
fn open(state: &State, turn: &Turn, criteria: &OutcomeCriteria) -> Option<Events> {
    if turn.notices(TOPIC) > 0 {
        return None;
    }
    let opened =
        |opened| vec![Kind::OutcomeOpened(opened), notice_ahead(TOPIC, briefing(criteria))];
    if let Some(unmet) = state.get::<Baseline>().unmet() {
        return Some(opened(unmet.clone()));
    }
    let files = &state.workspace.files;
    let is_uncloned = state.created.repository.is_some() && files.last_checkpoint().is_none();
    let has_tried_saving = state.get::<Judging>().has_tried_saving;
    if (is_uncloned || files.have_failed()) && !files.is_saving() && !has_tried_saving {
        let save = || Some(vec![checkpoints::request(CheckpointPurpose::Unspecified)]);
        return await_sandbox(state, turn).or_else(save);
    }
    Some(match checkpoints::save_now(state, false) {
        Saving::Wait(events) => events,
        Saving::Failed => vec![stop(
            StopReason::EvaluationError,
            "the files that the turn starts from could not be saved",
        )],
        Saving::Saved(checkpoint) => opened(OutcomeOpened { checkpoint }),
    })
}

/// `None` once the sandbox can be used. One that is about to move still serves a turn whose cell or
/// sub-agent holds it, or the turn and the move would wait for each other.
fn await_sandbox(state: &State, turn: &Turn) -> Option<Events> {
    state.workspace.await_running(turn.holds_sandbox(state))
}

/// A path in its simplest form: absolute, or relative to the work folder. `None` if it has `..`, or
/// names the work folder or `/`.
pub fn protected_path(path: &str) -> Option<String> {
    let parts: Vec<&str> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
    let root = if path.starts_with('/') { "/" } else { "" };
    let simplest = format!("{root}{}", parts.join("/"));
    (!parts.is_empty() && !parts.contains(&"..") && simplest != "/workspace").then_some(simplest)
}

fn briefing(OutcomeCriteria { rubric, checks, protected_paths, .. }: &OutcomeCriteria) -> String {
    let parts = [
        (
            "These commands must pass, in a fresh shell on a copy of your sandbox with your home put back",
            checks.join("\n"),
        ),
        ("Changes to these paths are undone in that copy", protected_paths.join("\n")),
        ("A grader applies this rubric", rubric.trim().into()),
    ];
    let mut briefing = String::from("Your work is judged when you answer.");
    for (heading, text) in parts.iter().filter(|(_, text)| !text.is_empty()) {
        briefing += &format!("\n{heading}:\n{text}");
    }
    briefing
}
