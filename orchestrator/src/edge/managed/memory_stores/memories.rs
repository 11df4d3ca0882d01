//! `/v1/memory_stores/{id}/memories`.

use axum::Json;
use axum::routing::{get, post};
use berth_api::v1::memory_entry::Entry;
use berth_api::v1::*;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{View, ViewParams, page_size};
use crate::edge::managed::extract::{Body, Call, Path, Query, RequestId};
use crate::edge::managed::{ApiError, Reply, Result, Routes, list, values};
use crate::service::memory_stores::files;

pub fn routes() -> Routes {
    Routes::new()
        .route("/memory_stores/{id}/memories", post(create).get(list))
        .route("/memory_stores/{id}/memories/{memory}", get(retrieve).post(update).delete(delete))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CreateParams {
    path: String,
    content: String,
}

async fn create(
    call: Call,
    RequestId(request_id): RequestId,
    Path(memory_store_id): Path<String>,
    Query(query): Query<ViewParams>,
    Body(CreateParams { path, content }): Body<CreateParams>,
) -> Reply {
    let request = CreateMemoryFileRequest { memory_store_id, request_id, path, content };
    let file = call.run(files::create, request).await?.memory_file.unwrap_or_default();
    Ok(Json(render(file, query.view.unwrap_or(View::Basic))))
}

async fn retrieve(
    call: Call,
    Path((memory_store_id, memory_file_id)): Path<(String, String)>,
    Query(query): Query<ViewParams>,
) -> Reply {
    let request = GetMemoryFileRequest { memory_store_id, memory_file_id };
    let file = call.run(files::get, request).await?.memory_file.unwrap_or_default();
    Ok(Json(render(file, query.view.unwrap_or(View::Full))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UpdateParams {
    path: Option<String>,
    content: Option<String>,
    precondition: Option<Precondition>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Precondition {
    ContentSha256 { content_sha256: String },
}

async fn update(
    call: Call,
    Path((memory_store_id, memory_file_id)): Path<(String, String)>,
    Query(query): Query<ViewParams>,
    Body(UpdateParams { path, content, precondition }): Body<UpdateParams>,
) -> Reply {
    let sha256 = precondition.map(|Precondition::ContentSha256 { content_sha256 }| content_sha256);
    let expected_sha256 = expected("precondition.content_sha256", sha256)?;
    let request =
        UpdateMemoryFileRequest { memory_store_id, memory_file_id, path, content, expected_sha256 };
    let file = call.run(files::update, request).await?.memory_file.unwrap_or_default();
    Ok(Json(render(file, query.view.unwrap_or(View::Basic))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListParams {
    #[serde(default)]
    depth: i32,
    #[serde(default)]
    path_prefix: String,
    view: Option<View>,
    limit: Option<i32>,
    #[serde(default)]
    page: String,
}

async fn list(
    call: Call,
    Path(memory_store_id): Path<String>,
    Query(params): Query<ListParams>,
) -> Reply {
    let view = params.view.unwrap_or(View::Basic);
    let request = ListMemoryFilesRequest {
        memory_store_id,
        page_size: page_size(params.limit)?,
        page_token: params.page,
        path_prefix: params.path_prefix,
        depth: params.depth,
        include_content: view == View::Full,
    };
    let found = call.run(files::list, request).await?;
    let items = found.entries.into_iter().filter_map(|it| it.entry).map(|entry| match entry {
        Entry::File(file) => render(file, view),
        Entry::Folder(path) => json!({ "type": "memory_prefix", "path": path }),
    });
    Ok(list::page(items, found.next_page_token))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeleteParams {
    expected_content_sha256: Option<String>,
}

async fn delete(
    call: Call,
    Path((memory_store_id, id)): Path<(String, String)>,
    Query(params): Query<DeleteParams>,
) -> Reply {
    let expected_sha256 = expected("expected_content_sha256", params.expected_content_sha256)?;
    let request =
        DeleteMemoryFileRequest { memory_store_id, memory_file_id: id.clone(), expected_sha256 };
    call.run(files::delete, request).await?;
    Ok(Json(json!({ "id": id, "type": "memory_deleted" })))
}

/// The service would take an empty hash for no condition at all.
fn expected(field: &str, sha256: Option<String>) -> Result<String> {
    if sha256.as_deref() == Some("") {
        return Err(ApiError::invalid(field, "is empty"));
    }
    Ok(sha256.unwrap_or_default())
}

fn render(file: MemoryFile, view: View) -> Value {
    json!({
        "id": file.memory_file_id,
        "type": "memory",
        "memory_store_id": file.memory_store_id,
        "memory_version_id": file.memory_version_id,
        "path": file.path,
        "content": view.show(file.content),
        "content_sha256": file.sha256,
        "content_size_bytes": file.size_bytes,
        "created_at": values::time(file.create_time),
        "updated_at": values::time(file.update_time),
    })
}
