//! The turn's answer, and the checks between the model's giving it and a client's seeing it.

use berth_api::v1::event::Kind;
use berth_api::v1::{HookPoint, OutputReleased, StopReason};
use serde_json::Value;

use crate::guards::guardrails;
use crate::hooks::{self, Review};
use crate::seams::{Ruling, notice};
use crate::turn::{Turn, stop};
use crate::{State, held, limits, patterns};

pub const SCHEMA: &str = "schema";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// The last reply's text, or the result of a tool that ends the turn.
    pub text: String,
    pub is_tool_result: bool,
    /// The event that gave it.
    pub sequence: i64,
    /// Whether clients may see it.
    pub is_public: bool,
}

impl Answer {
    pub fn subject(&self) -> String {
        self.sequence.to_string()
    }
}

/// Whether the model's words are kept from clients until they have passed.
pub fn is_guarded(state: &State, turn: &Turn) -> bool {
    !state.agent.output_guardrails.is_empty()
        || schema(state, turn).is_some()
        || hooks::holds_output(state)
}

pub fn schema<'a>(state: &'a State, turn: &'a Turn) -> Option<&'a str> {
    [&turn.options.output_schema_json, &state.agent.output_schema_json]
        .into_iter()
        .map(|json| json.trim())
        .find(|json| !json.is_empty())
}

/// Each turn that wants structured output says so, which leaves the cached prefix alone.
pub fn ask_for_schema(state: &State, turn: &Turn) -> Ruling {
    match schema(state, turn).filter(|_| turn.notices(SCHEMA) == 0) {
        Some(schema) => Ruling::Emit(vec![notice(
            SCHEMA,
            format!("Give your final answer as JSON alone, fitting this schema: {schema}"),
        )]),
        None => Ruling::Pass,
    }
}

pub fn fits_schema(state: &State, turn: &Turn) -> Ruling {
    let Some(Err(faults)) = schema(state, turn).map(|schema| structured(schema, &turn.answer.text))
    else {
        return Ruling::Pass;
    };
    let feedback = |faults: &str| {
        format!("Your answer does not fit the schema: {faults}. Answer again, with the JSON alone.")
    };
    let give_up = |faults: &str| {
        stop(StopReason::InvalidOutput, format!("the answer never fitted the schema: {faults}"))
    };
    send_back(state, turn, "schema_retry", &faults, feedback, give_up)
}

pub fn completion_gate(state: &State, turn: &Turn) -> Ruling {
    match hooks::review(state, HookPoint::Completion, &turn.answer.subject(), "") {
        Review::Passed => Ruling::Pass,
        Review::Pending(events) => Ruling::Emit(events),
        Review::Denied { reason, failed: true } => Ruling::Emit(vec![violation(&reason)]),
        Review::Denied { reason, .. } | Review::Ask(reason) => {
            let feedback = |reason: &str| format!("The work is not accepted yet: {reason}");
            send_back(state, turn, "completion", &reason, feedback, violation)
        }
    }
}

pub fn output_hooks(state: &State, turn: &Turn) -> Ruling {
    match hooks::review(state, HookPoint::Output, &turn.answer.subject(), "") {
        Review::Passed => Ruling::Pass,
        Review::Pending(events) => Ruling::Emit(events),
        Review::Denied { reason, .. } | Review::Ask(reason) => {
            Ruling::Emit(vec![violation(&reason)])
        }
    }
}

/// The guardrails and the schema have the last word, over whatever a hook has rewritten.
pub fn release(state: &State, turn: &Turn) -> Ruling {
    if turn.answer.is_public {
        return Ruling::Pass;
    }
    let text = match guardrails::apply(&state.agent.output_guardrails, turn.answer.text.clone()) {
        Ok(text) => text,
        Err(reason) => return Ruling::Emit(vec![violation(&reason)]),
    };
    Ruling::Emit(vec![match schema(state, turn)
        .map_or(Ok(text.as_str()), |schema| structured(schema, &text))
    {
        Ok(text) => Kind::OutputReleased(OutputReleased { text: text.into() }),
        Err(faults) => {
            let faults = held::passed(state, &faults).unwrap_or_else(|| held::WITHHELD.into());
            let error = format!("once rewritten, the answer does not fit the schema: {faults}");
            stop(StopReason::InvalidOutput, error)
        }
    }])
}

/// `feedback` and `give_up` are given `why`: the first as it is, and the second as clients may see it.
fn send_back(
    state: &State,
    turn: &Turn,
    topic: &str,
    why: &str,
    feedback: impl FnOnce(&str) -> String,
    give_up: impl FnOnce(&str) -> Kind,
) -> Ruling {
    let public = held::comment(state, turn, why);
    Ruling::Emit(vec![if held::times_told(turn, topic) < limits::max_output_retries(state) {
        held::tell(topic, feedback(why), public != why)
    } else {
        give_up(&public)
    }])
}

fn violation(reason: &str) -> Kind {
    stop(StopReason::PolicyViolation, reason)
}

/// The JSON in an answer, if it fits.
fn structured<'a>(schema: &str, answer: &'a str) -> Result<&'a str, String> {
    let json = unfenced(answer);
    let value: Value =
        serde_json::from_str(json).map_err(|error| format!("it is not JSON ({error})"))?;
    patterns::fits_schema(schema, &value).map(|()| json)
}

/// Models put JSON in a code fence even when told not to.
pub fn unfenced(text: &str) -> &str {
    let fenced = text.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    fenced.map_or(text, |inside| inside.trim_start_matches("json")).trim()
}
