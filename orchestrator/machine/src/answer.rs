//! The turn's answer, and the checks between the model's giving it and a client's seeing it.

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{Event, HookPoint, OutputReleased, StopReason, ToolResult};
use serde_json::Value;

use crate::guards::guardrails;
use crate::hooks::{self, Review};
use crate::seams::{Ruling, notice};
use crate::turn::{Turn, stop};
use crate::{State, limits, patterns};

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
    let feedback = format!(
        "Your answer does not fit the schema: {faults}. Answer again, with the JSON alone."
    );
    send_back(
        state,
        turn,
        "schema_retry",
        feedback,
        stop(StopReason::InvalidOutput, format!("the answer never fitted the schema: {faults}")),
    )
}

pub fn completion_gate(state: &State, turn: &Turn) -> Ruling {
    match hooks::review(state, HookPoint::Completion, &turn.answer.subject(), "") {
        Review::Passed => Ruling::Pass,
        Review::Pending(events) => Ruling::Emit(events),
        Review::Denied { reason, failed: true } => Ruling::Emit(vec![violation(&reason)]),
        Review::Denied { reason, .. } | Review::Ask(reason) => send_back(
            state,
            turn,
            "completion",
            format!("The work is not accepted yet: {reason}"),
            violation(&reason),
        ),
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
        Err(faults) => stop(
            StopReason::InvalidOutput,
            format!("once rewritten, the answer does not fit the schema: {faults}"),
        ),
    }])
}

/// An event without the parts that checks have yet to pass, or have refused.
pub fn for_clients(mut event: Event) -> Event {
    crate::calls::sealed::strip(&mut event);
    match &mut event.kind {
        Some(Kind::ModelCallFinished(reply)) if reply.held => {
            reply.content.retain(|part| matches!(part.block, Some(Block::ToolCall(_))))
        }
        Some(Kind::ToolCallReturned(held)) => {
            held.result = held
                .result
                .take()
                .map(|result| ToolResult { call_id: result.call_id, ..Default::default() });
        }
        Some(Kind::HookAnswered(answer)) => {
            answer.replacement = answer.replacement.take().map(|_| String::new())
        }
        Some(Kind::SideCallFinished(finished)) => finished.text.clear(),
        Some(Kind::ContextCompacted(compacted)) if compacted.held => compacted.text.clear(),
        Some(Kind::SessionRewound(rewound)) => rewound.messages.clear(),
        Some(Kind::ThreadAnswered(answer)) => answer.text.clear(),
        _ => {}
    }
    event
}

fn send_back(state: &State, turn: &Turn, topic: &str, feedback: String, give_up: Kind) -> Ruling {
    let may_retry = turn.notices(topic) < limits::max_output_retries(state);
    Ruling::Emit(vec![if may_retry { notice(topic, feedback) } else { give_up }])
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
