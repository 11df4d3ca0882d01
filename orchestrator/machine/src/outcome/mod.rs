//! Outcomes: each answer is judged by checks on a copy of the files, then by a grader, and sent back
//! until it is satisfied or out of revisions. Whatever cannot be judged has not passed.

mod grader;

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Checkpoint, CheckpointPurpose, Evaluation, EvaluationStarted, EvaluationVerdict, Inspection,
    OutcomeCriteria, OutcomeOpened, RewindScope, SideCallPurpose, StopReason,
};

pub use self::grader::question;
use crate::sandbox::checkpoints::{self, Saving};
use crate::seams::{Ruling, notice, notice_ahead};
use crate::side::{self, Status};
use crate::turn::{Turn, stop};
use crate::{Effect, EffectId, Events, Location, State, Work, calls, settings, time};

pub const TOPIC: &str = "outcome";
const MAX_REVISIONS: i32 = 3;
const CHECK_TIMEOUT: Duration = Duration::from_secs(600);

/// Copy `source`'s workspace into a sandbox that starts from `baseline`, and run the checks there.
#[derive(Clone, Debug, PartialEq)]
pub struct Inspect {
    pub source: Location,
    pub baseline: Option<Checkpoint>,
    pub checks: Vec<String>,
    pub protected_paths: Vec<String>,
    pub timeout: Duration,
    pub wants_changes: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Judging {
    opened: Option<OutcomeOpened>,
    has_tried_saving: bool,
    attempt: i32,
    /// The event that gave the answer in hand.
    answer: i64,
    inspecting: Option<(EffectId, Location)>,
    inspection: Option<Inspection>,
    pub evaluation: Option<Evaluation>,
}

impl Judging {
    pub fn apply(
        &mut self,
        kind: &Kind,
        id: EffectId,
        answer: i64,
        sandbox: impl FnOnce() -> Option<Location>,
    ) {
        match kind {
            Kind::CheckpointStarted(_) => self.has_tried_saving = true,
            Kind::OutcomeOpened(opened) => self.opened = Some(opened.clone()),
            Kind::EvaluationStarted(started) => {
                (self.attempt, self.answer, self.inspection) = (started.attempt, answer, None);
                self.inspecting = sandbox().map(|sandbox| (id, sandbox));
            }
            Kind::InspectionFinished(inspection) => {
                (self.inspecting, self.inspection) = (None, Some(inspection.clone()))
            }
            Kind::EvaluationFinished(evaluation) => self.evaluation = Some(evaluation.clone()),
            _ => {}
        }
    }

