//! Outcomes. In Berth one is a message with a rubric, and its evaluations are part of that message's
//! turn.

use berth_api::v1::*;
use futures::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::log;
use super::stored_files::StoredFiles;
use super::translate::{Scope, Translated, Translator};
use crate::edge::managed::extract::Call;
use crate::edge::managed::{ApiError, Result, values};

pub const DEFINITION: &str = "user.define_outcome";

const DEFAULT_ITERATIONS: i32 = 3;
const MAX_ITERATIONS: i32 = 20;
/// The entries that start, advance and end an outcome.
const KINDS: [&str; 7] = [
    "message_received",
    "message_dropped",
    "turn_started",
    "evaluation_started",
    "evaluation_finished",
    "turn_ended",
    "session_forked",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Definition {
    description: String,
    rubric: Rubric,
    max_iterations: Option<i32>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Rubric {
    Text { content: String },
    File { file_id: String },
}

impl Definition {
    pub async fn into_message(
        self,
        files: &mut StoredFiles<'_>,
        field: &str,
    ) -> Result<SendMessageRequest> {
        let invalid = |name, problem: &str| ApiError::invalid(format!("{field}.{name}"), problem);
        let iterations = self.max_iterations.unwrap_or(DEFAULT_ITERATIONS);
        if !(1..=MAX_ITERATIONS).contains(&iterations) {
            return Err(invalid(
                "max_iterations",
                &format!("is {iterations}; use 1 to {MAX_ITERATIONS}"),
            ));
        }
        let rubric = match self.rubric {
            Rubric::Text { content } => content,
            Rubric::File { file_id } => {
                let (_, data) = files.read(field, &file_id).await?;
                let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&data);
                if is_malformed {
                    return Err(invalid(
                        "rubric.file_id",
                        "the file is not text; save it as UTF-8",
                    ));
                }
                text.into_owned()
            }
        };
        for (name, text) in [("description", &self.description), ("rubric", &rubric)] {
            if text.trim().is_empty() {
                return Err(invalid(name, "is empty or blank"));
            }
        }
        let outcome =
            OutcomeCriteria { rubric, max_revisions: Some(iterations - 1), ..Default::default() };
        let options = TurnOptions { outcome: Some(outcome), ..Default::default() };
        Ok(SendMessageRequest {
            text: self.description,
            options: Some(options),
            ..Default::default()
        })
    }
}

/// How many answers are evaluated at most.
pub fn iterations(criteria: &OutcomeCriteria) -> i32 {
    criteria.max_revisions.unwrap_or(berth_machine::features::outcomes::DEFAULT_MAX_REVISIONS) + 1
}

/// The result of an outcome whose turn ended with no verdict.
pub fn unfinished_result(turn: &TurnResult) -> &'static str {
    if turn.stop_reason() == StopReason::Interrupted { "interrupted" } else { "failed" }
}

pub fn render_definition(description: &str, criteria: &OutcomeCriteria) -> Value {
    json!({
        "type": DEFINITION,
        "description": description,
        "rubric": { "type": "text", "content": criteria.rubric },
        "max_iterations": iterations(criteria),
    })
}

/// The state of each of the session's outcomes, oldest first.
pub async fn outcome_evaluations(call: &Call, session: &Session) -> Result<Vec<Value>> {
    let of_kinds = |kinds: &[&str]| {
        let request = ListEventsRequest {
            session_id: session.session_id.clone(),
            kinds: kinds.iter().map(|kind| (*kind).into()).collect(),
            ..Default::default()
        };
        Box::pin(log::read(call.clone(), request))
    };
    // Most sessions have no outcome, and this spares reading their messages.
    let is_working = matches!(session.state(), SessionState::Running | SessionState::Waiting);
    if !is_working && of_kinds(&["outcome_opened"]).try_next().await?.is_none() {
        return Ok(Vec::new());
    }
    let (mut translator, mut states) = (Translator::new(Scope::of(session)), Vec::new());
    let mut entries = of_kinds(&KINDS);
    while let Some(entry) = entries.try_next().await? {
        let ending = match &entry.kind {
            Some(event::Kind::TurnEnded(turn)) => Some(unfinished_result(turn)),
            _ => None,
        };
        let time = values::time(entry.time);
        for event in translator.take(entry).into_iter().filter(|event| event.time.is_some()) {
            apply(&mut states, &event, "running");
        }
        if let (Some(ending), Some(last)) = (ending, states.last_mut())
            && last["completed_at"].is_null()
        {
            last["result"] = ending.into();
            last["completed_at"] = time;
        }
    }
    for event in translator.queued() {
        apply(&mut states, &event, "pending");
    }
    Ok(states)
}

fn apply(states: &mut Vec<Value>, Translated { body, .. }: &Translated, first_state: &str) {
    match (body["type"].as_str().unwrap_or_default(), states.last_mut()) {
        (DEFINITION, _) => states.push(json!({
            "type": "outcome_evaluation",
            "outcome_id": body["outcome_id"],
            "description": body["description"],
            "iteration": 0,
            "result": first_state,
            "explanation": null,
            "completed_at": null,
        })),
        ("span.outcome_evaluation_start", Some(state)) => state["result"] = "evaluating".into(),
        ("span.outcome_evaluation_end", Some(state)) => {
            state["explanation"] = body["explanation"].clone();
            if body["result"] == "needs_revision" {
                state["result"] = "running".into();
                state["iteration"] = (body["iteration"].as_i64().unwrap_or_default() + 1).into();
            } else {
                state["result"] = body["result"].clone();
                state["completed_at"] = body["processed_at"].clone();
            }
        }
        _ => {}
    }
}
