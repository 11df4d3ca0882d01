//! `/v1/memory_stores`. What this API calls a memory is a `MemoryFile` in Berth.

mod memories;
pub mod resource;
mod versions;

use std::collections::BTreeMap;

use axum::Json;
use axum::routing::{get, post};
use berth_api::v1::*;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Call, Path, Query, RequestId};
use super::list::{self, Created};
use super::values::{self, MetadataPatch};
use super::{ApiError, Reply, Result, Routes};
use crate::service::memory_stores;

const DEFAULT_LIMIT: i32 = 20;
const MAX_LIMIT: i32 = 100;

pub fn routes() -> Routes {
    Routes::new()
        .route("/memory_stores", post(create).get(list))
        .route("/memory_stores/{id}", get(retrieve).post(update).delete(delete))
        .route("/memory_stores/{id}/archive", post(archive))
        .merge(memories::routes())
        .merge(versions::routes())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CreateParams {
    name: String,
    description: Option<String>,
    metadata: Option<BTreeMap<String, String>>,
}

async fn create(
    call: Call,
    RequestId(request_id): RequestId,
    Body(params): Body<CreateParams>,
) -> Reply {
    if params.name.is_empty() {
        return Err(ApiError::invalid("name", "is empty"));
    }
    let request = CreateMemoryStoreRequest {
        memory_store_id: format!("memstore_{request_id}"),
        request_id,
        display_name: params.name,
        description: params.description.unwrap_or_default(),
        labels: params.metadata.unwrap_or_default(),
    };
    reply(call.run(memory_stores::create, request).await?.memory_store)
}

async fn retrieve(call: Call, Path(memory_store_id): Path<String>) -> Reply {
    let request = GetMemoryStoreRequest { memory_store_id };
    reply(call.run(memory_stores::get, request).await?.memory_store)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UpdateParams {
    name: Option<String>,
    #[serde(default, deserialize_with = "values::nullable")]
    description: Option<Option<String>>,
    #[serde(default)]
    metadata: MetadataPatch,
}

async fn update(
    call: Call,
    Path(memory_store_id): Path<String>,
    Body(params): Body<UpdateParams>,
) -> Reply {
    let (labels, remove_labels) = params.metadata.split();
    let request = UpdateMemoryStoreRequest {
        memory_store_id,
        display_name: params.name,
        description: params.description.map(Option::unwrap_or_default),
        labels,
        remove_labels,
    };
    reply(call.run(memory_stores::update, request).await?.memory_store)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListParams {
    #[serde(rename = "created_at[gte]")]
    gte: Option<Timestamp>,
    #[serde(rename = "created_at[lte]")]
    lte: Option<Timestamp>,
    #[serde(default)]
    include_archived: bool,
    limit: Option<i32>,
    #[serde(default)]
    page: String,
}

async fn list(call: Call, Query(params): Query<ListParams>) -> Reply {
    let request = ListMemoryStoresRequest {
        page_size: page_size(params.limit)?,
        page_token: params.page,
        show_archived: params.include_archived,
        create_time: Created { gte: params.gte, lte: params.lte, ..Default::default() }.range(),
    };
    let found = call.run(memory_stores::list, request).await?;
    Ok(list::page(found.memory_stores.into_iter().map(render), found.next_page_token))
}

async fn archive(call: Call, Path(memory_store_id): Path<String>) -> Reply {
    let request = ArchiveMemoryStoreRequest { memory_store_id };
    reply(call.run(memory_stores::archive, request).await?.memory_store)
}

async fn delete(call: Call, Path(id): Path<String>) -> Reply {
    let request = DeleteMemoryStoreRequest { memory_store_id: id.clone() };
    call.run(memory_stores::delete, request).await?;
    Ok(Json(json!({ "id": id, "type": "memory_store_deleted" })))
}

fn reply(store: Option<MemoryStore>) -> Reply {
    Ok(Json(render(store.unwrap_or_default())))
}

fn render(store: MemoryStore) -> Value {
    json!({
        "id": store.memory_store_id,
        "type": "memory_store",
        "name": store.display_name,
        "description": store.description,
        "metadata": store.labels,
        "created_at": values::time(store.create_time),
        "updated_at": values::time(store.update_time),
        "archived_at": values::time(store.archive_time),
    })
}

fn page_size(limit: Option<i32>) -> Result<i32> {
    match limit.unwrap_or(DEFAULT_LIMIT) {
        limit @ 1..=MAX_LIMIT => Ok(limit),
        limit => Err(ApiError::invalid("limit", format!("is {limit}; use 1 to {MAX_LIMIT}"))),
    }
}

/// Whether a response has the content of a memory or a version.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum View {
    Basic,
    Full,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ViewParams {
    view: Option<View>,
}

impl View {
    fn show(self, content: Option<String>) -> Option<String> {
        match self {
            Self::Basic => None,
            Self::Full => content,
        }
    }
}
