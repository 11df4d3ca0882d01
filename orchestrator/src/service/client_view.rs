//! Sessions and their logs as clients see them. Whatever an operation returns from a log comes
//! from this module, which passes each event through [`berth_machine::projection`].
//!
//! It adds one thing to the projection. Tool calls are stored with their secrets masked, but a
//! client that runs a tool needs the exact arguments. They are decrypted here for as long as the call
//! waits for its result.

use std::collections::BTreeSet;

use berth_api::v1::event::Kind;
use berth_api::v1::pending_action::Action;
use berth_api::v1::{
    Event, GetGoalResponse, GetPromptResponse, PendingAction, Session, SessionState,
    ToolCallDeferred,
};
use berth_machine::projection::{self, History};
use berth_machine::{Cipher, Command, Input, SendMessage, State};
use berth_provider::Wait;

use super::{Result, Service};
use crate::clock;
use crate::ids::SessionId;
use crate::runtime::models;
use crate::store::EventFilter;

/// A stored session summary, ready to be returned.
pub fn session(service: &Service, mut summary: Session) -> Session {
    for pending in &mut summary.pending_actions {
        if let Some(Action::ToolCall(call)) = &mut pending.action {
            decrypt_arguments(service, call);
        }
    }
    summary
}

/// The session as it is now.
pub async fn current_session(service: &Service, id: &SessionId) -> Result<Session> {
    full_session(service, id, service.store.sessions().status(id).await?).await
}

/// Adds to a summary what is too large to store again with each commit.
pub async fn full_session(service: &Service, id: &SessionId, summary: Session) -> Result<Session> {
    let mut session = session(service, summary);
    let created = service.store.log().created(id).await?;
    let created = Event { kind: Some(Kind::SessionCreated(created)), ..Default::default() };
    if let Some(Kind::SessionCreated(created)) = projection::for_clients(created).kind {
        session.agent = created.agent;
        session.vault_ids = created.vault_ids;
    }
    if session.agent_sequence > 0
        && let Some(event) = events(service, id, session.agent_sequence - 1, 1).await?.pop()
        && let Some(Kind::SessionUpdated(updated)) = event.kind
    {
        session.agent = updated.agent;
    }
    // An older version's summary lacks these times.
    if session.update_time.is_none() {
        let last = events(service, id, session.last_sequence - 1, 1).await?.pop();
        session.update_time = last.and_then(|event| event.time);
        if matches!(session.state(), SessionState::Archived | SessionState::Expired) {
            session.close_time = session.update_time;
        }
    }
    Ok(session)
}

/// Up to `limit` events that follow the sequence `after`.
pub async fn events(
    service: &Service,
    id: &SessionId,
    after: i64,
    limit: usize,
) -> Result<Vec<Event>> {
    for_clients(service, id, service.store.log().events(id, after, limit).await?).await
}

/// Up to `limit` events that match.
pub async fn search(
    service: &Service,
    id: &SessionId,
    filter: &EventFilter,
    limit: usize,
) -> Result<Vec<Event>> {
    for_clients(service, id, service.store.log().search(id, filter, limit).await?).await
}

async fn for_clients(
    service: &Service,
    id: &SessionId,
    mut events: Vec<Event>,
) -> Result<Vec<Event>> {
    decrypt_waiting_calls(service, id, &mut events).await?;
    Ok(events.into_iter().map(projection::for_clients).collect())
}

/// What `pick` returns for the last event after the sequence `after` for which it returns anything.
pub async fn find_last<T: Send>(
    service: &Service,
    id: &SessionId,
    after: i64,
    pick: impl Fn(Kind) -> Option<T> + Send + Sync,
) -> Result<Option<T>> {
    let mut last = None;
    let read = |event: &Event| {
        if let Some(found) = projection::for_clients(event.clone()).kind.and_then(&pick) {
            last = Some(found);
        }
    };
    service.store.log().replay(id, after, read).await?;
    Ok(last)
}

pub async fn history(service: &Service, id: &SessionId) -> Result<History> {
    let mut history = History::default();
    service.store.log().replay(id, 0, |event| history.apply(event)).await?;
    Ok(history)
}

/// The next request to the model, without the text of held messages. An idle session is shown as
/// it would answer `message`.
pub async fn prompt(
    service: &Service,
    id: &SessionId,
    message: SendMessage,
) -> Result<GetPromptResponse> {
    let mut state = State::new(&**id);
    let mut held = BTreeSet::new();
    let read = |event: &Event| {
        held.extend(projection::held_message(event));
        state.apply(event);
    };
    service.store.log().replay(id, 0, read).await?;
    let names = state.models_to_describe([&Command::Send(message.clone())]);
    let models = models::describe(&service.providers, names, Wait::Briefly).await;
    let described = state.admit(Input::ModelsDescribed(models), clock::now());
    state.record(described.unwrap_or_default(), clock::now(), &mut Vec::new());
    Ok(state.preview(message, held, clock::now()))
}

/// The machine keeps the text of held answers out of both the goal and the task frame.
pub async fn goal(service: &Service, id: &SessionId) -> Result<GetGoalResponse> {
    let mut state = State::new(&**id);
    service.store.log().replay(id, 0, |event| state.apply(event)).await?;
    Ok(GetGoalResponse {
        goal: state.goal().cloned(),
        task_frame: Some(state.task_frame().clone()),
    })
}

async fn decrypt_waiting_calls(
    service: &Service,
    id: &SessionId,
    events: &mut [Event],
) -> Result<()> {
    let calls = events.iter_mut().flat_map(projection::client_calls);
    let encrypted = Vec::from_iter(calls.filter(|call| !call.sealed_arguments.is_empty()));
    if encrypted.is_empty() {
        return Ok(());
    }
    let pending = service.store.sessions().summary(id).await?.pending_actions;
    for call in encrypted {
        if pending.iter().any(|action| waits_for(action, &call.call_id)) {
            decrypt_arguments(service, call);
        }
    }
    Ok(())
}

fn waits_for(pending: &PendingAction, call_id: &str) -> bool {
    matches!(&pending.action, Some(Action::ToolCall(call)) if call.call_id == call_id)
}

fn decrypt_arguments(service: &Service, call: &mut ToolCallDeferred) {
    let sealed = std::mem::take(&mut call.sealed_arguments);
    if let Some(exact) = service.keyring.masking().open(&sealed) {
        call.arguments_json = exact;
    }
}
