//! The evaluation of one answer: run the checks, ask the grader, and act on the verdict.

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Evaluation, EvaluationStarted, EvaluationVerdict, Inspection, OutcomeCriteria, SideCallPurpose,
    StopReason,
};

use super::{await_sandbox, baseline, copy, grader};
use crate::core::side_calls::{self, Status};
use crate::core::slots::slot;
use crate::core::turn::stop;
use crate::core::{Events, Ruling, State, Turn, calls, held, settings};

pub const DEFAULT_MAX_REVISIONS: i32 = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Judging {
    pub has_tried_saving: bool,
    /// Why uploads cannot be added to the baseline in this turn.
    pub amend_error: Option<String>,
    attempt: i32,
    /// The event that gave the answer that is being judged.
    answer: i64,
    pub inspection: Option<Inspection>,
    /// The latest verdict, as clients may see it.
    pub evaluation: Option<Evaluation>,
    held_feedback: String,
}
slot!(Judging, Turn);

pub fn apply(state: &mut State, kind: &Kind) {
    let Some(answer) = state.turn.as_ref().map(|turn| turn.answer.sequence) else { return };
    if let Kind::EvaluationStarted(_) | Kind::EvaluationFinished(_) | Kind::TurnStopping(_) = kind {
        state.session.side_calls.close(SideCallPurpose::Grade);
    }
    let judging = state.get_mut::<Judging>();
    match kind {
        Kind::CheckpointStarted(_) => judging.has_tried_saving = true,
        Kind::SandboxReady(_) => judging.amend_error = None,
        Kind::SandboxFailed(failed) => judging.amend_error = Some(failed.error.clone()),
        Kind::BaselineAmended(amended) if !amended.error.is_empty() => {
            judging.amend_error = Some(amended.error.clone())
        }
        Kind::EvaluationStarted(started) => {
            judging.attempt = started.attempt;
            judging.answer = answer;
            judging.inspection = None;
        }
        Kind::InspectionFinished(inspection) => judging.inspection = Some(inspection.clone()),
        Kind::EvaluationFinished(evaluation) => {
            let mut evaluation = evaluation.clone();
            judging.held_feedback = std::mem::take(&mut evaluation.held_feedback);
            judging.evaluation = Some(evaluation);
        }
        _ => {}
    }
}

/// Takes an evaluation that has begun to its verdict. That comes before anything can send the agent
/// back to work, or the agent would change the files while they are being judged.
pub fn complete(state: &State, turn: &Turn, criteria: &OutcomeCriteria) -> Ruling {
    let judging = state.get::<Judging>();
    if judging.evaluation.as_ref().map_or(0, |done| done.attempt) >= judging.attempt {
        Ruling::Pass
    } else if copy::is_in_use(state) {
        Ruling::WAIT
    } else {
        Ruling::Emit(evaluate(state, turn, criteria))
    }
}

/// Begins an evaluation of the current answer, or acts on its verdict.
pub fn judge(state: &State, turn: &Turn, criteria: &OutcomeCriteria) -> Ruling {
    let judging = state.get::<Judging>();
    let evaluation = match &judging.evaluation {
        Some(evaluation) if judging.answer == turn.answer.sequence => evaluation,
        _ => return Ruling::Emit(begin(state, turn, criteria, judging.attempt + 1)),
    };
    let feedback = &evaluation.feedback;
    let max = criteria.max_revisions.unwrap_or(DEFAULT_MAX_REVISIONS);
    Ruling::Emit(vec![match evaluation.verdict() {
        EvaluationVerdict::Satisfied => return Ruling::Pass,
        EvaluationVerdict::NeedsRevision if judging.attempt <= max => {
            let is_held = !judging.held_feedback.is_empty();
            let feedback = if is_held { &judging.held_feedback } else { feedback };
            held::tell("revision", format!("The work needs revising. {feedback}"), is_held)
        }
        EvaluationVerdict::NeedsRevision => stop(
            StopReason::OutcomeNotMet,
            format!("the work is not done, and no more revisions are allowed: {feedback}"),
        ),
        EvaluationVerdict::Failed => {
            stop(StopReason::OutcomeNotMet, format!("the grader failed the work: {feedback}"))
        }
        _ => stop(StopReason::EvaluationError, format!("the work could not be judged: {feedback}")),
    }])
}

fn begin(state: &State, turn: &Turn, criteria: &OutcomeCriteria, attempt: i32) -> Events {
    if let Some(events) = calls::stop_cell(turn).or_else(|| baseline::amend(state, turn)) {
        return events;
    }
    let workspace = &state.workspace;
    let has_files = workspace.location().is_some() || workspace.files.last_checkpoint().is_some();
    if (has_files || !criteria.checks.is_empty())
        && let Some(events) = await_sandbox(state, turn)
    {
        return events;
    }
    vec![Kind::EvaluationStarted(EvaluationStarted { attempt })]
}

/// The verdict, once the checks have run. If they passed and there is a rubric, the grader is asked
/// first.
fn evaluate(state: &State, turn: &Turn, criteria: &OutcomeCriteria) -> Events {
    let judging = state.get::<Judging>();
    let Inspection { checks, error, changed_files, deleted_files, unlisted_files, .. } =
        judging.inspection.clone().unwrap_or_default();
    let mut evaluation = Evaluation {
        attempt: judging.attempt,
        changed_files,
        deleted_files,
        unlisted_files,
        ..Default::default()
    };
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
        None => match side_calls::status(state, SideCallPurpose::Grade) {
            Status::None => {
                let model = settings::instead(criteria.grader.clone(), &turn.model);
                return vec![side_calls::start(SideCallPurpose::Grade, model, 0)];
            }
            Status::Running => return Vec::new(),
            Status::Ended(ended) => {
                evaluation.usage = ended.usage;
                match ended.reply.map(grader::read) {
                    Ok((verdict, feedback)) => {
                        let public = held::comment(state, turn, &feedback);
                        if public != feedback {
                            evaluation.held_feedback = feedback;
                        }
                        (verdict, public)
                    }
                    Err(error) => (EvaluationVerdict::GraderError, error.into()),
                }
            }
        },
    };
    vec![Kind::EvaluationFinished(Evaluation { verdict: verdict.into(), feedback, ..evaluation })]
}
