//! `ListSessions`, whose pages can be followed in both directions.

use std::str::FromStr;

use berth_api::v1::*;
use berth_shared::page;
use prost::Message;
use uuid::Uuid;

use crate::ids::{SessionId, Tenant};
use crate::service::error::invalid;
use crate::service::page::{MAX_BYTES, Page};
use crate::service::{Caller, Error, Result, Role, Service, checks, client_view};
use crate::store::SessionFilter;

/// Marks a cursor that leads to the previous page.
const BACKWARDS: &str = "-";

struct Cursor {
    id: SessionId,
    is_backwards: bool,
}

impl FromStr for Cursor {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let earlier = text.strip_prefix(BACKWARDS);
        let id = Uuid::from_str(earlier.unwrap_or(text))?.simple().to_string().into();
        Ok(Self { id, is_backwards: earlier.is_some() })
    }
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListSessionsRequest,
) -> Result<ListSessionsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::<Cursor>::parse(request.page_size, &request.page_token)?;
    let view = checks::known("view", request.view)?;
    let is_backwards = page.after.as_ref().is_some_and(|cursor| cursor.is_backwards);
    let mut filter = filter(service, &tenant, request).await?;
    filter.oldest_first ^= is_backwards;
    filter.after = page.after.as_ref().map(|cursor| cursor.id.clone());
    let found = service.store.sessions().list(&tenant, &filter, page.fetch_count()).await?;

    let mut listed = Vec::new();
    let mut bytes = 0;
    let mut has_more = found.len() > page.size;
    for (id, summary) in found.into_iter().take(page.size) {
        let session = match view {
            SessionView::Full => {
                match client_view::full_session(service, &id, summary.clone()).await {
                    // It was deleted meanwhile, or a newer replica wrote its log. The others still list.
                    Err(Error::SessionGone | Error::ServerTooOld(_)) => {
                        client_view::session(service, summary)
                    }
                    session => session?,
                }
            }
            SessionView::Basic | SessionView::Unspecified => client_view::session(service, summary),
        };
        bytes += session.encoded_len();
        if bytes > MAX_BYTES && !listed.is_empty() {
            has_more = true;
            break;
        }
        listed.push((id, session));
    }

    let (mut has_previous, mut has_next) = (page.after.is_some(), has_more);
    if is_backwards {
        listed.reverse();
        std::mem::swap(&mut has_previous, &mut has_next);
    }
    let token = |is_wanted: bool, mark: &str, edge: Option<&(SessionId, Session)>| match edge {
        Some((id, _)) if is_wanted => page::token(format!("{mark}{id}")),
        _ => String::new(),
    };
    Ok(ListSessionsResponse {
        previous_page_token: token(has_previous, BACKWARDS, listed.first()),
        next_page_token: token(has_next, "", listed.last()),
        sessions: listed.into_iter().map(|(_, session)| session).collect(),
    })
}

async fn filter(
    service: &Service,
    tenant: &Tenant,
    request: ListSessionsRequest,
) -> Result<SessionFilter> {
    checks::labels(&request.labels)?;
    let mut states = vec![checks::known("state", request.state)?];
    for state in request.states {
        states.push(checks::known("states", state)?);
    }
    states.retain(|state| *state != SessionState::Unspecified);
    states.sort();
    states.dedup();
    let agent_id = checks::optional_id("agent_id", &request.agent_id)?.map(String::from);
    if request.agent_version.is_some() && agent_id.is_none() {
        return Err(invalid("agent_version", "needs an agent_id").into());
    }
    let parent = match checks::optional_id("parent_session_id", &request.parent_session_id)? {
        Some(parent) => Some(service.find_session(tenant, &parent).await?.key.id),
        None if request.all_depths => {
            return Err(invalid("all_depths", "needs a parent_session_id").into());
        }
        None => None,
    };
    Ok(SessionFilter {
        schedule_id: checks::optional_id("schedule_id", &request.schedule_id)?.map(Into::into),
        labels: request.labels,
        states,
        waits_for_model: request.waits_for_model,
        agent_id,
        agent_version: request.agent_version,
        memory_store_id: checks::optional_id("memory_store_id", &request.memory_store_id)?
            .map(String::from),
        created: request.create_time.map(|range| checks::time_range(Some(range))),
        parent,
        all_depths: request.all_depths,
        oldest_first: request.oldest_first,
        after: None,
    })
}
