//! Operations on sessions. This file has those on the session as a resource: create, get, list,
//! archive and delete.

pub mod actions;
pub(super) mod checkpoints;
mod config;
pub mod context;
pub mod forks;
pub mod goals;
pub mod history;
pub mod messages;
mod repository;
pub mod streams;

use berth_api::v1::*;
use berth_machine::history::Target;
use berth_machine::{Archive, Command};
use uuid::Uuid;

use self::config::{Created, SessionConfig};
use super::idempotency::RequestId;
use super::page::Page;
use super::{Caller, Error, Result, Role, Service, checks, client_view, inbox};
use crate::ids::SessionId;
use crate::store::{SessionFilter, StoredSession};

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateSessionRequest,
) -> Result<CreateSessionResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let config = SessionConfig::parse(&caller, tenant, request)?;
    let agent = config.agent(service).await?;
    let session = match config.create(service, agent).await? {
        Created::New(session) => session,
        Created::Existing(session) => {
            check_is_retry(&session, "session_id", &config.request_id)?;
            config.check_matches(service, &session).await?;
            session
        }
    };
    Ok(CreateSessionResponse { session: Some(client_view::session(service, session.summary)) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetSessionRequest,
) -> Result<GetSessionResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let session = service.find_session(&tenant, &request.session_id).await?;
    Ok(GetSessionResponse { session: Some(client_view::session(service, session.summary)) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListSessionsRequest,
) -> Result<ListSessionsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::<Uuid>::parse(request.page_size, &request.page_token)?;
    checks::labels(&request.labels)?;
    let parent = match checks::optional_id("parent_session_id", &request.parent_session_id)? {
        Some(parent) => Some(service.find_session(&tenant, &parent).await?.key.id),
        None => None,
    };
    let state = match checks::known("state", request.state)? {
        SessionState::Unspecified => None,
        state => Some(state),
    };
    let before = page.after.map(|id| SessionId::from(id.simple().to_string()));
    let filter = SessionFilter { parent, before, state, labels: request.labels };
    let found = service.store.sessions().list(&tenant, &filter, page.fetch_count()).await?;
    let (sessions, next_page_token) = page.fill(found);
    let sessions = sessions.into_iter().map(|it| client_view::session(service, it)).collect();
    Ok(ListSessionsResponse { sessions, next_page_token })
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
