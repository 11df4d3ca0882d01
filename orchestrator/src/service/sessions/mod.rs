//! Operations on sessions. This file has those on the session as a resource: create, get,
//! archive and delete.

pub mod actions;
mod budget;
pub(super) mod checkpoints;
mod config;
pub mod context;
mod dry_run;
pub mod forks;
pub mod goals;
pub mod history;
mod list;
pub mod messages;
mod overrides;
mod repository;
pub mod streams;
mod update;

use berth_api::v1::*;
use berth_machine::history::Target;
use berth_machine::{Archive, Command};

pub(super) use self::config::session_name;
use self::config::{Created, SessionConfig};
pub(super) use self::dry_run::dry_run;
pub use self::list::list;
use self::messages::initial::InitialMessages;
pub use self::update::update;
use super::idempotency::RequestId;
use super::{Caller, Error, Result, Role, Service, checks, client_view, inbox};
use crate::store::StoredSession;

pub async fn create(
    service: &Service,
    caller: Caller,
    mut request: CreateSessionRequest,
) -> Result<CreateSessionResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let messages = std::mem::take(&mut request.initial_messages);
    let config = SessionConfig::parse(&caller, tenant, request)?;
    let messages = InitialMessages::check(service, &config.name, messages)?;
    // A retry must succeed even if what the first try used is gone by now.
    let existing = match config.request_id.given() {
        Some(_) => service.store.sessions().find(&config.tenant, &config.name).await?,
        None => None,
    };
    let (created, slot) = match existing {
        Some(session) => (Created::Existing(session), None),
        None => {
            let first_event = config.first_event(service, config.agent(service).await?).await?;
            let slot = messages.admit(service, &config.tenant, &first_event).await?;
            (config.store(service, first_event).await?, slot)
        }
    };
    let session = match created {
        Created::New(session) => session,
        Created::Existing(session) => {
            check_is_retry(&session, "session_id", &config.request_id)?;
            config.check_matches(service, &session).await?;
            session
        }
    };
    messages.submit(service, &session, slot).await?;
    let session = client_view::current_session(service, &session.key.id).await?;
    Ok(CreateSessionResponse { session: Some(session) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetSessionRequest,
) -> Result<GetSessionResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let view = checks::known("view", request.view)?;
    let id = service.find_session(&tenant, &request.session_id).await?.key.id;
    let summary = service.store.sessions().status(&id).await?;
    let session = match view {
        SessionView::Basic => client_view::session(service, summary),
        SessionView::Full | SessionView::Unspecified => {
            client_view::full_session(service, &id, summary).await?
        }
    };
    Ok(GetSessionResponse { session: Some(session) })
}

pub async fn archive(
    service: &Service,
    caller: Caller,
    request: ArchiveSessionRequest,
) -> Result<ArchiveSessionResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let StoredSession { key: session, summary, .. } =
        service.find_session(&tenant, &request.session_id).await?;
    // Archiving saves the files too. Saving them first leaves the session usable if that fails.
    let is_open = !matches!(summary.state(), SessionState::Archived | SessionState::Expired);
    let present = checkpoints::search(service, &session, Target::Present).await?;
    if is_open && present.needs_checkpoint() {
        checkpoints::save_for_release(service, &session, present).await?;
    }
    inbox::send(service, &session, Command::Archive(Archive {})).await?;
    let archived = client_view::current_session(service, &session.id).await?;
    Ok(ArchiveSessionResponse { session: Some(archived) })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteSessionRequest,
) -> Result<DeleteSessionResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let session = service.find_session(&tenant, &request.session_id).await?;
    if !session.summary.parent_session_id.is_empty() {
        return Err(Error::Subagent);
    }
    let removals = service.store.sessions().delete(&session.key).await?;
    service.runtime.remove_now(removals).await;
    Ok(DeleteSessionResponse {})
}

/// For a request to create a session whose name is taken: passes only if the request is a retry of
/// the one that created it.
fn check_is_retry(
    existing: &StoredSession,
    field: &'static str,
    request_id: &RequestId,
) -> Result<()> {
    if request_id.given() != Some(&existing.create_request_id) {
        return Err(Error::SessionExists { field, name: existing.key.name.clone() });
    }
    Ok(())
}
