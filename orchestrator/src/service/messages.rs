//! Giving a session work, and taking it back.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_machine::{CancelCall, Command, Interrupt, Withdraw, text_of};
use berth_shared::id::ClientId;
use berth_shared::page;
use berth_shared::status::with_reason;
use tonic::Code;

use super::blueprint::Blueprint;
use super::commands::Submitted;
use super::drafts::{Draft, require_model};
use super::{Api, Result, checks, errors, paginate, sessions};
use crate::ids::{self, SessionKey, Tenant};
use crate::service::access::Caller;
use crate::store::{Receipt, Ticket};

/// How long `SendMessage` waits to learn more than that its message is stored.
const RECEIPT_WAIT: Duration = Duration::from_secs(1);

const WAITING: &str = "the session waits for its pending actions; answer them, then repeat this call with its request_id";

pub async fn run_task(
    api: &Api,
    Caller { tenant, .. }: Caller,
    request: RunTaskRequest,
) -> Result<RunTaskResponse> {
    let RunTaskRequest {
        task,
        session_id,
        request_id,
        agent_id,
        agent_version,
        environment_id,
        title,
        labels,
        model,
        policy,
        vault_ids,
        repository,
        options,
        attachments,
        user_id,
        correlation_id,
    } = request;
    let draft = Draft { text: task, model, options, attachments, ..Draft::default() };
    let blueprint = Blueprint::check(
        &tenant,
        CreateSessionRequest {
            session_id,
            request_id,
            agent_id,
            agent_version,
            environment_id,
            title,
            labels,
            policy,
            vault_ids,
            repository,
            user_id,
            correlation_id,
        },
    )?;
    let request_id = blueprint.request_id.clone().map_or_else(ids::mint, Into::into);
    let (session, mut submitted) =
        submit_task(api, &tenant, &blueprint, draft, &request_id).await?;
    let (result, summary) = loop {
        let receipt = submitted.taken().await?;
        let (ended, summary) = submitted.progress(receipt.turn).await?;
        let result = match receipt.message_state {
            MessageState::Delivered if ended.is_some() => ended,
            MessageState::Delivered if summary.turns > receipt.turn => continue,
            MessageState::Delivered | MessageState::Pending => {
                (summary.state() == SessionState::Waiting).then(|| TurnResult {
                    turn: receipt.turn,
                    stop_reason: StopReason::Waiting.into(),
                    error: WAITING.into(),
                    ..Default::default()
                })
            }
            MessageState::PolicyViolation => {
                return Err(violation(api, &session, &request_id, &receipt).await?);
            }
            _ => {
                return Err(with_reason(
                    Code::Aborted,
                    "MESSAGE_DROPPED",
                    "the task was withdrawn before its turn",
                ));
            }
        };
        match result {
            Some(result) => break (result, summary),
            None => submitted.pause().await?,
        }
    };
    let TurnResult {
        success,
        output,
        stop_reason,
        usage,
        execution_time,
        error,
        turn,
        memory,
        evaluation,
        round,
        ..
    } = result;
    let Session { session_id, state: session_state, pending_actions, .. } = summary;
    Ok(RunTaskResponse {
        session_id,
        success,
        output,
        stop_reason,
        usage,
        execution_time,
        error,
        turn,
        session_state,
        pending_actions,
        request_id,
        memory,
        evaluation,
        round,
    })
}

/// Finds the task if the request is a repeat, and otherwise stores it, in a new session if need be.
async fn submit_task<'a>(
    api: &'a Api,
    tenant: &Tenant,
    blueprint: &Blueprint,
    draft: Draft,
    request_id: &str,
) -> Result<(SessionKey, Submitted<'a>)> {
    let found = api.store().find_session(tenant, &blueprint.name).await?;
    if let Some(session) = &found
        && blueprint.request_id.is_some()
        && let Some(first) =
            api.repeated_message(&session.key, request_id, draft.fingerprint()).await?
    {
        blueprint.check_against(api, session).await?;
        return Ok((session.key.clone(), first));
    }
    let draft = draft.check(api, "task")?;
    let mut slot = None;
    let session = match found {
        Some(session) => session,
        None => {
            // A file for the workspace starts the driver, which takes a slot of its own. So a task
            // with attachments only checks for room here, and may yet be refused.
            slot = Some(api.runtime.reserve()?).filter(|_| draft.attachments.is_empty());
            let agent = blueprint.agent(api, tenant).await?;
            require_model(api, draft.model.as_ref(), async { Ok(agent.model.clone()) }).await?;
            blueprint.build(api, tenant, agent).await?.0
        }
    };
    blueprint.check_against(api, &session).await?;
    let submitted = draft.submit(api, slot, &session.key, request_id, 0).await?;
    Ok((session.key, submitted))
}