    pub fn is_inspecting(&self) -> bool {
        self.inspecting.is_some()
    }
}

/// The starting point of an outcome that has not been met. The next one starts there too, or what
/// the agent did to protected paths meanwhile would count as given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unmet(Option<OutcomeOpened>);

impl Unmet {
    pub fn apply(&mut self, kind: &Kind) {
        match kind {
            Kind::OutcomeOpened(opened) => self.0 = Some(opened.clone()),
            // A verdict alone settles nothing, since a steer can send the agent back to work.
            Kind::TurnEnded(result) if !result.success || result.evaluation.is_none() => {}
            Kind::SessionRewound(rewound) if rewound.scope() == RewindScope::Conversation => {}
            Kind::TurnEnded(_)
            | Kind::WorkspaceChanged(_)
            | Kind::SessionRewound(_)
            | Kind::SessionForked(_) => self.0 = None,
            _ => {}
        }
    }
}

/// Saves the files that the turn starts from, and tells the agent what done means.
pub fn open(state: &State, turn: &Turn) -> Ruling {
    let Some(criteria) = turn.options.outcome.as_ref().filter(|_| turn.judging.opened.is_none())
    else {
        return Ruling::Pass;
    };
    let opened =
        |opened| vec![Kind::OutcomeOpened(opened), notice_ahead(TOPIC, briefing(criteria))];
    if let Some(unmet) = &state.unmet.0 {
        return Ruling::Emit(opened(unmet.clone()));
    }
    let files = &state.sandbox.files;
    let is_uncloned = state.created.repository.is_some() && files.last_checkpoint().is_none();
    if (is_uncloned || files.have_failed()) && !files.is_saving() && !turn.judging.has_tried_saving
    {
        return Ruling::Emit(
            await_sandbox(state)
                .unwrap_or(vec![checkpoints::request(CheckpointPurpose::Unspecified)]),
        );
    }
    Ruling::Emit(match checkpoints::save_now(state, false) {
        Saving::Wait(events) => events,
        Saving::Failed => vec![stop(
            StopReason::EvaluationError,
            "the files that the turn starts from could not be saved",
        )],
        Saving::Saved(checkpoint) => opened(OutcomeOpened { checkpoint }),
    })
}

/// An evaluation that has begun gets its verdict before a steer or a goal sends the agent back to
/// work, or the agent would change the files while they are being judged.
pub fn reach_verdict(state: &State, turn: &Turn) -> Ruling {
    let judging = &turn.judging;
    let judged = judging.evaluation.as_ref().map_or(0, |done| done.attempt);
    match turn.options.outcome.as_ref().filter(|_| judged < judging.attempt) {
        None => Ruling::Pass,
        Some(_) if judging.is_inspecting() => Ruling::WAIT,
        Some(criteria) => Ruling::Emit(evaluate(state, turn, criteria)),
    }
}

/// Begins an evaluation of the answer in hand, or acts on its verdict.
pub fn judge(state: &State, turn: &Turn) -> Ruling {
    let Some(criteria) = &turn.options.outcome else { return Ruling::Pass };
    let judging = &turn.judging;
    let Some(evaluation) =
        judging.evaluation.as_ref().filter(|_| judging.answer == turn.answer.sequence)
    else {
        let sandbox = &state.sandbox;
        let has_files = sandbox.location().is_some() || sandbox.files.last_checkpoint().is_some();
        let needs_sandbox = has_files || !criteria.checks.is_empty();
        let first =
            calls::stop_cell(turn).or_else(|| await_sandbox(state).filter(|_| needs_sandbox));
        let started = Kind::EvaluationStarted(EvaluationStarted { attempt: judging.attempt + 1 });
        return Ruling::Emit(first.unwrap_or(vec![started]));
    };
    let (feedback, max) = (&evaluation.feedback, criteria.max_revisions.unwrap_or(MAX_REVISIONS));
    Ruling::Emit(vec![match evaluation.verdict() {
        EvaluationVerdict::Satisfied => return Ruling::Pass,
        EvaluationVerdict::NeedsRevision if judging.attempt <= max => {
            notice("revision", format!("The work needs revising. {feedback}"))
        }
        EvaluationVerdict::NeedsRevision => stop(
            StopReason::OutcomeNotMet,
            format!("the work is not done, and no revision is left of {max}: {feedback}"),
        ),
        EvaluationVerdict::Failed => {
            stop(StopReason::OutcomeNotMet, format!("the grader failed the work: {feedback}"))
        }
        _ => stop(StopReason::EvaluationError, format!("the work could not be judged: {feedback}")),
    }])
}

fn evaluate(state: &State, turn: &Turn, criteria: &OutcomeCriteria) -> Events {
    let Inspection { checks, error, .. } = turn.judging.inspection.clone().unwrap_or_default();
    let mut usage = None;
    let (verdict, feedback) = match checks.iter().find(|check| !check.passed) {
        Some(failed) => (
            EvaluationVerdict::NeedsRevision,
            format!("The check `{}` failed:\n{}", failed.command, failed.output),
        ),
        None if !error.is_empty() || checks.len() != criteria.checks.len() => {
            (EvaluationVerdict::CheckError, error)
        }
        None if criteria.rubric.trim().is_empty() => {
            (EvaluationVerdict::Satisfied, "Every check passed.".into())
        }
        None => match side::status(state, SideCallPurpose::Grade) {
            Status::None => {
                return vec![side::start(
                    SideCallPurpose::Grade,
                    settings::instead(criteria.grader.clone(), &turn.model),
                    0,
                )];
            }
            Status::Running => return Vec::new(),
            Status::Ended(ended) => {
                usage = ended.usage;
                ended.reply.map_or_else(
                    |error| (EvaluationVerdict::GraderError, error.into()),
                    grader::read,
                )
            }
        },
    };
    let attempt = turn.judging.attempt;
    vec![Kind::EvaluationFinished(Evaluation { attempt, verdict: verdict.into(), feedback, usage })]
}

pub fn pending(state: &State) -> Option<(EffectId, Effect)> {
    let turn = state.turn.as_ref()?;
    let ((id, source), criteria) =
        turn.judging.inspecting.clone().zip(turn.options.outcome.as_ref())?;
    let work = Work::Inspect(Inspect {
        source,
        baseline: turn.judging.opened.clone().and_then(|opened| opened.checkpoint),
        checks: criteria.checks.clone(),
        protected_paths: criteria
            .protected_paths
            .iter()
            .filter_map(|path| workspace_path(path))
            .collect(),
        timeout: time::span(criteria.check_timeout).unwrap_or(CHECK_TIMEOUT),
        wants_changes: !criteria.rubric.trim().is_empty(),
    });
    Some((id, Effect { work, cancelled: turn.stopping.is_some() }))
}

/// A path's plainest form, relative to the workspace. `None` unless it is inside it.
pub fn workspace_path(path: &str) -> Option<String> {
    let relative = path.strip_prefix("/workspace/").unwrap_or(path);
    let parts: Vec<&str> = relative.split('/').filter(|part| !["", "."].contains(part)).collect();
    (!relative.starts_with('/') && !parts.is_empty() && !parts.contains(&".."))
        .then(|| parts.join("/"))
}

/// `None` once the sandbox is running.
fn await_sandbox(state: &State) -> Option<Events> {
    state
        .sandbox
        .usable_boot(false)
        .is_none()
        .then(|| state.sandbox.request(false).unwrap_or_default())
}

fn briefing(OutcomeCriteria { rubric, checks, protected_paths, .. }: &OutcomeCriteria) -> String {
    let parts = [
        ("These commands must pass, in a fresh shell on a copy of /workspace", checks.join("\n")),
        ("Changes to these paths are undone in that copy", protected_paths.join("\n")),
        ("A grader applies this rubric", rubric.trim().into()),
    ];
    let parts = parts.iter().filter(|(_, text)| !text.is_empty());
    parts.fold("Your work is judged when you answer.".into(), |all, (heading, text)| {
        format!("{all}\n{heading}:\n{text}")
    })
}

#[cfg(test)]
mod tests {
    use berth_api::v1::TurnResult;

    use super::*;

    #[test]
    fn only_a_turn_that_ends_with_its_outcome_met_gives_up_the_starting_point() {
        let satisfied =
            Evaluation { verdict: EvaluationVerdict::Satisfied.into(), ..Default::default() };
        for (success, is_judged, is_kept) in
            [(true, true, false), (false, true, true), (true, false, true)]
        {
            let evaluation = is_judged.then(|| satisfied.clone());
            let mut unmet = Unmet(Some(OutcomeOpened::default()));
            if is_judged {
                unmet.apply(&Kind::EvaluationFinished(satisfied.clone()));
            }
            unmet.apply(&Kind::TurnEnded(TurnResult { success, evaluation, ..Default::default() }));
            assert_eq!(unmet.0.is_some(), is_kept, "{success}, {is_judged}");
        }
    }
}
