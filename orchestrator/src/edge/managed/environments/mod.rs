//! `/v1/environments`.

mod config;

use axum::Json;
use axum::routing::{get, post};
use berth_api::v1::*;
use serde::Deserialize;
use serde_json::{Value, json};

use self::config::Config;
use super::extract::{Body, Call, Path, Query, RequestId};
use super::values::{self, MetadataPatch};
use super::{ApiError, Reply, Result, Routes, fields, list};
use crate::ids;
use crate::service::{Error, environments};

/// How often an update starts again because another came between.
const UPDATE_ATTEMPTS: usize = 16;

const FIELDS: [(&str, &str); 4] = [
    ("environment.display_name", "name"),
    ("environment.labels", "metadata"),
    ("environment.network", "config.networking"),
    ("environment.setup", "config.packages"),
];

pub fn routes() -> Routes {
    Routes::new()
        .route("/environments", post(create).get(list))
        .route("/environments/{id}", get(retrieve).post(update).delete(delete))
        .route("/environments/{id}/archive", post(archive))
}

/// The body of a create or an update.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Changes {
    name: Option<String>,
    #[serde(deserialize_with = "values::nullable")]
    description: Option<Option<String>>,
    config: Option<Config>,
    metadata: MetadataPatch,
    scope: Option<Scope>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Scope {
    Organization,
    Account,
}

impl Changes {
    fn apply(&self, environment: &mut Environment) -> Result<()> {
        if self.scope == Some(Scope::Account) {
            return Err(ApiError::unsupported("scope of account"));
        }
        if let Some(name) = &self.name {
            if name.trim().is_empty() {
                return Err(ApiError::invalid("name", "is blank"));
            }
            environment.display_name = name.clone();
        }
        if let Some(description) = &self.description {
            environment.description = description.clone().unwrap_or_default();
        }
        let (set, removed) = self.metadata.clone().split();
        environment.labels.retain(|name, _| !removed.contains(name));
        for (name, value) in set {
            // For environments alone, an empty value deletes its key too.
            if value.is_empty() {
                environment.labels.remove(&name);
            } else {
                environment.labels.insert(name, value);
            }
        }
        self.config.as_ref().map_or(Ok(()), |config| config.apply(environment))
    }
}

async fn create(call: Call, RequestId(id): RequestId, Body(changes): Body<Changes>) -> Reply {
    if changes.name.is_none() {
        return Err(ApiError::invalid("name", "is required"));
    }
    let environment_id = format!("env_{id}");
    let mut environment = Environment {
        environment_id: environment_id.clone(),
        network: Some(config::unrestricted()),
        // This API has no field for it, and `web_search` needs one.
        search_url: find(&call, ids::DEFAULT).await?.search_url,
        ..Default::default()
    };
    changes.apply(&mut environment)?;
    let request = CreateEnvironmentRequest { environment: Some(environment) };
    let environment = match environments::create(&call.service, call.caller.clone(), request).await
    {
        Ok(created) => created.environment.unwrap_or_default(),
        // The first try created it, and it has been changed since.
        Err(Error::EnvironmentExists(_)) => find(&call, &environment_id).await?,
        Err(error) => return Err(fields::rename(error, &FIELDS)),
    };
    Ok(Json(render(&environment)))
}

async fn retrieve(call: Call, Path(id): Path<String>) -> Reply {
    Ok(Json(render(&find(&call, &id).await?)))
}

async fn update(call: Call, Path(id): Path<String>, Body(changes): Body<Changes>) -> Reply {
    let mut attempts = 1;
    loop {
        let mut environment = find(&call, &id).await?;
        changes.apply(&mut environment)?;
        let request =
            UpdateEnvironmentRequest { environment: Some(environment), allow_missing: false };
        match environments::update(&call.service, call.caller.clone(), request).await {
            Ok(updated) => return Ok(Json(render(&updated.environment.unwrap_or_default()))),
            Err(Error::VersionConflict(_)) if attempts < UPDATE_ATTEMPTS => attempts += 1,
            Err(error) => return Err(fields::rename(error, &FIELDS)),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct List {
    limit: Option<i32>,
    page: Option<String>,
    include_archived: bool,
}

async fn list(call: Call, Query(query): Query<List>) -> Reply {
    let request = ListEnvironmentsRequest {
        page_size: query.limit.unwrap_or_default(),
        page_token: query.page.unwrap_or_default(),
        show_archived: query.include_archived,
        created: None,
        newest_first: true,
    };
    let found = call.run(environments::list, request).await?;
    Ok(list::page(found.environments.iter().map(render), found.next_page_token))
}

async fn archive(call: Call, Path(environment_id): Path<String>) -> Reply {
    let archived =
        call.run(environments::archive, ArchiveEnvironmentRequest { environment_id }).await?;
    Ok(Json(render(&archived.environment.unwrap_or_default())))
}

async fn delete(call: Call, Path(id): Path<String>) -> Reply {
    call.run(environments::delete, DeleteEnvironmentRequest { environment_id: id.clone() }).await?;
    Ok(Json(json!({ "type": "environment_deleted", "id": id, "environment_id": id })))
}

async fn find(call: &Call, id: &str) -> Result<Environment> {
    let request = GetEnvironmentRequest { environment_id: id.into(), version: 0 };
    Ok(call.run(environments::get, request).await?.environment.unwrap_or_default())
}

fn render(environment: &Environment) -> Value {
    // The built-in environment was never saved, so it has no times.
    let updated = environment.update_time.unwrap_or_default();
    json!({
        "type": "environment",
        "id": environment.environment_id,
        "name": values::non_empty(&environment.display_name).unwrap_or(&environment.environment_id),
        "description": values::non_empty(&environment.description),
        "config": config::render(environment),
        "metadata": environment.labels,
        "scope": "organization",
        "created_at": values::time(environment.create_time.or(Some(updated))),
        "updated_at": values::time(Some(updated)),
        "archived_at": values::time(environment.archive_time),
    })
}
