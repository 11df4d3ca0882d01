//! `/v1/sessions`.

mod budget;
pub mod list;
pub mod render;

use std::collections::BTreeMap;

use axum::routing::{get, post};
use berth_api::v1::*;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

pub use self::budget::Budget;
use super::extract::{Body, Call, Path, RequestId};
use super::values::{self, MetadataPatch};
use super::{ApiError, Reply, Result, Routes, agents, events, fields, resources};
use crate::service::{Error, sessions};

/// Berth's names for fields, with this API's.
const FIELDS: [(&str, &str); 7] = [
    ("labels", "metadata"),
    ("remove_labels", "metadata"),
    ("initial_messages", "initial_events"),
    ("agent.system_prompt", "agent.system"),
    ("agent.model.name", "agent.model"),
    ("page_size", "limit"),
    ("page_token", "page"),
];

pub fn routes() -> Routes {
    Routes::new()
        .route("/sessions", post(create).get(list::list))
        .route("/sessions/{id}", get(retrieve).post(update).delete(delete))
        .route("/sessions/{id}/archive", post(archive))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Create {
    agent: agents::Reference,
    environment_id: String,
    title: Option<String>,
    metadata: Option<BTreeMap<String, String>>,
    vault_ids: Option<Vec<String>>,
    budget: Option<Budget>,
    async_tools: Option<AsyncTools>,
    initial_events: Option<Vec<events::Initial>>,
    resources: Option<Vec<resources::Params>>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum AsyncTools {
    Enabled {},
    Disabled {},
}

async fn create(call: Call, RequestId(request_id): RequestId, Body(body): Body<Create>) -> Reply {
    if let Some(AsyncTools::Enabled {}) = body.async_tools {
        return Err(ApiError::unsupported("async_tools"));
    }
    if body.environment_id.is_empty() {
        return Err(ApiError::invalid("environment_id", "is empty; name an environment"));
    }
    let agent = body.agent.resolve(&call).await?;
    let initial_events = body.initial_events.unwrap_or_default();
    let session_id = format!("sesn_{request_id}");
    // The agent may have got a new version since the first try.
    let first_try = find_basic(&call, &session_id).await?;
    let mut request = CreateSessionRequest {
        session_id,
        request_id,
        agent_id: agent.agent_id,
        agent_version: first_try.map_or(agent.version, |session| session.agent_version),
        agent: agent.replacement,
        environment_id: body.environment_id,
        title: body.title.unwrap_or_default(),
        labels: body.metadata.unwrap_or_default(),
        vault_ids: body.vault_ids.unwrap_or_default(),
        budget: body.budget.map(Budget::parse).transpose()?,
        initial_messages: events::initial_messages(&call, initial_events).await?,
        ..Default::default()
    };
    let wanted = body.resources.unwrap_or_default();
    let mut names = resources::field_names(&wanted);
    names.extend(FIELDS.map(|(ours, theirs)| (ours.to_owned(), theirs.to_owned())));
    resources::add_to(&call, wanted, &mut request).await?;
    let created = sessions::create(&call.service, call.caller.clone(), request).await;
    reply(&call, created.map_err(|error| fields::rename(error, &names))?.session).await
}

async fn retrieve(call: Call, Path(id): Path<String>) -> Reply {
    reply(&call, Some(find(&call, &id, SessionView::Full).await?)).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Update {
    #[serde(default, deserialize_with = "values::nullable")]
    title: Option<Option<String>>,
    #[serde(default)]
    metadata: MetadataPatch,
    agent: Option<AgentUpdate>,
    #[serde(default, deserialize_with = "values::nullable")]
    budget: Option<Option<Budget>>,
    vault_ids: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AgentUpdate {
    tools: Option<Vec<agents::ToolParams>>,
    mcp_servers: Option<Vec<agents::McpServerParams>>,
}

async fn update(
    call: Call,
    Path(session_id): Path<String>,
    RequestId(request_id): RequestId,
    Body(body): Body<Update>,
) -> Reply {
    if body.vault_ids.is_some() {
        return Err(ApiError::unsupported("changing a session's vault_ids"));
    }
    let (labels, remove_labels) = body.metadata.split();
    let mut request = UpdateSessionRequest {
        session_id,
        request_id,
        title: body.title.map(Option::unwrap_or_default),
        labels,
        remove_labels,
        remove_budget: matches!(body.budget, Some(None)),
        budget: body.budget.flatten().map(Budget::parse).transpose()?,
        agent: None,
    };
    if let Some(AgentUpdate { tools, mcp_servers }) = body.agent {
        let session = find(&call, &request.session_id, SessionView::Full).await?;
        let agent = request.agent.insert(session.agent.unwrap_or_default());
        agents::apply_tools(agent, tools, mcp_servers)?;
    }
    let updated = sessions::update(&call.service, call.caller.clone(), request).await;
    reply(&call, updated.map_err(explain)?.session).await
}

async fn archive(call: Call, Path(session_id): Path<String>) -> Reply {
    let request = ArchiveSessionRequest { session_id };
    reply(&call, call.run(sessions::archive, request).await?.session).await
}

async fn delete(call: Call, Path(id): Path<String>) -> Reply {
    call.run(sessions::delete, DeleteSessionRequest { session_id: id.clone() }).await?;
    Ok(axum::Json(json!({ "type": "session_deleted", "id": id })))
}

pub async fn find(call: &Call, id: &str, view: SessionView) -> Result<Session> {
    let request = GetSessionRequest { session_id: id.into(), view: view.into() };
    Ok(call.run(sessions::get, request).await?.session.unwrap_or_default())
}

/// `None` if there is no such session.
pub async fn find_basic(call: &Call, id: &str) -> Result<Option<Session>> {
    let request = GetSessionRequest { session_id: id.into(), view: SessionView::Basic.into() };
    match sessions::get(&call.service, call.caller.clone(), request).await {
        Ok(found) => Ok(found.session),
        Err(Error::NotFound { .. } | Error::Invalid(_)) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub fn explain(error: Error) -> ApiError {
    fields::rename(error, &FIELDS)
}

async fn reply(call: &Call, session: Option<Session>) -> Reply {
    render::session(call, session.unwrap_or_default()).await.map(axum::Json)
}
