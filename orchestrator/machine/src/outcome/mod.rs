//! Outcomes: each answer is judged by checks on a copy of the files, then by a grader, and sent back
//! until it is satisfied or out of revisions. Whatever cannot be judged has not passed.

pub mod baseline;
pub mod copy;
mod grader;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CheckpointPurpose, Evaluation, EvaluationStarted, EvaluationVerdict, Inspection,
    OutcomeCriteria, OutcomeOpened, SideCallPurpose, StopReason,
};

use self::copy::Copy;
pub use self::grader::question;
use crate::sandbox::checkpoints::{self, Saving};
use crate::seams::{Ruling, notice_ahead};
use crate::side::{self, Status};
use crate::turn::{Turn, stop};
use crate::{EffectId, Events, Location, State, calls, held, settings};

pub const TOPIC: &str = "outcome";
const MAX_REVISIONS: i32 = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Judging {
    has_tried_saving: bool,
    /// Why uploads cannot be added to the baseline in this turn.
    amend_error: Option<String>,
    attempt: i32,
    /// The event that gave the answer in hand.
    answer: i64,
    copy: Copy,
    inspection: Option<Inspection>,
    /// As clients may see it.
    pub evaluation: Option<Evaluation>,
    held_feedback: String,
}

impl Judging {
    pub fn apply(
        &mut self,
        kind: &Kind,
        id: EffectId,
        answer: i64,
        sandbox: impl FnOnce() -> Option<Location>,
    ) {
        self.copy.apply(kind, id, sandbox);
        match kind {
            Kind::CheckpointStarted(_) => self.has_tried_saving = true,
            Kind::SandboxReady(_) => self.amend_error = None,
            Kind::SandboxFailed(failed) => self.amend_error = Some(failed.error.clone()),
            Kind::BaselineAmended(amended) if !amended.error.is_empty() => {
                self.amend_error = Some(amended.error.clone())
            }
            Kind::EvaluationStarted(started) => {
                (self.attempt, self.answer, self.inspection) = (started.attempt, answer, None)
            }
            Kind::InspectionFinished(inspection) => self.inspection = Some(inspection.clone()),
            Kind::EvaluationFinished(evaluation) => {
                let mut evaluation = evaluation.clone();
                self.held_feedback = std::mem::take(&mut evaluation.held_feedback);
                self.evaluation = Some(evaluation);
            }
            _ => {}
        }
    }

    /// Whether a throwaway sandbox is being placed, used or removed.
    pub fn is_inspecting(&self) -> bool {
        self.copy.effect_id().is_some()
    }
}

/// Saves the files that the turn starts from, and tells the agent what done means.
pub fn open(state: &State, turn: &Turn) -> Ruling {
    if let Some(events) = baseline::amend(state, turn) {
        return Ruling::Emit(events);
    }
    if let Some(notice) = baseline::report_missed(state) {
        return Ruling::Emit(vec![notice]);
    }
    let Some(criteria) = &turn.options.outcome else { return Ruling::Pass };
    if turn.notices(TOPIC) > 0 {
        return Ruling::Pass;
    }
    let opened =
        |opened| vec![Kind::OutcomeOpened(opened), notice_ahead(TOPIC, briefing(criteria))];
    if let Some(unmet) = state.baseline.unmet() {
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
        let first = calls::stop_cell(turn)
            .or_else(|| baseline::amend(state, turn))
            .or_else(|| await_sandbox(state).filter(|_| needs_sandbox));
        let started = Kind::EvaluationStarted(EvaluationStarted { attempt: judging.attempt + 1 });
        return Ruling::Emit(first.unwrap_or(vec![started]));
    };
    let (feedback, max) = (&evaluation.feedback, criteria.max_revisions.unwrap_or(MAX_REVISIONS));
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

fn evaluate(state: &State, turn: &Turn, criteria: &OutcomeCriteria) -> Events {
    let Inspection { checks, error, changed_files, deleted_files, unlisted_files, .. } =
        turn.judging.inspection.clone().unwrap_or_default();
    let mut usage = None;
    let mut held_feedback = String::new();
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
                match ended.reply.map(grader::read) {
                    Ok((verdict, feedback)) => {
                        let public = held::comment(state, turn, &feedback);
                        if public != feedback {
                            held_feedback = feedback;
                        }
                        (verdict, public)
                    }
                    Err(error) => (EvaluationVerdict::GraderError, error.into()),
                }
            }
        },
    };
    vec![Kind::EvaluationFinished(Evaluation {
        attempt: turn.judging.attempt,
        verdict: verdict.into(),
        feedback,
        usage,
        changed_files,
        deleted_files,
        unlisted_files,
        held_feedback,
    })]
}

/// A path's plainest form, relative to the workspace. `None` unless it is inside it.
pub fn workspace_path(path: &str) -> Option<String> {
    let relative = path.strip_prefix("/workspace/").unwrap_or(path);
    let parts: Vec<&str> = relative.split('/').filter(|part| !["", "."].contains(part)).collect();
    (!relative.starts_with('/') && !parts.is_empty() && !parts.contains(&".."))
        .then(|| parts.join("/"))
}

/// `None` once the sandbox is running. One that is being left still serves a turn whose cell or
/// sub-agent keeps it, or each would wait for the other.
fn await_sandbox(state: &State) -> Option<Events> {
    let has_begun = state.turn.as_ref().is_some_and(Turn::holds_sandbox);
    if state.sandbox.usable_boot(has_begun).is_some() {
        return None;
    }
    Some(state.sandbox.request(has_begun).unwrap_or_default())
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
