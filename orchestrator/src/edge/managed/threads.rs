//! `/v1/sessions/{id}/threads`. The primary thread is the session itself. Every other is a sub-agent,
//! at any depth, and has the id of its own session.

use axum::routing::{get, post};
use berth_api::v1::{ArchiveSessionRequest, ListSessionsRequest, Session, SessionView};
use berth_shared::page;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Call, Path, Query};
use super::sessions::list::with_statuses;
use super::sessions::render::{self, Status};
use super::{ApiError, Reply, Result, Routes, agents, list, sessions, values};
use crate::service;

/// The cursor after a page that holds only the primary thread.
const AFTER_PRIMARY: &str = "primary";

pub fn routes() -> Routes {
    Routes::new()
        .route("/sessions/{id}/threads", get(list))
        .route("/sessions/{id}/threads/{thread_id}", get(retrieve))
        .route("/sessions/{id}/threads/{thread_id}/archive", post(archive))
}

/// The id of the thread of the session `root` whose log is that of `session_id`.
pub fn id(root: &str, session_id: &str) -> String {
    if session_id == root { format!("sthr_{root}") } else { session_id.into() }
}

/// The session that holds a thread's log. Fails unless the thread is one of `session_id`'s.
pub async fn session_of(call: &Call, session_id: &str, thread_id: &str) -> Result<String> {
    sessions::find(call, session_id, SessionView::Basic).await?;
    if thread_id == id(session_id, session_id) {
        return Ok(session_id.into());
    }
    let mut ancestor = thread_id.to_owned();
    while let Some(session) = sessions::find_basic(call, &ancestor).await? {
        ancestor = session.parent_session_id;
        if ancestor == session_id {
            return Ok(thread_id.into());
        }
    }
    Err(ApiError::not_found(format!("thread_id: the session has no thread {thread_id:?}")))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ListParams {
    limit: i32,
    page: String,
    statuses: Vec<Status>,
}

/// The primary thread comes first, and the others in the order in which they started.
async fn list(call: Call, Path(root): Path<String>, Query(params): Query<ListParams>) -> Reply {
    let limit = match params.limit {
        0 => page::MAX_SIZE,
        limit => page::size(limit).map_err(|fault| sessions::explain(fault.into()))?,
    };
    let mut threads = Vec::new();
    if params.page.is_empty() {
        let primary = sessions::find(&call, &root, SessionView::Full).await?;
        if params.statuses.is_empty() || params.statuses.contains(&Status::of(&primary)) {
            threads.push(primary);
        }
    }
    let wanted = limit - threads.len();
    let request = ListSessionsRequest {
        parent_session_id: root.clone(),
        all_depths: true,
        oldest_first: true,
        page_size: wanted.max(1) as i32,
        page_token: if params.page == AFTER_PRIMARY { String::new() } else { params.page },
        ..with_statuses(&params.statuses)
    };
    let found = service::sessions::list(&call.service, call.caller.clone(), request).await;
    let found = found.map_err(sessions::explain)?;
    let next_page = if wanted == 0 && !found.sessions.is_empty() {
        AFTER_PRIMARY.into()
    } else {
        threads.extend(found.sessions);
        found.next_page_token
    };
    Ok(list::page(threads.into_iter().map(|thread| render(&root, thread)), next_page))
}

async fn retrieve(call: Call, Path((root, thread_id)): Path<(String, String)>) -> Reply {
    let session_id = session_of(&call, &root, &thread_id).await?;
    let thread = sessions::find(&call, &session_id, SessionView::Full).await?;
    Ok(axum::Json(render(&root, thread)))
}

async fn archive(call: Call, Path((root, thread_id)): Path<(String, String)>) -> Reply {
    let session_id = session_of(&call, &root, &thread_id).await?;
    if session_id == root {
        return Err(ApiError::unsupported("archiving the primary thread without its session"));
    }
    let archived =
        call.run(service::sessions::archive, ArchiveSessionRequest { session_id }).await?;
    Ok(axum::Json(render(&root, archived.session.unwrap_or_default())))
}

fn render(root: &str, mut thread: Session) -> Value {
    let agent = agents::thread_agent(&render::take_agent(&mut thread));
    let is_primary = thread.session_id == root;
    json!({
        "type": "session_thread",
        "id": id(root, &thread.session_id),
        "session_id": root,
        "parent_thread_id": (!is_primary).then(|| id(root, &thread.parent_session_id)),
        "agent": agent,
        "status": Status::of(&thread),
        "stats": render::stats(&thread),
        "usage": render::usage(&thread),
        "created_at": values::time(thread.create_time),
        "updated_at": values::time(thread.update_time.or(thread.active_time)),
        "archived_at": render::archived_at(&thread),
    })
}
