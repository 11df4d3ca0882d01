//! A turn completes only when what was asked of it is done: its goal, its outcome, its round.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    EvaluationVerdict, Goal, GoalState, MessageReceived, RewindScope, StopReason, TurnOptions,
};
use berth_machine::text_of;

use super::Invariant::{GoalsArePursued, OutcomesAreJudged, SpeakersTakeTurns, TurnsCleanUp};
use super::{Audit, Findings};
use crate::model::SATISFIED;

/// The latest turn, and the messages that may start or steer one.
#[derive(Default)]
pub struct Turn {
    messages: BTreeMap<String, MessageReceived>,
    pub options: TurnOptions,
    /// With its continuations as counted here.
    pub goal: Option<Goal>,
    /// The evaluation of the current answer.
    judgement: Option<Judgement>,
    revisions: i32,
    speeches: usize,
    is_stopping_cell: bool,
}

#[derive(Debug, Default)]
struct Judgement {
    start_sequence: i64,
    passed_checks: usize,
    is_graded: bool,
    has_verdict: bool,
    is_satisfied: bool,
}

impl Audit {
    pub fn has_goal(&self) -> bool {
        self.turn.goal.is_some()
    }
}

impl Turn {
    pub fn text(&self, request_id: &str) -> String {
        self.messages.get(request_id).map(|message| text_of(&message.content)).unwrap_or_default()
    }

    pub fn logged(&mut self, kind: &Kind, sequence: i64, findings: &mut Findings) {
        match kind {
            Kind::MessageReceived(message) => {
                self.messages.insert(message.request_id.clone(), message.clone());
            }
            Kind::TurnStarted(started) => {
                let message = self.messages.get(&started.request_id);
                self.options = message.and_then(|it| it.options.clone()).unwrap_or_default();
                (self.judgement, self.revisions, self.speeches) = Default::default();
                self.is_stopping_cell = false;
            }
            Kind::CellStopping(_) => self.is_stopping_cell = true,
            Kind::CellStopped(_) => self.is_stopping_cell = false,
            Kind::ModelCallStarted(_) => {
                findings.require(TurnsCleanUp, !self.is_stopping_cell, || {
                    format!("the model is called at {sequence}, while its cell is being stopped")
                })
            }
            _ => {}
        }
        let completes =
            matches!(kind, Kind::TurnStopping(end) if end.stop_reason() == StopReason::Completed);
        self.check_goal(kind, completes, findings);
        self.check_outcome(kind, sequence, completes, findings);
        self.check_round(kind, completes, findings);
    }

    fn check_goal(&mut self, kind: &Kind, completes: bool, findings: &mut Findings) {
        let is_active = |goal: &Goal| goal.state() == GoalState::Active;
        let was_active = self.goal.as_ref().is_some_and(is_active);
        let holds = match kind {
            Kind::GoalChanged(changed) => {
                self.goal.clone_from(&changed.goal);
                !changed.by_agent || (was_active && !self.goal.as_ref().is_some_and(is_active))
            }
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                return self.goal.clone_from(&rewound.goal);
            }
            Kind::NoticeAdded(notice) if notice.topic == "goal_continuation" => {
                let goal = self.goal.get_or_insert_default();
                goal.continuations += 1;
                was_active
                    && goal.continuations <= goal.budget.unwrap_or_default().max_continuations()
            }
            _ => !(completes && was_active && self.options.round_robin.is_none()),
        };
        findings.require(GoalsArePursued, holds, || format!("{kind:?} with {:?}", self.goal));
    }

    fn check_outcome(
        &mut self,
        kind: &Kind,
        sequence: i64,
        completes: bool,
        findings: &mut Findings,
    ) {
        let Some(criteria) = &self.options.outcome else { return };
        match (kind, &mut self.judgement) {
            (Kind::ModelCallStarted(_) | Kind::MessageSteered(_), judgement) => {
                let is_open = judgement.take().is_some_and(|judgement| !judgement.has_verdict);
                findings.require(OutcomesAreJudged, !is_open, || {
                    format!("the agent goes on at {sequence}, while its answer is being judged")
                });
            }
            (Kind::EvaluationStarted(_), _) => {
                self.judgement = Some(Judgement { start_sequence: sequence, ..Default::default() })
            }
            (Kind::InspectionFinished(inspection), Some(judgement)) => {
                judgement.passed_checks = inspection.checks.iter().filter(|it| it.passed).count()
            }
            (Kind::SideCallFinished(grade), Some(judgement)) => {
                judgement.is_graded |=
                    grade.text == SATISFIED && grade.start_sequence > judgement.start_sequence
            }
            (Kind::EvaluationFinished(evaluation), Some(judgement)) => {
                judgement.has_verdict = true;
                judgement.is_satisfied = evaluation.verdict() == EvaluationVerdict::Satisfied
            }
            (Kind::NoticeAdded(notice), _) if notice.topic == "revision" => self.revisions += 1,
            _ => {}
        }
        let is_met = self.judgement.as_ref().is_some_and(|judgement| {
            judgement.is_satisfied
                && judgement.passed_checks == criteria.checks.len()
                && (judgement.is_graded || criteria.rubric.is_empty())
        });
        findings.require(OutcomesAreJudged, !completes || is_met, || {
            format!("a turn completes with {:?} for {criteria:?}", self.judgement)
        });
        findings.require(OutcomesAreJudged, self.revisions <= criteria.max_revisions(), || {
            format!("the work is sent back {} times", self.revisions)
        });
    }

    fn check_round(&mut self, kind: &Kind, completes: bool, findings: &mut Findings) {
        let Some(round) = &self.options.round_robin else { return };
        let next = &round.participants[self.speeches % round.participants.len()].agent_id;
        let is_over = self.speeches == round.max_speeches() as usize;
        let holds = match kind {
            Kind::SpeechStarted(speech) => !is_over && speech.agent_id == *next,
            Kind::SpeechEnded(speech) => {
                self.speeches += 1;
                speech.agent_id == *next
            }
            _ => !completes || is_over,
        };
        findings.require(SpeakersTakeTurns, holds, || {
            format!("{kind:?} after {} speeches of {round:?}", self.speeches)
        });
    }
}