pub async fn send(
    api: &Api,
    caller: Caller,
    request: SendMessageRequest,
) -> Result<SendMessageResponse> {
    let SendMessageRequest {
        session_id,
        text,
        request_id,
        delivery,
        turn,
        model,
        options,
        attachments,
    } = request;
    checks::within("turn", Some(turn), 0..=i32::MAX)?;
    let delivery = checks::known::<Delivery>("delivery", delivery)?.max(Delivery::NextTurn);
    let mut draft = Draft { text: text.clone(), delivery, model, options, attachments };
    let chosen_id = ClientId::optional("request_id", &request_id)?;
    let may_be_repeat = chosen_id.is_some();
    if !(may_be_repeat && draft.is_blank()) {
        draft = draft.check(api, "text")?;
    }
    let request_id = chosen_id.map_or_else(ids::mint, Into::into);
    let session = sessions::find(api, &caller.tenant, &session_id).await?;

    // A steer that waits in the inbox must not land in a later turn than the one that its sender saw.
    let turn = if turn == 0 && session.summary.state() == SessionState::Running {
        session.summary.turns
    } else {
        turn
    };
    let first = match may_be_repeat {
        true => api.repeated_message(&session.key, &request_id, draft.fingerprint()).await?,
        false => None,
    };
    let mut submitted = match first {
        Some(first) => first,
        None => {
            checks::message_text("text", &text)?;
            draft.submit(api, None, &session.key, &request_id, turn).await?
        }
    };
    let (state, turn) = match tokio::time::timeout(RECEIPT_WAIT, submitted.taken()).await {
        Ok(Ok(receipt)) if receipt.message_state == MessageState::PolicyViolation => {
            return Err(violation(api, &session.key, &request_id, &receipt).await?);
        }
        Ok(Ok(receipt)) => (receipt.message_state, receipt.turn),
        Ok(Err(status)) if status.code() != Code::Unavailable => return Err(status),
        _ => (MessageState::Pending, 0),
    };
    Ok(SendMessageResponse {
        message: Some(InboxMessage {
            request_id,
            text,
            delivery: delivery.into(),
            state: state.into(),
            turn,
        }),
    })
}

pub async fn list_pending(
    api: &Api,
    caller: Caller,
    request: ListPendingMessagesRequest,
) -> Result<ListPendingMessagesResponse> {
    let (size, after) =
        (page::size(request.page_size)?, page::cursor(&request.page_token)?.unwrap_or(0));
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    let pending =
        api.store().pending_messages(&session.id, after, size + 1).await?.into_iter().map(
            |(position, message)| {
                let MessageReceived { request_id, content, delivery, .. } = message;
                (
                    position,
                    InboxMessage {
                        request_id,
                        text: text_of(&content),
                        delivery,
                        state: MessageState::Pending.into(),
                        turn: 0,
                    },
                )
            },
        );
    let (messages, next_page_token) = paginate(pending, size);
    Ok(ListPendingMessagesResponse { messages, next_page_token })
}

pub async fn withdraw(
    api: &Api,
    caller: Caller,
    request: WithdrawMessageRequest,
) -> Result<WithdrawMessageResponse> {
    let request_id: String =
        ClientId::parse("message_request_id", &request.message_request_id)?.into();
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    let receipt = api.store().receipt(&Ticket::of_message(&session, request_id.clone())).await?;
    match receipt
        .ok_or_else(|| errors::not_found("message", "message_request_id", &request_id))?
        .message_state
    {
        MessageState::Withdrawn => {}
        _ => _ = api.command(&session, Command::Withdraw(Withdraw { request_id })).await?,
    }
    Ok(WithdrawMessageResponse {})
}

pub async fn interrupt(
    api: &Api,
    caller: Caller,
    request: InterruptRequest,
) -> Result<InterruptResponse> {
    checks::within("turn", Some(request.turn), 0..=i32::MAX)?;
    let request_id =
        ClientId::optional("request_id", &request.request_id)?.map_or_else(ids::mint, Into::into);
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    let mut submitted = api
        .submit(&session, request_id, Command::Interrupt(Interrupt { turn: request.turn }))
        .await?;
    let running = submitted.taken().await?.turn;
    let was_stopped = running > 0 && [0, running].contains(&request.turn);
    Ok(InterruptResponse {
        result: if was_stopped { Some(submitted.turn_result(running).await?) } else { None },
    })
}

pub async fn cancel_tool_call(
    api: &Api,
    caller: Caller,
    request: CancelToolCallRequest,
) -> Result<CancelToolCallResponse> {
    let call_id = ClientId::parse("call_id", &request.call_id)?.into();
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    api.command(&session, Command::CancelCall(CancelCall { call_id })).await?;
    Ok(CancelToolCallResponse {})
}

/// The refusal of a message that a guardrail or hook dropped, with the reason that was logged.
async fn violation(
    api: &Api,
    session: &SessionKey,
    request_id: &str,
    receipt: &Receipt,
) -> Result<tonic::Status> {
    let mut reason = String::new();
    let find = |event: &Event| match &event.kind {
        Some(Kind::MessageDropped(dropped)) if dropped.request_id == request_id => {
            reason.clone_from(&dropped.detail)
        }
        _ => {}
    };
    api.store().replay(&session.id, receipt.taken_at.unwrap_or_default(), find).await?;
    Ok(with_reason(
        Code::InvalidArgument,
        "POLICY_VIOLATION",
        format!("POLICY_VIOLATION: {reason}"),
    ))
}
