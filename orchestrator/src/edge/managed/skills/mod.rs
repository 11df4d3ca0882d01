//! `/v1/skills`. A version's id is its number, and Berth's built-in skills stand where Anthropic's do.

mod upload;

use axum::Json;
use axum::extract::DefaultBodyLimit;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use berth_api::v1::*;
use berth_machine::features::skills::name_of;
use futures::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use self::upload::Upload;
use super::extract::{Call, Path, Query, RequestId};
use super::{ApiError, Reply, Result, Routes, fields, list, values};
use crate::service::skills;

pub const LATEST: &str = "latest";
const DEFAULT_LIMIT: i32 = 20;

pub fn routes() -> Routes {
    Routes::new()
        .route("/skills", post(create).get(list))
        .route("/skills/{id}", get(retrieve).delete(delete))
        .route("/skills/{id}/versions", post(create_version).get(list_versions))
        .route("/skills/{id}/versions/{version}", get(retrieve_version).delete(delete_version))
        .route("/skills/{id}/versions/{version}/content", get(download))
        .layer(DefaultBodyLimit::max(upload::MAX_BYTES))
}

/// A version's number, which is 0 for the latest.
pub fn parse_version(field: &str, version: &str) -> Result<i32> {
    match version.parse::<i32>() {
        Ok(number @ 0..) => Ok(number),
        _ if version == LATEST => Ok(0),
        _ => Err(ApiError::invalid(
            field,
            format!("is {version:?}; use a version's id, or {LATEST}"),
        )),
    }
}

async fn create(call: Call, RequestId(id): RequestId, Upload(upload): Upload) -> Reply {
    Ok(Json(render(&save(&call, format!("skill_{id}"), upload).await?)))
}

async fn create_version(call: Call, Path(id): Path<String>, Upload(upload): Upload) -> Reply {
    if find(&call, id.clone(), LATEST).await?.version == 0 {
        return Err(ApiError::invalid(
            "skill_id",
            "is a built-in skill; create a skill of your own",
        ));
    }
    Ok(Json(render_version(&save(&call, id, upload).await?)))
}

async fn save(call: &Call, skill_id: String, upload: UploadSkillRequest) -> Result<Skill> {
    let request = UploadSkillRequest { skill_id, ..upload };
    let saved = skills::upload(&call.service, call.caller.clone(), request).await;
    let saved = saved.map_err(|error| fields::rename(error, &[("archive", "files")]))?;
    Ok(saved.skill.unwrap_or_default())
}

async fn retrieve(call: Call, Path(id): Path<String>) -> Reply {
    Ok(Json(render(&find(&call, id, LATEST).await?)))
}

async fn retrieve_version(call: Call, Path((id, version)): Path<(String, String)>) -> Reply {
    Ok(Json(render_version(&find(&call, id, &version).await?)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    limit: Option<i32>,
    page: Option<String>,
    source: Option<Source>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Source {
    Anthropic,
    Custom,
}

async fn list(call: Call, Query(query): Query<List>) -> Reply {
    let source = match query.source {
        Some(Source::Anthropic) => SkillSource::BuiltIn,
        Some(Source::Custom) => SkillSource::Saved,
        None => SkillSource::Unspecified,
    };
    let request = ListSkillsRequest {
        page_size: query.limit.unwrap_or(DEFAULT_LIMIT),
        page_token: query.page.unwrap_or_default(),
        source: source.into(),
    };
    let found = call.run(skills::list, request).await?;
    Ok(list::page(found.skills.iter().map(render), found.next_page_token))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListVersions {
    limit: Option<i32>,
    page: Option<String>,
}

async fn list_versions(
    call: Call,
    Path(skill_id): Path<String>,
    Query(query): Query<ListVersions>,
) -> Reply {
    let request = ListSkillVersionsRequest {
        skill_id,
        page_size: query.limit.unwrap_or(DEFAULT_LIMIT),
        page_token: query.page.unwrap_or_default(),
    };
    let found = call.run(skills::list_versions, request).await?;
    Ok(list::page(found.skills.iter().map(render_version), found.next_page_token))
}

async fn download(call: Call, Path((id, version)): Path<(String, String)>) -> Result<Response> {
    let skill = find(&call, id, &version).await?;
    let headers = [
        (CONTENT_TYPE, "application/zip".to_owned()),
        (CONTENT_DISPOSITION, format!("attachment; filename=\"{}.zip\"", name_of(&skill))),
    ];
    let request = DownloadSkillRequest { skill_id: skill.skill_id, version: skill.version };
    let chunks = call.run(skills::download, request).await?.map_ok(|chunk| chunk.data);
    Ok((headers, axum::body::Body::from_stream(chunks)).into_response())
}

async fn delete(call: Call, Path(id): Path<String>) -> Reply {
    call.run(skills::delete, DeleteSkillRequest { skill_id: id.clone() }).await?;
    Ok(Json(json!({ "type": "skill_deleted", "id": id, "skill_id": id })))
}

async fn delete_version(call: Call, Path((skill_id, id)): Path<(String, String)>) -> Reply {
    // A retry must not delete the next version too.
    if id == LATEST {
        return Err(ApiError::invalid("version", "must be a version's id"));
    }
    let request = DeleteSkillVersionRequest { skill_id, version: parse_version("version", &id)? };
    call.run(skills::delete_version, request).await?;
    Ok(Json(json!({ "type": "skill_version_deleted", "id": id, "skill_version_id": id })))
}

async fn find(call: &Call, skill_id: String, version: &str) -> Result<Skill> {
    let request = GetSkillRequest { skill_id, version: parse_version("version", version)? };
    Ok(call.run(skills::get, request).await?.skill.unwrap_or_default())
}

fn render(latest: &Skill) -> Value {
    json!({
        "type": "skill",
        "id": latest.skill_id,
        "display_name": values::non_empty(&latest.display_name).unwrap_or(name_of(latest)),
        "latest_version_id": latest.version.to_string(),
        "source": { "type": if latest.version == 0 { "anthropic" } else { "custom" } },
        "created_at": time(latest.create_time),
        "updated_at": time(latest.update_time),
    })
}

fn render_version(skill: &Skill) -> Value {
    json!({
        "type": "skill_version",
        "id": skill.version.to_string(),
        "skill_id": skill.skill_id,
        "name": name_of(skill),
        "description": skill.description,
        "created_at": time(skill.update_time),
    })
}

/// A built-in skill has no times, and clients require them.
fn time(time: Option<prost_types::Timestamp>) -> Value {
    values::time(Some(time.unwrap_or_default()))
}
