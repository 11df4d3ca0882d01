//! Structured output: an answer must be JSON that fits the turn's or the agent's schema.
//!
//! Replies are held until one fits. The model is sent back with the faults, up to
//! `limits.max_output_retries` times.

#[cfg(test)]
mod tests;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{Aside, StopReason};
use serde_json::Value;

use crate::core::feature::OutputCheck;
use crate::core::notice::notice;
use crate::core::patterns::{self, Mismatch, Schema, SchemaError};
use crate::core::text::unfenced;
use crate::core::turn::stop;
use crate::core::{Boundary, Entry, Feature, Ruling, State, Turn, answer, held};

const TOPIC: &str = "schema";

pub(crate) struct StructuredOutput;

struct Compiled(Result<Schema, SchemaError>);

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("it is not JSON ({0})")]
    NotJson(#[from] serde_json::Error),
    #[error("{0}")]
    Mismatch(Mismatch),
}

impl Feature for StructuredOutput {
    fn apply(&self, state: &mut State, entry: Entry) {
        state.keep_for_turn(entry.kind, TOPIC);
    }

    /// JSON that fits the schema is the answer, even if it looks like a printed tool call.
    fn annotate(&self, state: &State, kind: &mut Kind) {
        let (Kind::ModelCallFinished(reply), Some(turn)) = (kind, &state.turn) else { return };
        let Some(schema) = schema(state, turn) else { return };
        for part in reply.content.iter_mut().filter(|part| part.aside() == Aside::PrintedCall) {
            if matches!(&part.block, Some(Block::Text(text)) if extract(turn, schema, text).is_ok())
            {
                part.set_aside(Aside::Unspecified);
            }
        }
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        match (at, schema(state, turn)) {
            // Asking in a notice, not in the system prompt, leaves the cached prefix alone.
            (Boundary::BeforeModelCall, Some(schema)) if turn.notices(TOPIC) == 0 => {
                let text =
                    format!("Give your final answer as JSON alone, fitting this schema: {schema}");
                Ruling::Emit(vec![notice(TOPIC, text)])
            }
            (Boundary::CheckAnswer, Some(schema)) => check_answer(state, turn, schema),
            _ => Ruling::Pass,
        }
    }

    fn output_check(&self, state: &State) -> OutputCheck {
        let has_schema = state.turn.as_ref().is_some_and(|turn| schema(state, turn).is_some());
        if has_schema { OutputCheck::Local } else { OutputCheck::None }
    }

    /// Checks the answer again, since a hook or a guardrail may have rewritten it.
    fn release(&self, state: &State, turn: &Turn, text: String) -> Result<String, Box<Kind>> {
        let Some(schema) = schema(state, turn) else { return Ok(text) };
        extract(turn, schema, &text).map(Into::into).map_err(|fault| {
            let fault = held::for_clients(state, &fault.to_string());
            let error = format!("once rewritten, the answer does not fit the schema: {fault}");
            Box::new(stop(StopReason::InvalidOutput, error))
        })
    }
}

fn schema<'a>(state: &'a State, turn: &'a Turn) -> Option<&'a str> {
    [&turn.options.output_schema_json, &state.agent.output_schema_json]
        .into_iter()
        .map(|json| json.trim())
        .find(|json| !json.is_empty())
}

fn check_answer(state: &State, turn: &Turn, schema: &str) -> Ruling {
    let Err(fault) = extract(turn, schema, &turn.answer.text) else { return Ruling::Pass };
    let feedback = |fault: &str| {
        format!("Your answer does not fit the schema: {fault}. Answer again, with the JSON alone.")
    };
    let give_up = |fault: &str| {
        stop(StopReason::InvalidOutput, format!("the answer never fitted the schema: {fault}"))
    };
    answer::send_back(state, turn, "schema_retry", &fault.to_string(), feedback, give_up)
}

/// The JSON in an answer, if it fits.
fn extract<'a>(turn: &Turn, schema: &str, answer: &'a str) -> Result<&'a str, Fault> {
    let json = unfenced(answer);
    let value: Value = serde_json::from_str(json)?;
    let compiled = turn.compiled.get(|| Compiled(patterns::schema(schema)));
    patterns::fits(&compiled.0, &value).map_err(Fault::Mismatch)?;
    Ok(json)
}
