//! `/v1/agents`, and the forms in which sessions and deployments name and show an agent.

mod changes;
mod model;
mod reference;
mod roster;
mod skills;
mod tools;

use axum::Json;
use axum::routing::{get, post};
use berth_api::v1::*;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use self::changes::Changes;
pub use self::reference::Reference;
pub use self::tools::{McpServerParams, ToolParams, apply_tools};
use super::extract::{Body, Call, Path, Query, RequestId};
use super::{ApiError, Reply, Result, Routes, list, values};
use crate::service::{Error, agents};

/// How often an update with no `version` starts again because another came between.
const UPDATE_ATTEMPTS: usize = 16;
const DEFAULT_LIMIT: i32 = 20;

pub fn routes() -> Routes {
    Routes::new()
        .route("/agents", post(create).get(list))
        .route("/agents/{id}", get(retrieve).post(update))
        .route("/agents/{id}/archive", post(archive))
        .route("/agents/{id}/versions", get(list_versions))
}

async fn create(call: Call, RequestId(id): RequestId, Body(changes): Body<Changes>) -> Reply {
    changes.check_complete()?;
    let agent_id = format!("agent_{id}");
    let mut agent = Agent { agent_id: agent_id.clone(), ..Default::default() };
    changes.apply(&call, &mut agent).await?;
    let request = CreateAgentRequest { agent: Some(agent) };
    let agent = match agents::create(&call.service, call.caller.clone(), request).await {
        Ok(created) => created.agent.unwrap_or_default(),
        // The first try created it, and it or a member of its roster has changed since.
        Err(Error::AgentExists(_)) => find(&call, &agent_id, Some(1)).await?,
        Err(error) => return Err(changes.explain(error)),
    };
    Ok(Json(render(&agent)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Retrieve {
    version: Option<i32>,
}

async fn retrieve(call: Call, Path(id): Path<String>, Query(query): Query<Retrieve>) -> Reply {
    Ok(Json(render(&find(&call, &id, query.version).await?)))
}

async fn update(call: Call, Path(id): Path<String>, Body(changes): Body<Changes>) -> Reply {
    check_version("version", changes.version)?;
    let mut attempts = 1;
    loop {
        let mut agent = find(&call, &id, None).await?;
        agent.version = changes.version.unwrap_or(agent.version);
        changes.apply(&call, &mut agent).await?;
        let request = UpdateAgentRequest { agent: Some(agent), allow_missing: false };
        let may_repeat = changes.version.is_none() && attempts < UPDATE_ATTEMPTS;
        match agents::update(&call.service, call.caller.clone(), request).await {
            Ok(updated) => return Ok(Json(render(&updated.agent.unwrap_or_default()))),
            Err(Error::VersionConflict(_)) if may_repeat => attempts += 1,
            Err(error) => return Err(changes.explain(error)),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    limit: Option<i32>,
    page: Option<String>,
    #[serde(default)]
    include_archived: bool,
    #[serde(rename = "created_at[gte]")]
    gte: Option<Timestamp>,
    #[serde(rename = "created_at[lte]")]
    lte: Option<Timestamp>,
}

async fn list(call: Call, Query(query): Query<List>) -> Reply {
    let request = ListAgentsRequest {
        page_size: query.limit.unwrap_or(DEFAULT_LIMIT),
        page_token: query.page.unwrap_or_default(),
        show_archived: query.include_archived,
        created: list::Created { gte: query.gte, lte: query.lte, ..Default::default() }.range(),
        newest_first: true,
    };
    let found = call.run(agents::list, request).await?;
    Ok(list::page(found.agents.iter().map(render), found.next_page_token))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListVersions {
    limit: Option<i32>,
    page: Option<String>,
}

async fn list_versions(
    call: Call,
    Path(agent_id): Path<String>,
    Query(query): Query<ListVersions>,
) -> Reply {
    let request = ListAgentVersionsRequest {
        agent_id,
        page_size: query.limit.unwrap_or(DEFAULT_LIMIT),
        page_token: query.page.unwrap_or_default(),
    };
    let found = call.run(agents::list_versions, request).await?;
    Ok(list::page(found.agents.iter().map(render), found.next_page_token))
}

async fn archive(call: Call, Path(agent_id): Path<String>) -> Reply {
    let archived = call.run(agents::archive, ArchiveAgentRequest { agent_id }).await?;
    Ok(Json(render(&archived.agent.unwrap_or_default())))
}

async fn find(call: &Call, id: &str, version: Option<i32>) -> Result<Agent> {
    check_version("version", version)?;
    let request = GetAgentRequest { agent_id: id.into(), version: version.unwrap_or(0) };
    Ok(call.run(agents::get, request).await?.agent.unwrap_or_default())
}

fn check_version(field: &str, version: Option<i32>) -> Result<()> {
    match version {
        Some(version @ ..=0) => {
            Err(ApiError::invalid(field, format!("is {version}; use 1 or more")))
        }
        _ => Ok(()),
    }
}

pub fn render(agent: &Agent) -> Value {
    let mut object = thread_agent(agent);
    object["multiagent"] = roster::render(agent);
    object["metadata"] = json!(agent.labels);
    // The built-in agent was never saved, so it has no times.
    let updated = agent.update_time.unwrap_or_default();
    object["created_at"] = values::time(agent.create_time.or(Some(updated)));
    object["updated_at"] = values::time(Some(updated));
    object["archived_at"] = values::time(agent.archive_time);
    object
}

pub fn name(agent: &Agent) -> &str {
    values::non_empty(&agent.display_name).unwrap_or(&agent.agent_id)
}

/// A session's copy of its agent.
pub fn session_agent(agent: &Agent) -> Value {
    let mut object = thread_agent(agent);
    object["multiagent"] = roster::render_in_full(agent);
    object
}

/// A thread's copy of its agent, which has no roster.
pub fn thread_agent(agent: &Agent) -> Value {
    json!({
        "type": "agent",
        "id": agent.agent_id,
        "version": agent.version,
        "name": name(agent),
        "description": values::non_empty(&agent.description),
        "system": values::non_empty(&agent.system_prompt),
        "model": model::render(agent),
        "tools": tools::render(agent),
        "mcp_servers": tools::render_servers(agent),
        "skills": skills::render(agent),
        "execution_identity": { "type": "service_account" },
    })
}
