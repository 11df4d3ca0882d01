//! Answering what a waiting turn needs: a client tool's result, or a person's decision.

use berth_api::v1::*;
use berth_machine::{Command, ResolveApproval, SubmitResult};
use berth_shared::id::ClientId;

use super::commands::request_key;
use super::{Api, Result, checks, sessions};
use crate::service::access::Caller;

const MAX_REASON_BYTES: usize = 16 << 10;

pub async fn submit_tool_result(
    api: &Api,
    caller: Caller,
    request: SubmitToolResultRequest,
) -> Result<SubmitToolResultResponse> {
    let SubmitToolResultRequest { session_id, call_id, text, is_error, request_id } = request;
    checks::size("text", text.len(), checks::MAX_TEXT_BYTES)?;
    let key = key("result", &call_id, &request_id)?;
    let session = sessions::find(api, &caller.tenant, &session_id).await?.key;
    api.submit(&session, key, Command::SubmitResult(SubmitResult { call_id, text, is_error }))
        .await?
        .taken()
        .await?;
    Ok(SubmitToolResultResponse {})
}

pub async fn resolve_approval(
    api: &Api,
    caller: Caller,
    request: ResolveApprovalRequest,
) -> Result<ResolveApprovalResponse> {
    let ResolveApprovalRequest { session_id, call_id, approve, reason, request_id } = request;
    checks::size("reason", reason.len(), MAX_REASON_BYTES)?;
    let key = key("approval", &call_id, &request_id)?;
    let session = sessions::find(api, &caller.tenant, &session_id).await?.key;
    api.submit(
        &session,
        key,
        Command::ResolveApproval(ResolveApproval { call_id, approve, reason }),
    )
    .await?
    .taken()
    .await?;
    Ok(ResolveApprovalResponse {})
}

/// A request id counts as repeated only for the same answer to the same call.
fn key(answer: &str, call_id: &str, request_id: &str) -> Result<String> {
    request_key(&format!("{answer}/{}", ClientId::parse("call_id", call_id)?), request_id)
}
