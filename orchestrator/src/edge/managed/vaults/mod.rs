//! `/v1/vaults`.

mod auth;
mod credentials;

use std::collections::BTreeMap;

use axum::Json;
use axum::routing::{get, post};
use berth_api::v1::*;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Call, Path, Query, RequestId};
use super::values::{self, MetadataPatch};
use super::{ApiError, Reply, Result, Routes, list};
use crate::service::vaults;

const DEFAULT_LIMIT: i32 = 20;

pub fn routes() -> Routes {
    Routes::new()
        .route("/vaults", post(create).get(list))
        .route("/vaults/{vault_id}", get(retrieve).post(update).delete(delete))
        .route("/vaults/{vault_id}/archive", post(archive))
        .merge(credentials::routes())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Create {
    display_name: String,
    metadata: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Update {
    display_name: Option<String>,
    #[serde(default)]
    metadata: MetadataPatch,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListQuery {
    #[serde(default)]
    include_archived: bool,
    limit: Option<i32>,
    #[serde(default)]
    page: String,
}

impl ListQuery {
    fn page_size(&self) -> Result<i32> {
        match self.limit.unwrap_or(DEFAULT_LIMIT) {
            limit @ 1.. => Ok(limit),
            limit => Err(ApiError::invalid("limit", format!("is {limit}; use 1 or more"))),
        }
    }
}

/// The body of a call that takes no parameters.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Nothing {}

async fn create(call: Call, RequestId(id): RequestId, Body(body): Body<Create>) -> Reply {
    let request = CreateVaultRequest {
        vault_id: format!("vlt_{id}"),
        display_name: required_name(body.display_name)?,
        labels: body.metadata.unwrap_or_default(),
    };
    reply(call.run(vaults::create, request).await?.vault)
}

async fn retrieve(call: Call, Path(vault_id): Path<String>) -> Reply {
    reply(call.run(vaults::get, GetVaultRequest { vault_id }).await?.vault)
}

async fn update(call: Call, Path(vault_id): Path<String>, Body(body): Body<Update>) -> Reply {
    let (labels, remove_labels) = body.metadata.split();
    let display_name = body.display_name.map(required_name).transpose()?;
    let request = UpdateVaultRequest { vault_id, display_name, labels, remove_labels };
    reply(call.run(vaults::update, request).await?.vault)
}

async fn list(call: Call, Query(query): Query<ListQuery>) -> Reply {
    let request = ListVaultsRequest {
        page_size: query.page_size()?,
        page_token: query.page,
        include_archived: query.include_archived,
        newest_first: true,
    };
    let page = call.run(vaults::list, request).await?;
    Ok(list::page(page.vaults.iter().map(render), page.next_page_token))
}

async fn archive(call: Call, Path(vault_id): Path<String>, _: Body<Nothing>) -> Reply {
    reply(call.run(vaults::archive, ArchiveVaultRequest { vault_id }).await?.vault)
}

async fn delete(call: Call, Path(id): Path<String>) -> Reply {
    call.run(vaults::delete, DeleteVaultRequest { vault_id: id.clone() }).await?;
    Ok(Json(json!({ "type": "vault_deleted", "id": id, "vault_id": id })))
}

fn required_name(name: String) -> Result<String> {
    if name.is_empty() {
        return Err(ApiError::invalid("display_name", "is empty; use 1 to 255 characters"));
    }
    Ok(name)
}

fn reply(vault: Option<Vault>) -> Reply {
    Ok(Json(render(&vault.unwrap_or_default())))
}

fn render(vault: &Vault) -> Value {
    json!({
        "type": "vault",
        "id": vault.vault_id,
        "display_name": values::non_empty(&vault.display_name).unwrap_or(&vault.vault_id),
        "metadata": vault.labels,
        "created_at": values::time(vault.create_time),
        "updated_at": values::time(vault.update_time),
        "archived_at": values::time(vault.archive_time),
    })
}
