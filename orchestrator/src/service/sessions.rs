//! Sessions as resources: create, get, list, archive and delete.

use berth_api::v1::*;
use berth_machine::history::Target;
use berth_machine::{Archive, Command, Rejection};
use berth_shared::id::ClientId;
use berth_shared::status::with_reason;
use berth_shared::{page, telemetry};
use tonic::Code;

use super::blueprint::Blueprint;
use super::{Api, Result, checks, errors, moments, paginate};
use crate::ids::{SessionId, Tenant};
use crate::service::access::Caller;
use crate::store::{SessionFilter, StoredSession};

/// A session that has the wanted name, if this very request created it.
pub fn repeated(session: StoredSession, field: &str, request_id: &str) -> Result<StoredSession> {
    if request_id.is_empty() || request_id != session.create_request_id {
        let message = format!("{field}: there is already a session {:?}", session.key.name);
        return Err(with_reason(Code::AlreadyExists, "SESSION_EXISTS", message));
    }
    Ok(session)
}

pub async fn find(api: &Api, tenant: &Tenant, session_id: &str) -> Result<StoredSession> {
    let name = ClientId::parse("session_id", session_id)?;
    telemetry::record("session_id", &name);
    api.store()
        .find_session(tenant, &name)
        .await?
        .ok_or_else(|| errors::not_found("session", "session_id", &name))
}

pub async fn create(
    api: &Api,
    Caller { tenant, .. }: Caller,
    request: CreateSessionRequest,
) -> Result<CreateSessionResponse> {
    let blueprint = Blueprint::check(&tenant, request)?;
    let (session, is_new) =
        blueprint.build(api, &tenant, blueprint.agent(api, &tenant).await?).await?;
    let session = if is_new {
        session
    } else {
        let first = repeated(session, "session_id", &blueprint.request.request_id)?;
        blueprint.check_against(api, &first).await?;
        first
    };
    Ok(CreateSessionResponse { session: Some(session.summary) })
}

pub async fn get(
    api: &Api,
    caller: Caller,
    request: GetSessionRequest,
) -> Result<GetSessionResponse> {
    Ok(GetSessionResponse {
        session: Some(find(api, &caller.tenant, &request.session_id).await?.summary),
    })
}

pub async fn list(
    api: &Api,
    caller: Caller,
    request: ListSessionsRequest,
) -> Result<ListSessionsResponse> {
    let size = page::size(request.page_size)?;
    checks::labels(&request.labels)?;
    let parent = match ClientId::optional("parent_session_id", &request.parent_session_id)? {
        Some(parent) => Some(find(api, &caller.tenant, &parent).await?.key.id),
        None => None,
    };
    let filter = SessionFilter {
        parent,
        before: page::cursor::<uuid::Uuid>(&request.page_token)?
            .map(|id| SessionId::from(id.simple().to_string())),
        state: Some(checks::known("state", request.state)?)
            .filter(|state| *state != SessionState::Unspecified),
        labels: request.labels,
    };
    let (sessions, next_page_token) =
        paginate(api.store().list_sessions(&caller.tenant, &filter, size + 1).await?, size);
    Ok(ListSessionsResponse { sessions, next_page_token })
}

pub async fn archive(
    api: &Api,
    caller: Caller,
    request: ArchiveSessionRequest,
) -> Result<ArchiveSessionResponse> {
    let StoredSession { key: session, summary, .. } =
        find(api, &caller.tenant, &request.session_id).await?;
    // Closing saves the files too. Finding out now that it cannot leaves the session usable.
    let is_open = !matches!(summary.state(), SessionState::Archived | SessionState::Expired);
    let present = moments::read(api, &session, Target::Present).await?;
    if is_open && present.needs_checkpoint() {
        moments::save_for_release(api, &session, present).await?;
    }
    api.command(&session, Command::Archive(Archive {})).await?;
    Ok(ArchiveSessionResponse { session: Some(api.store().summary(&session.id).await?) })
}

pub async fn delete(
    api: &Api,
    caller: Caller,
    request: DeleteSessionRequest,
) -> Result<DeleteSessionResponse> {
    let session = find(api, &caller.tenant, &request.session_id).await?;
    if !session.summary.parent_session_id.is_empty() {
        return Err(errors::rejected(Rejection::Thread));
    }
    let removals = api.store().delete_session(&session.key).await?;
    api.runtime.remove_now(removals).await;
    Ok(DeleteSessionResponse {})
}
