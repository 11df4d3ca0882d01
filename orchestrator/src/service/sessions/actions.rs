//! A client's actions on a running turn: answering a tool call, an approval or a question that it
//! waits for, cancelling a call, and interrupting it.

use berth_api::v1::pending_action::Action;
use berth_api::v1::*;
use berth_machine::{CancelCall, Command, Interrupt, ResolveApproval, SubmitResult, check_answer};

use crate::service::checks::{self, Checked};
use crate::service::error::invalid;
use crate::service::idempotency::RequestId;
use crate::service::{Caller, Result, Role, Service, inbox};

const MAX_REASON_BYTES: usize = 16 << 10;
const MAX_CONTENT_BYTES: usize = 64 << 10;

pub async fn submit_tool_result(
    service: &Service,
    caller: Caller,
    request: SubmitToolResultRequest,
) -> Result<SubmitToolResultResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let SubmitToolResultRequest { session_id, call_id, text, is_error, request_id } = request;
    checks::size("text", text.len(), checks::MAX_TEXT_BYTES)?;
    let request_id = answer_id("result", &call_id, &request_id)?;
    let session = service.find_session(&tenant, &session_id).await?.key;
    let command = Command::SubmitResult(SubmitResult { call_id, text, is_error });
    inbox::submit(service, &session, request_id, command).await?.accepted().await?;
    Ok(SubmitToolResultResponse {})
}

pub async fn resolve_approval(
    service: &Service,
    caller: Caller,
    request: ResolveApprovalRequest,
) -> Result<ResolveApprovalResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let ResolveApprovalRequest { session_id, call_id, approve, reason, request_id } = request;
    checks::size("reason", reason.len(), MAX_REASON_BYTES)?;
    let request_id = answer_id("approval", &call_id, &request_id)?;
    let session = service.find_session(&tenant, &session_id).await?.key;
    let command = Command::ResolveApproval(ResolveApproval { call_id, approve, reason });
    inbox::submit(service, &session, request_id, command).await?.accepted().await?;
    Ok(ResolveApprovalResponse {})
}

pub async fn answer_input(
    service: &Service,
    caller: Caller,
    request: AnswerInputRequest,
) -> Result<AnswerInputResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let AnswerInputRequest { session_id, input_id, action, content_json, request_id } = request;
    checks::id("input_id", &input_id)?;
    let choice = checks::known("action", action)?;
    if choice == InputAction::Unspecified {
        return Err(invalid("action", "is not set; accept, decline or cancel").into());
    }
    checks::size("content_json", content_json.len(), MAX_CONTENT_BYTES)?;
    let request_id = answer_id("input", &input_id, &request_id)?;
    let session = service.find_session(&tenant, &session_id).await?;
    for pending in &session.summary.pending_actions {
        if let Some(Action::Input(question)) = &pending.action
            && question.input_id == input_id
        {
            check_answer(question, choice, &content_json)
                .map_err(|problem| invalid("content_json", problem.to_string()))?;
        }
    }
    let answer = InputAnswered { input_id, action, content_json, ..Default::default() };
    let command = Command::AnswerInput(answer);
    inbox::submit(service, &session.key, request_id, command).await?.accepted().await?;
    Ok(AnswerInputResponse {})
}

pub async fn cancel_tool_call(
    service: &Service,
    caller: Caller,
    request: CancelToolCallRequest,
) -> Result<CancelToolCallResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let call_id = checks::id("call_id", &request.call_id)?.into();
    let session = service.find_session(&tenant, &request.session_id).await?.key;
    inbox::send(service, &session, Command::CancelCall(CancelCall { call_id })).await?;
    Ok(CancelToolCallResponse {})
}

/// Returns once the interrupted turn has ended, or at once if that turn was not running.
pub async fn interrupt(
    service: &Service,
    caller: Caller,
    request: InterruptRequest,
) -> Result<InterruptResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let InterruptRequest { session_id, turn, request_id } = request;
    checks::not_negative("turn", turn)?;
    let request_id = RequestId::parse(&request_id)?.or_new();
    let session = service.find_session(&tenant, &session_id).await?.key;
    let command = Command::Interrupt(Interrupt { turn });
    let mut submitted = inbox::submit(service, &session, request_id, command).await?;
    let running = submitted.accepted().await?.turn;
    let was_interrupted = running > 0 && (turn == 0 || turn == running);
    let result = if was_interrupted { Some(submitted.turn_result(running).await?) } else { None };
    Ok(InterruptResponse { result })
}

/// Scopes a request id, so that it marks a retry only for the same kind of answer to the same call.
fn answer_id(kind: &str, call_id: &str, request_id: &str) -> Checked<String> {
    let call_id = checks::id("call_id", call_id)?;
    Ok(RequestId::parse(request_id)?.scoped(&format!("{kind}/{call_id}")))
}
