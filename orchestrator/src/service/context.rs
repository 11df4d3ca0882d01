//! What the model is sent: named context, the model itself, summaries, and a look at the whole.

use std::collections::BTreeSet;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_machine::projection::held_message;
use berth_machine::{Command, State, block};
use berth_shared::id::ClientId;
use berth_shared::status::{invalid, with_reason};
use tonic::Code;

use super::commands::request_key;
use super::{Api, Result, checks, drafts, sessions};
use crate::clock;
use crate::service::access::Caller;

pub async fn set(
    api: &Api,
    caller: Caller,
    request: SetContextRequest,
) -> Result<SetContextResponse> {
    let SetContextRequest { session_id, name, text } = request;
    ClientId::parse("name", &name)?;
    checks::size("text", text.len(), checks::MAX_NOTE_BYTES)?;
    let session = sessions::find(api, &caller.tenant, &session_id).await?.key;
    api.command(&session, Command::SetContext(ContextSet { name, text })).await?;
    Ok(SetContextResponse {})
}

pub async fn set_model(
    api: &Api,
    caller: Caller,
    request: SetModelRequest,
) -> Result<SetModelResponse> {
    let model = request.model.filter(|model| *model != ModelSettings::default());
    let model = Some(model.ok_or_else(|| invalid("model", "is empty; name a model or a setting"))?);
    checks::model(&api.runtime.providers, "model", model.as_ref())?;
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    api.command(&session, Command::SetModel(Box::new(ModelChanged { model }))).await?;
    Ok(SetModelResponse {})
}

pub async fn compact(
    api: &Api,
    caller: Caller,
    request: CompactRequest,
) -> Result<CompactResponse> {
    let CompactRequest { session_id, instructions, request_id } = request;
    checks::size("instructions", instructions.len(), checks::MAX_NOTE_BYTES)?;
    let key = request_key("compact", &request_id)?;
    let session = sessions::find(api, &caller.tenant, &session_id).await?.key;
    let mut submitted =
        api.submit(&session, key, Command::Compact(CompactionRequested { instructions })).await?;
    let ended = submitted.event(|kind| match kind {
        Kind::ContextCompacted(compacted) if compacted.requested => Some(compacted),
        _ => None,
    });
    let ContextCompacted { tokens_before, tokens_after, error, .. } = ended.await?;
    if !error.is_empty() {
        return Err(with_reason(Code::FailedPrecondition, "NOT_COMPACTED", error));
    }
    Ok(CompactResponse { tokens_before, tokens_after })
}

pub async fn prompt(
    api: &Api,
    caller: Caller,
    request: GetPromptRequest,
) -> Result<GetPromptResponse> {
    checks::size("text", request.text.len(), checks::MAX_TEXT_BYTES)?;
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    let (mut state, mut held) = (State::new(&*session.id), BTreeSet::new());
    let read = |event: &Event| {
        held.extend(held_message(event));
        state.apply(event);
    };
    api.store().replay(&session.id, 0, read).await?;

    let content =
        Vec::from_iter((!request.text.is_empty()).then(|| block(Block::Text(request.text))));
    let message = drafts::send(api, MessageReceived { content, ..Default::default() }, 0);
    Ok(state.preview(message, held, clock::now()))
}
