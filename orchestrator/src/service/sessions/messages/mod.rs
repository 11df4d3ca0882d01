//! Operations on the messages that a client sends to a session: send, list and withdraw.
//!
//! A message is durable once it is in the inbox. Sending it again with the same request id finds the
//! first one, and never starts a second turn.

mod attachments;
mod draft;
pub(super) mod initial;
mod outcome;
mod round_robin;
mod sandbox_status;
pub mod tasks;

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_machine::{Command, SendMessage, Withdraw, text_of};

use self::draft::Draft;
use crate::ids::SessionKey;
use crate::service::idempotency::RequestId;
use crate::service::page::Page;
use crate::service::{Caller, Error, Resource, Result, Role, Service, checks, client_view, inbox};
use crate::store::{Receipt, Ticket};

/// How long [`send`] waits for the session to accept a stored message, before it reports the message
/// as pending.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn send(
    service: &Service,
    caller: Caller,
    request: SendMessageRequest,
) -> Result<SendMessageResponse> {
    let tenant = caller.authorize(Role::Run)?;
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
    checks::not_negative("turn", turn)?;
    let delivery = match checks::known("delivery", delivery)? {
        Delivery::Unspecified => Delivery::NextTurn,
        delivery => delivery,
    };
    let request_id = RequestId::parse(&request_id)?;
    let draft = Draft { text: text.clone(), delivery, model, options, attachments };
    let retry_fingerprint = request_id.given().map(|_| draft.fingerprint());
    // A retry may leave the text out.
    let is_only_retry = request_id.given().is_some() && draft.is_blank();
    let message = if is_only_retry { None } else { Some(draft.check(service, "text")?) };
    let request_id = request_id.or_new();
    let session = service.find_session(&tenant, &session_id).await?;

    let earlier = match retry_fingerprint {
        Some(it) => inbox::earlier_message(service, &session.key, &request_id, it).await?,
        None => None,
    };
    let mut submitted = match earlier {
        Some(earlier) => earlier,
        None => {
            let message = message.ok_or_else(|| checks::blank_message("text"))?;
            let turn = target_turn(turn, &session.summary);
            message.submit(service, &session, &request_id, turn, None).await?
        }
    };
    let (state, turn) = match tokio::time::timeout(ACCEPT_TIMEOUT, submitted.accepted()).await {
        Ok(Ok(receipt)) if receipt.message_state == MessageState::PolicyViolation => {
            return Err(policy_violation(service, &session.key, &request_id, &receipt).await?);
        }
        Ok(Ok(receipt)) => (receipt.message_state, receipt.turn),
        Ok(Err(error)) if !error.is_unavailable() => return Err(error),
        // The message is stored, so the call has succeeded.
        Ok(Err(_)) | Err(_) => (MessageState::Pending, 0),
    };
    let message =
        InboxMessage { request_id, text, delivery: delivery.into(), state: state.into(), turn };
    Ok(SendMessageResponse { message: Some(message) })
}

/// The turn that a steering message is for. If the client names none it is the running one, so that
/// a message that waits in the inbox cannot steer a later turn.
fn target_turn(requested: i32, session: &Session) -> i32 {
    if requested == 0 && session.state() == SessionState::Running {
        session.turns
    } else {
        requested
    }
}

pub async fn list_pending(
    service: &Service,
    caller: Caller,
    request: ListPendingMessagesRequest,
) -> Result<ListPendingMessagesResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::parse(request.page_size, &request.page_token)?;
    let session = service.find_session(&tenant, &request.session_id).await?.key;
    let (after, count) = (page.after.unwrap_or(0), page.fetch_count());
    let pending = service.store.inbox().pending_messages(&session.id, after, count).await?;
    let pending = pending.into_iter().map(|(position, message)| {
        let MessageReceived { request_id, content, delivery, .. } = message;
        let state = MessageState::Pending.into();
        (position, InboxMessage { request_id, text: text_of(&content), delivery, state, turn: 0 })
    });
    let (messages, next_page_token) = page.fill(pending);
    Ok(ListPendingMessagesResponse { messages, next_page_token })
}

pub async fn withdraw(
    service: &Service,
    caller: Caller,
    request: WithdrawMessageRequest,
) -> Result<WithdrawMessageResponse> {
    const FIELD: &str = "message_request_id";
    let tenant = caller.authorize(Role::Run)?;
    let request_id: String = checks::id(FIELD, &request.message_request_id)?.into();
    let session = service.find_session(&tenant, &request.session_id).await?.key;
    let ticket = Ticket::of_message(&session, request_id.clone());
    let Some(receipt) = service.store.inbox().receipt(&ticket).await? else {
        return Err(Error::not_found(Resource::Message, FIELD, request_id));
    };
    if receipt.message_state != MessageState::Withdrawn {
        inbox::send(service, &session, Command::Withdraw(Withdraw { request_id })).await?;
    }
    Ok(WithdrawMessageResponse {})
}

/// The command that sends `message`, with this server's default model recorded in it.
pub(super) fn send_command(service: &Service, message: MessageReceived, turn: i32) -> SendMessage {
    SendMessage {
        message: Box::new(message),
        turn,
        default_model: service.default_model.name.as_deref().unwrap_or_default().into(),
        default_context_window: service.default_model.context_window,
        ..Default::default()
    }
}

/// The error for a message that a guardrail or hook dropped, with the reason that was logged.
async fn policy_violation(
    service: &Service,
    session: &SessionKey,
    request_id: &str,
    receipt: &Receipt,
) -> Result<Error> {
    let accepted_at = receipt.taken_at.unwrap_or_default();
    let reason = client_view::find_last(service, &session.id, accepted_at, |kind| match kind {
        Kind::MessageDropped(dropped) if dropped.request_id == request_id => Some(dropped.detail),
        _ => None,
    });
    Ok(Error::PolicyViolation(reason.await?.unwrap_or_default()))
}
