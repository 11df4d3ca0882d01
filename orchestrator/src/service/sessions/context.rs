//! Operations on what the model is sent: named context, the choice of model, compaction, and a
//! preview of the next request.

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_machine::{Command, block};

use super::messages::send_command;
use crate::service::error::invalid;
use crate::service::idempotency::RequestId;
use crate::service::{Caller, Error, Result, Role, Service, checks, client_view, inbox};

pub async fn set(
    service: &Service,
    caller: Caller,
    request: SetContextRequest,
) -> Result<SetContextResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let SetContextRequest { session_id, name, text } = request;
    let name = checks::id("name", &name)?.into();
    checks::size("text", text.len(), checks::MAX_NOTE_BYTES)?;
    let session = service.find_session(&tenant, &session_id).await?.key;
    inbox::send(service, &session, Command::SetContext(ContextSet { name, text })).await?;
    Ok(SetContextResponse {})
}

pub async fn set_model(
    service: &Service,
    caller: Caller,
    request: SetModelRequest,
) -> Result<SetModelResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let SetModelRequest { session_id, model } = request;
    if model.as_ref().is_none_or(|model| *model == ModelSettings::default()) {
        return Err(invalid("model", "is empty; name a model or a setting").into());
    }
    checks::model(&service.providers, "model", model.as_ref())?;
    let session = service.find_session(&tenant, &session_id).await?.key;
    let changed = ModelChanged { model, ..Default::default() };
    inbox::send(service, &session, Command::SetModel(Box::new(changed))).await?;
    Ok(SetModelResponse {})
}

pub async fn compact(
    service: &Service,
    caller: Caller,
    request: CompactRequest,
) -> Result<CompactResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let CompactRequest { session_id, instructions, request_id } = request;
    checks::size("instructions", instructions.len(), checks::MAX_NOTE_BYTES)?;
    let request_id = RequestId::parse(&request_id)?.scoped("compact");
    let session = service.find_session(&tenant, &session_id).await?.key;
    let command = Command::Compact(CompactionRequested { instructions });
    let mut submitted = inbox::submit(service, &session, request_id, command).await?;
    let compacted = submitted.event(|kind| match kind {
        Kind::ContextCompacted(compacted) if compacted.requested => Some(compacted),
        _ => None,
    });
    let ContextCompacted { tokens_before, tokens_after, error, .. } = compacted.await?;
    if !error.is_empty() {
        return Err(Error::NotCompacted(error));
    }
    Ok(CompactResponse { tokens_before, tokens_after })
}

pub async fn prompt(
    service: &Service,
    caller: Caller,
    request: GetPromptRequest,
) -> Result<GetPromptResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let GetPromptRequest { session_id, text } = request;
    checks::size("text", text.len(), checks::MAX_TEXT_BYTES)?;
    let session = service.find_session(&tenant, &session_id).await?.key;
    let content = if text.is_empty() { Vec::new() } else { vec![block(Block::Text(text))] };
    let message = send_command(service, MessageReceived { content, ..Default::default() }, 0);
    client_view::prompt(service, &session.id, message).await
}
