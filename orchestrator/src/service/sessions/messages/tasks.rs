//! `RunTask`: finds or creates a session, sends it a message, and waits for the turn.
//!
//! The task survives the call. A client that loses its connection repeats the request with the same
//! request id, and waits for the same turn.

use berth_api::v1::*;

use super::draft::{self, Draft};
use super::policy_violation;
use crate::ids::SessionKey;
use crate::service::inbox::{self, Submitted};
use crate::service::sessions::config::{Created, SessionConfig};
use crate::service::{Caller, Error, Result, Role, Service, client_view};

const WAITING: &str = "the session waits for its pending actions; answer them, then repeat this call with its request_id";

pub async fn run(
    service: &Service,
    caller: Caller,
    request: RunTaskRequest,
) -> Result<RunTaskResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let (session_request, draft) = split(request);
    let config = SessionConfig::parse(&caller, tenant, session_request)?;
    let request_id = config.request_id.or_new();
    let (session, submitted) = submit(service, &config, draft, &request_id).await?;
    let (result, summary) = wait(service, &session, &request_id, submitted).await?;
    let summary = client_view::session(service, summary);
    Ok(RunTaskResponse {
        session_id: summary.session_id,
        session_state: summary.state,
        pending_actions: summary.pending_actions,
        request_id,
        turn: result.turn,
        success: result.success,
        output: result.output,
        stop_reason: result.stop_reason,
        error: result.error,
        usage: result.usage,
        execution_time: result.execution_time,
        memory: result.memory,
        evaluation: result.evaluation,
        round: result.round,
    })
}

/// Separates what the request says about the session from the message.
fn split(request: RunTaskRequest) -> (CreateSessionRequest, Draft) {
    let session = CreateSessionRequest {
        session_id: request.session_id,
        request_id: request.request_id,
        agent_id: request.agent_id,
        agent_version: request.agent_version,
        environment_id: request.environment_id,
        title: request.title,
        labels: request.labels,
        policy: request.policy,
        vault_ids: request.vault_ids,
        repository: request.repository,
        repositories: request.repositories,
        user_id: request.user_id,
        correlation_id: request.correlation_id,
        network: request.network,
        ..Default::default()
    };
    let draft = Draft {
        text: request.task,
        delivery: Delivery::NextTurn,
        model: request.model,
        options: request.options,
        attachments: request.attachments,
    };
    (session, draft)
}

/// Finds the task if the request is a retry. Otherwise stores it, in a new session if need be.
async fn submit<'a>(
    service: &'a Service,
    config: &SessionConfig,
    draft: Draft,
    request_id: &str,
) -> Result<(SessionKey, Submitted<'a>)> {
    let existing = service.store.sessions().find(&config.tenant, &config.name).await?;
    if let Some(session) = &existing
        && config.request_id.given().is_some()
        && let Some(earlier) =
            inbox::earlier_message(service, &session.key, request_id, draft.fingerprint()).await?
    {
        config.check_matches(service, session).await?;
        return Ok((session.key.clone(), earlier));
    }
    let message = draft.check(service, "task")?;
    let (session, slot) = match existing {
        Some(session) => (session, None),
        None => {
            // Reserve a slot first, so that a full replica creates nothing. Writing an attachment to
            // the workspace spawns the driver in a slot of its own, so a task with attachments gives
            // this one back, and may still be refused.
            let mut slot = Some(service.runtime.reserve()?);
            if message.has_attachments() {
                slot = None;
            }
            let agent = config.agent(service).await?;
            if message.needs_agent_model(service) {
                draft::require_model(&agent)?;
            }
            let (Created::New(session) | Created::Existing(session)) =
                config.create(service, agent).await?;
            (session, slot)
        }
    };
    config.check_matches(service, &session).await?;
    let submitted = message.submit(service, &session, request_id, 0, slot).await?;
    Ok((session.key, submitted))
}

/// Waits until the task's turn has ended, or the session needs something from the client.
async fn wait(
    service: &Service,
    session: &SessionKey,
    request_id: &str,
    mut submitted: Submitted<'_>,
) -> Result<(TurnResult, Session)> {
    loop {
        let receipt = submitted.accepted().await?;
        let (ended, summary) = submitted.progress(receipt.turn).await?;
        match (receipt.message_state, ended) {
            (MessageState::Delivered, Some(result)) => return Ok((result, summary)),
            // The turn ended between the two reads.
            (MessageState::Delivered, None) if summary.turns > receipt.turn => continue,
            (MessageState::Delivered | MessageState::Pending, _) => {}
            (MessageState::PolicyViolation, _) => {
                return Err(policy_violation(service, session, request_id, &receipt).await?);
            }
            _ => return Err(Error::MessageWithdrawn),
        }
        if summary.state() == SessionState::Waiting {
            let result = TurnResult {
                turn: receipt.turn,
                stop_reason: StopReason::Waiting.into(),
                error: WAITING.into(),
                ..Default::default()
            };
            return Ok((result, summary));
        }
        submitted.changed().await?;
    }
}
