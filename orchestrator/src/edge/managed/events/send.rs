//! Turns the events that a client sends into calls of the service.
//!
//! All of a request's events are read before the first is sent. Each then runs under an id made from
//! the request's, so a retry repeats none.

use berth_api::v1::*;
use serde::Deserialize;
use serde_json::{Value, json};

use super::content::{self, Content, Part};
use super::ids::Ids;
use super::log::{Log, Target};
use super::outcomes::{self, Definition};
use super::stored_files::StoredFiles;
use super::translate::SYSTEM_CONTEXT;
use crate::edge::managed::extract::{Body, Call, Path, RequestId};
use crate::edge::managed::{ApiError, Reply, Result};
use crate::service::sessions::{actions, context, messages};

const MAX_EVENTS: usize = 100;
/// Berth's messages always have text.
const ONLY_FILES: &str = "[The message has only these attachments.]";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    events: Vec<Sent>,
}

#[derive(Deserialize)]
#[serde(tag = "type", deny_unknown_fields)]
enum Sent {
    #[serde(rename = "user.message")]
    Message { content: Vec<Part> },
    #[serde(rename = "user.define_outcome")]
    Outcome(Definition),
    #[serde(rename = "user.interrupt")]
    Interrupt { session_thread_id: Option<String> },
    #[serde(rename = "user.tool_confirmation")]
    Confirmation { tool_use_id: String, result: Decision, deny_message: Option<String> },
    #[serde(rename = "user.custom_tool_result")]
    CustomResult { custom_tool_use_id: String, content: Option<Vec<Part>>, is_error: Option<bool> },
    #[serde(rename = "system.message")]
    System { content: Vec<Part> },
    #[serde(rename = "user.tool_result")]
    WorkerResult(serde::de::IgnoredAny),
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Decision {
    Allow,
    Deny,
}

/// An event that a session can start with.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Initial(Sent);

enum Action {
    Message(Box<SendMessageRequest>),
    /// With the ids of the thread that it is for.
    Interrupt(InterruptRequest, Ids),
    Confirm(ResolveApprovalRequest),
    Result(SubmitToolResultRequest),
    System(SetContextRequest),
}

pub async fn send(
    call: Call,
    Path(session_id): Path<String>,
    RequestId(request_id): RequestId,
    Body(Params { events }): Body<Params>,
) -> Reply {
    check_count("events", events.len(), 1)?;
    let mut files = StoredFiles::new(&call);
    let mut actions = Vec::new();
    for (index, event) in events.into_iter().enumerate() {
        let (field, request_id) = (format!("events[{index}]"), format!("{request_id}-{index}"));
        actions
            .push((index, event.into_action(&mut files, &field, &session_id, request_id).await?));
    }
    // A system message goes ahead of the event before it, so that the model gets them together.
    if let [.., before, system @ (_, Action::System(_))] = &mut actions[..] {
        std::mem::swap(before, system);
    }

    let ids = Ids::of_session(&session_id);
    let mut echoes = vec![Value::Null; actions.len()];
    for (sent, (index, action)) in actions.into_iter().enumerate() {
        let echo = action.run(&call, &ids).await;
        echoes[index] = echo.map_err(|error| match sent {
            0 => error.within(format!("events[{index}]")),
            _ => error.within(format!("events[{index}] (after {sent} were accepted)")),
        })?;
    }
    Ok(axum::Json(json!({ "data": echoes })))
}

pub async fn initial_messages(
    call: &Call,
    events: Vec<Initial>,
) -> Result<Vec<SendMessageRequest>> {
    check_count("initial_events", events.len(), 0)?;
    let mut files = StoredFiles::new(call);
    let mut messages = Vec::new();
    for (index, Initial(event)) in events.into_iter().enumerate() {
        let field = format!("initial_events[{index}]");
        messages.push(match event {
            Sent::Message { content } => message(&mut files, &field, content).await?,
            Sent::Outcome(definition) => definition.into_message(&mut files, &field).await?,
            _ => {
                let what =
                    format!("{field}: an event other than user.message and user.define_outcome");
                return Err(ApiError::unsupported(what));
            }
        });
    }
    Ok(messages)
}

pub fn render_initial(message: &SendMessageRequest) -> Value {
    match message.options.as_ref().and_then(|options| options.outcome.as_ref()) {
        Some(criteria) => outcomes::render_definition(&message.text, criteria),
        None => {
            let content = content::of_request(&message.text, &message.attachments);
            json!({ "type": "user.message", "content": content })
        }
    }
}

fn check_count(field: &str, count: usize, min: usize) -> Result<()> {
    if !(min..=MAX_EVENTS).contains(&count) {
        return Err(ApiError::invalid(
            field,
            format!("has {count} entries; send {min} to {MAX_EVENTS}"),
        ));
    }
    Ok(())
}

async fn message(
    files: &mut StoredFiles<'_>,
    field: &str,
    parts: Vec<Part>,
) -> Result<SendMessageRequest> {
    let field = format!("{field}.content");
    let content = Content::read(files, &field, parts).await?;
    let mut text = content.text();
    if text.trim().is_empty() {
        if content.attachments.is_empty() {
            return Err(ApiError::invalid(field, "is empty or blank"));
        }
        text = ONLY_FILES.into();
    }
    Ok(SendMessageRequest { text, attachments: content.attachments, ..Default::default() })
}

impl Sent {
    async fn into_action(
        self,
        files: &mut StoredFiles<'_>,
        field: &str,
        session_id: &str,
        request_id: String,
    ) -> Result<Action> {
        let ids = Ids::of_session(session_id);
        let session_id = session_id.to_owned();
        Ok(match self {
            Self::Message { content } => {
                let message = message(files, field, content).await?;
                Action::Message(Box::new(SendMessageRequest { session_id, request_id, ..message }))
            }
            Self::Outcome(definition) => {
                let message = definition.into_message(files, field).await?;
                Action::Message(Box::new(SendMessageRequest { session_id, request_id, ..message }))
            }
            Self::Interrupt { session_thread_id } => {
                let target = Target { id: session_id, thread_id: session_thread_id };
                let Log { session_id, scope, .. } = Log::open(files.call.clone(), target).await?;
                Action::Interrupt(InterruptRequest { session_id, request_id, turn: 0 }, scope.ids)
            }
            Self::Confirmation { result: Decision::Allow, deny_message: Some(_), .. } => {
                return Err(ApiError::invalid(
                    format!("{field}.deny_message"),
                    "is only for a denial",
                ));
            }
            Self::Confirmation { tool_use_id, result, deny_message } => {
                Action::Confirm(ResolveApprovalRequest {
                    call_id: ids.call_of(&format!("{field}.tool_use_id"), &tool_use_id)?,
                    approve: result == Decision::Allow,
                    reason: deny_message.unwrap_or_default(),
                    session_id,
                    request_id,
                })
            }
            Self::CustomResult { custom_tool_use_id, content, is_error } => {
                Action::Result(SubmitToolResultRequest {
                    call_id: ids
                        .call_of(&format!("{field}.custom_tool_use_id"), &custom_tool_use_id)?,
                    text: Content::read_text(
                        files,
                        &format!("{field}.content"),
                        content.unwrap_or_default(),
                    )
                    .await?,
                    is_error: is_error.unwrap_or_default(),
                    session_id,
                    request_id,
                })
            }
            Self::System { content } => {
                let field = format!("{field}.content");
                let text = Content::read_text(files, &field, content).await?;
                if text.is_empty() {
                    return Err(ApiError::invalid(field, "is empty"));
                }
                let name = format!("{SYSTEM_CONTEXT}{request_id}");
                Action::System(SetContextRequest { session_id, name, text })
            }
            Self::WorkerResult(_) => {
                return Err(ApiError::unsupported(
                    "user.tool_result, which is for self-hosted environments,",
                ));
            }
        })
    }
}

impl Action {
    /// Returns the event, with the id that it has in lists and streams.
    async fn run(self, call: &Call, ids: &Ids) -> Result<Value> {
        let (id, mut echo) = match self {
            Self::Message(request) => {
                let mut echo = render_initial(&request);
                if echo["type"] == outcomes::DEFINITION {
                    echo["outcome_id"] = ids.outcome(&request.request_id).into();
                    echo["processed_at"] = json!(jiff::Timestamp::now());
                }
                let id = ids.message(&request.request_id);
                call.run(messages::send, *request).await?;
                (id, echo)
            }
            Self::Interrupt(request, ids) => {
                // An interrupt that finds no turn is not logged.
                let unlogged = ids.event(&request.request_id);
                let ended = call.run(actions::interrupt, request).await?.result;
                let id = ended.map_or(unlogged, |ended| ids.interrupt(ended.turn));
                (id, json!({ "type": "user.interrupt" }))
            }
            Self::Confirm(request) => {
                let ResolveApprovalRequest { call_id, approve, reason, .. } = request.clone();
                call.run(actions::resolve_approval, request).await?;
                (
                    ids.confirmation(&call_id),
                    super::translate::confirmation(ids, &call_id, approve, &reason),
                )
            }
            Self::Result(request) => {
                let SubmitToolResultRequest { call_id, text, is_error, .. } = request.clone();
                call.run(actions::submit_tool_result, request).await?;
                let content = vec![content::text(&text)];
                (
                    ids.result(&call_id),
                    super::translate::custom_result(ids, &call_id, content, is_error),
                )
            }
            Self::System(request) => {
                let id = ids.event(&request.name);
                let echo =
                    json!({ "type": "system.message", "content": [content::text(&request.text)] });
                call.run(context::set, request).await?;
                (id, echo)
            }
        };
        echo["id"] = id.into();
        Ok(echo)
    }
}
