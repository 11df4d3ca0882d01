//! A running call's questions for a person, which a client answers.
//!
//! Such a call runs in segments. Each is an effect that ends with a result or a question, and the
//! next one carries the answer. What happens in between depends on the question:
//!
//! - Usually nothing is running. The answer puts the call back in the queue, so that it finds a
//!   sandbox as any call does. It does not pass the gate again.
//! - If the question `holds_connection`, the call is still open at its server. An effect watches it
//!   and the session keeps its driver, since no other replica could deliver the answer.

use berth_api::v1::event::Kind;
use berth_api::v1::{InputAction, InputAnswered, InputRequested};
use serde_json::Value;

use super::{Calls, OpenCall, Run, Stage};
use crate::command::Rejection;
use crate::core::patterns::{self, Mismatch};
use crate::core::{EffectId, Events, State};

/// A call's latest question.
#[derive(Clone, Debug, PartialEq)]
pub struct Exchange {
    pub question: InputRequested,
    pub answer: Option<InputAnswered>,
}

/// Why `content_json` does not answer a question. Each message follows that field's name.
#[derive(Debug, thiserror::Error)]
pub enum AnswerError {
    #[error("must be empty unless a form is accepted")]
    Unwanted,
    #[error("must be a JSON object")]
    NotAnObject,
    #[error("does not fit the requested schema: {0}")]
    Mismatch(Mismatch),
}

pub(super) fn apply(calls: &mut Calls, kind: &Kind, id: EffectId) {
    match kind {
        Kind::InputRequested(question) => calls.change(&question.call_id, |open| {
            let watch = if question.holds_connection { next_segment(open, id) } else { None };
            open.stage = Stage::AwaitingInput(watch);
            open.exchange = Some(Exchange { question: question.clone(), answer: None });
        }),
        Kind::InputAnswered(answer) => {
            let asks = |open: &&mut OpenCall| open.is_asking(&answer.input_id);
            let Some(open) = calls.open.iter_mut().find(asks) else { return };
            open.stage = next_segment(open, id).map_or(Stage::Queued, Stage::Running);
            if let Some(exchange) = &mut open.exchange {
                exchange.answer = Some(answer.clone());
            }
        }
        _ => {}
    }
}

fn next_segment(open: &OpenCall, id: EffectId) -> Option<Run> {
    Some(Run { id, ..open.run()?.clone() })
}

impl OpenCall {
    /// The question that waits for an answer.
    pub(super) fn question(&self) -> Option<&InputRequested> {
        match &self.stage {
            Stage::AwaitingInput(_) if !self.cancelled => Some(&self.exchange.as_ref()?.question),
            _ => None,
        }
    }

    fn is_asking(&self, input_id: &str) -> bool {
        self.question().is_some_and(|question| question.input_id == input_id)
    }
}

impl Calls {
    /// Whether a server holds a call open until its question is answered.
    pub fn hold_connection(&self) -> bool {
        self.open.iter().any(|open| matches!(open.stage, Stage::AwaitingInput(Some(_))))
    }
}

pub(super) fn requested(state: &State, open: &OpenCall, question: InputRequested) -> Kind {
    Kind::InputRequested(InputRequested {
        input_id: format!("input_{}", state.head + 1),
        call_id: open.call.call_id.clone(),
        name: open.call.name.clone(),
        ..question
    })
}

pub fn answer(state: &State, answer: InputAnswered) -> Result<Events, Rejection> {
    let turn = state.turn.iter().filter(|turn| turn.stopping.is_none());
    let mut questions = turn.flat_map(|turn| &turn.calls.open).filter_map(OpenCall::question);
    if questions.any(|question| answers(state, question, &answer)) {
        Ok(vec![Kind::InputAnswered(answer)])
    } else {
        Err(Rejection::NoSuchOpenCall)
    }
}

/// The service tells a client what is wrong with its answer. This also stops one that was sent
/// before the service could see the question.
pub fn answers(state: &State, question: &InputRequested, answer: &InputAnswered) -> bool {
    let content = || state.unseal(&answer.sealed_content).unwrap_or(answer.content_json.clone());
    question.input_id == answer.input_id
        && check_answer(question, answer.action(), &content()).is_ok()
}

pub fn check_answer(
    question: &InputRequested,
    action: InputAction,
    content_json: &str,
) -> Result<(), AnswerError> {
    if action != InputAction::Accept || question.schema_json.is_empty() {
        return if content_json.is_empty() { Ok(()) } else { Err(AnswerError::Unwanted) };
    }
    let Ok(content @ Value::Object(_)) = serde_json::from_str(content_json) else {
        return Err(AnswerError::NotAnObject);
    };
    patterns::fits(&patterns::form(&question.schema_json), &content).map_err(AnswerError::Mismatch)
}
