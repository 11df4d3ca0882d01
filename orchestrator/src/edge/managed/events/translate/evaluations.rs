//! The evaluations of a turn's outcome.

use berth_api::v1::*;
use serde_json::{Value, json};

use super::{Translator, model, outcomes};

const START_PART: &str = "evaluation";

pub struct Outcome {
    id: String,
    max_iterations: i32,
    /// From 0.
    iteration: i32,
    /// The entry that started the evaluation in progress.
    start_sequence: Option<i64>,
}

impl Outcome {
    pub fn new(id: String, criteria: &OutcomeCriteria) -> Self {
        Self {
            id,
            max_iterations: outcomes::iterations(criteria),
            iteration: 0,
            start_sequence: None,
        }
    }

    fn span(&self, stage: &str) -> Value {
        let kind = format!("span.outcome_evaluation_{stage}");
        json!({ "type": kind, "outcome_id": self.id, "iteration": self.iteration })
    }
}

impl Translator {
    pub(super) fn evaluation_started(&mut self, started: &EvaluationStarted) {
        let Some(outcome) = &mut self.turn.outcome else { return };
        outcome.iteration = started.attempt - 1;
        outcome.start_sequence = Some(self.sequence);
        let span = outcome.span("start");
        self.emit_part(START_PART, span);
    }

    pub(super) fn evaluation_ongoing(&mut self) {
        if let Some(outcome) = &self.turn.outcome {
            self.emit_part("ongoing", outcome.span("ongoing"));
        }
    }

    pub(super) fn evaluation_finished(&mut self, evaluation: &Evaluation) {
        let Some(outcome) = &self.turn.outcome else { return };
        let result = match evaluation.verdict() {
            EvaluationVerdict::Satisfied => "satisfied",
            EvaluationVerdict::NeedsRevision if evaluation.attempt < outcome.max_iterations => {
                "needs_revision"
            }
            EvaluationVerdict::NeedsRevision => "max_iterations_reached",
            _ => "failed",
        };
        self.end_evaluation(result, &evaluation.feedback, evaluation.usage);
    }

    /// Ends an evaluation that the turn's end cut short.
    pub(super) fn abandon_evaluation(&mut self, turn: &TurnResult) {
        self.end_evaluation(outcomes::unfinished_result(turn), &turn.error, None);
    }

    fn end_evaluation(&mut self, result: &str, explanation: &str, usage: Option<Usage>) {
        let Some(outcome) = &mut self.turn.outcome else { return };
        let Some(start) = outcome.start_sequence.take() else { return };
        let mut span = outcome.span("end");
        span["outcome_evaluation_start_id"] = self.scope.ids.part(start, START_PART).into();
        span["result"] = result.into();
        span["explanation"] = explanation.into();
        span["usage"] = model::usage(usage);
        self.emit_part("evaluation_end", span);
    }
}
