//! `/v1/memory_stores/{id}/memory_versions`.

use axum::Json;
use axum::routing::{get, post};
use berth_api::v1::*;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{View, ViewParams, page_size};
use crate::edge::managed::extract::{Call, Path, Query};
use crate::edge::managed::list::{self, Created};
use crate::edge::managed::{ApiError, Reply, Routes, values};
use crate::service::memory_stores::versions;

pub fn routes() -> Routes {
    Routes::new()
        .route("/memory_stores/{id}/memory_versions", get(list))
        .route("/memory_stores/{id}/memory_versions/{version}", get(retrieve))
        .route("/memory_stores/{id}/memory_versions/{version}/redact", post(redact))
}

async fn retrieve(
    call: Call,
    Path((memory_store_id, memory_version_id)): Path<(String, String)>,
    Query(query): Query<ViewParams>,
) -> Reply {
    let request = GetMemoryVersionRequest { memory_store_id, memory_version_id };
    let version = call.run(versions::get, request).await?.memory_version.unwrap_or_default();
    Ok(Json(render(version, query.view.unwrap_or(View::Full))))
}

async fn redact(
    call: Call,
    Path((memory_store_id, memory_version_id)): Path<(String, String)>,
) -> Reply {
    let request = RedactMemoryVersionRequest { memory_store_id, memory_version_id };
    let version = call.run(versions::redact, request).await?.memory_version.unwrap_or_default();
    Ok(Json(render(version, View::Basic)))
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operation {
    Created,
    Modified,
    Deleted,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ListParams {
    #[serde(rename = "created_at[gte]")]
    gte: Option<Timestamp>,
    #[serde(rename = "created_at[lte]")]
    lte: Option<Timestamp>,
    memory_id: String,
    operation: Option<Operation>,
    session_id: String,
    api_key_id: String,
    service_account_id: Option<String>,
    view: Option<View>,
    limit: Option<i32>,
    page: String,
}

async fn list(
    call: Call,
    Path(memory_store_id): Path<String>,
    Query(params): Query<ListParams>,
) -> Reply {
    if params.service_account_id.is_some() {
        return Err(ApiError::unsupported("service_account_id"));
    }
    let view = params.view.unwrap_or(View::Basic);
    let operation = match params.operation {
        None => MemoryOperation::Unspecified,
        Some(Operation::Created) => MemoryOperation::Created,
        Some(Operation::Modified) => MemoryOperation::Modified,
        Some(Operation::Deleted) => MemoryOperation::Deleted,
    };
    let request = ListMemoryVersionsRequest {
        memory_store_id,
        page_size: page_size(params.limit)?,
        page_token: params.page,
        memory_file_id: params.memory_id,
        operation: operation.into(),
        author: Some(MemoryActor { session_id: params.session_id, api_key_id: params.api_key_id }),
        create_time: Created { gte: params.gte, lte: params.lte, ..Default::default() }.range(),
        include_content: view == View::Full,
    };
    let found = call.run(versions::list, request).await?;
    let items = found.memory_versions.into_iter().map(|version| render(version, view));
    Ok(list::page(items, found.next_page_token))
}

fn render(version: MemoryVersion, view: View) -> Value {
    let operation = match version.operation() {
        MemoryOperation::Created => "created",
        MemoryOperation::Modified | MemoryOperation::Unspecified => "modified",
        MemoryOperation::Deleted => "deleted",
    };
    let sha256 = values::non_empty(&version.sha256);
    json!({
        "id": version.memory_version_id,
        "type": "memory_version",
        "memory_store_id": version.memory_store_id,
        "memory_id": version.memory_file_id,
        "operation": operation,
        "path": values::non_empty(&version.path),
        "content": view.show(version.content),
        "content_sha256": sha256,
        "content_size_bytes": sha256.and(Some(version.size_bytes)),
        "created_at": values::time(version.create_time),
        "created_by": version.author.map(actor),
        "redacted_at": values::time(version.redact_time),
        "redacted_by": version.redactor.map(actor),
    })
}

fn actor(MemoryActor { session_id, api_key_id }: MemoryActor) -> Value {
    if session_id.is_empty() {
        json!({ "type": "api_actor", "api_key_id": api_key_id })
    } else {
        json!({ "type": "session_actor", "session_id": session_id })
    }
}
