//! Giving a session work, and taking it back.

use std::time::Duration;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_machine::{CancelCall, Command, Interrupt, SendMessage, Withdraw, block, text_of};
use berth_shared::id::ClientId;
use berth_shared::status::with_reason;
use berth_shared::{page, telemetry};
use tonic::Code;

use super::sessions::{self, Blueprint};
use super::{Api, Result, checks, errors, paginate};
use crate::access::Caller;
use crate::ids::{self, SessionKey};
use crate::store::Ticket;

/// How long `SendMessage` waits to learn more than that its message is stored.
const RECEIPT_WAIT: Duration = Duration::from_secs(1);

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
    } = request;
    checks::message_text("task", &task)?;
    checks::model(&api.runtime.providers, "model", model.as_ref())?;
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
        },
    )?;
    let session = match api.store().find_session(&tenant, &blueprint.name).await? {
        Some(session) => session,
        None => {
            let agent = blueprint.agent(api, &tenant).await?;
            require_model(api, model.as_ref(), async { Ok(agent.model.clone()) }).await?;
            api.runtime.check_room()?;
            blueprint.build(api, &tenant, agent).await?.0
        }
    };
    blueprint.check_against(&session.summary)?;

    let request_id = blueprint.request_id.map_or_else(ids::mint, Into::into);
    let message =
        message(api, &session.key, &request_id, task, Delivery::NextTurn, 0, model).await?;
    let mut submitted = api.submit(&session.key, request_id, message).await?;
    let receipt = submitted.dequeued().await?;
    if receipt.message_state != MessageState::Delivered {
        return Err(with_reason(
            Code::Aborted,
            "MESSAGE_DROPPED",
            "the task was withdrawn before its turn",
        ));
    }
    let TurnResult { success, output, stop_reason, usage, execution_time, error, turn, .. } =
        submitted.turn_result(receipt.turn).await?;
    let session_state = api.store().summary(&session.key.id).await?.state;
    Ok(RunTaskResponse {
        session_id: blueprint.name,
        success,
        output,
        stop_reason,
        usage,
        execution_time,
        error,
        turn,
        session_state,
    })
}

pub async fn send(
    api: &Api,
    caller: Caller,
    request: SendMessageRequest,
) -> Result<SendMessageResponse> {
    let SendMessageRequest { session_id, text, request_id, delivery, turn, model } = request;
    checks::message_text("text", &text)?;
    checks::model(&api.runtime.providers, "model", model.as_ref())?;
    checks::within("turn", Some(turn), 0..=i32::MAX)?;
    let delivery = checks::known::<Delivery>("delivery", delivery)?.max(Delivery::NextTurn);
    let request_id =
        ClientId::optional("request_id", &request_id)?.map_or_else(ids::mint, Into::into);
    let session = sessions::find(api, &caller.tenant, &session_id).await?;

    // A steer that waits in the inbox must not land in a later turn than the one that its sender saw.
    let turn = if turn == 0 && session.summary.state() == SessionState::Running {
        session.summary.turns
    } else {
        turn
    };
    let message =
        message(api, &session.key, &request_id, text.clone(), delivery, turn, model).await?;
    let mut submitted = api.submit(&session.key, request_id.clone(), message).await?;
    let (state, turn) = match tokio::time::timeout(RECEIPT_WAIT, submitted.taken()).await {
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

async fn message(
    api: &Api,
    session: &SessionKey,
    request_id: &str,
    text: String,
    delivery: Delivery,
    turn: i32,
    model: Option<ModelSettings>,
) -> Result<Command> {
    if delivery == Delivery::NextTurn {
        require_model(api, model.as_ref(), pinned_model(api, session)).await?;
    }
    let content = vec![block(Block::Text(text))];
    let message = MessageReceived {
        request_id: request_id.into(),
        content,
        delivery: delivery.into(),
        model,
        traceparent: telemetry::traceparent(),
    };
    Ok(Command::Send(SendMessage {
        message: Box::new(message),
        turn,
        default_model: api.default_model.to_string(),
        default_context_window: api.default_context_window,
    }))
}

/// The agent's settings are fetched only if neither the server nor the request names a model.
async fn require_model(
    api: &Api,
    asked: Option<&ModelSettings>,
    of_agent: impl Future<Output = Result<Option<ModelSettings>>>,
) -> Result<()> {
    let is_named = |settings: Option<&ModelSettings>| {
        settings.is_some_and(|settings| !settings.name.is_empty())
    };
    if !api.default_model.is_empty() || is_named(asked) || is_named(of_agent.await?.as_ref()) {
        return Ok(());
    }
    let message = "model.name: no model is chosen; set it here or on the agent, or start `berth serve` with --model PROVIDER/MODEL";
    Err(with_reason(Code::FailedPrecondition, "NO_MODEL", message))
}

async fn pinned_model(api: &Api, session: &SessionKey) -> Result<Option<ModelSettings>> {
    match api.store().events(&session.id, 0, 1).await?.pop().and_then(|event| event.kind) {
        Some(Kind::SessionCreated(created)) => Ok(created.agent.and_then(|agent| agent.model)),
        _ => Ok(None),
    }
}
