//! `/deployments` and `/deployment_runs`, which are the core's schedules and their runs.

mod params;
mod render;
mod runs;

use axum::Json;
use axum::routing::{get, post};
use berth_api::v1::*;
use jiff::Timestamp;
use serde::Deserialize;

use self::params::Params;
use super::extract::{Body, Call, Path, Query, RequestId};
use super::{ApiError, Reply, Routes, fields, list};
use crate::service::{Error, schedules};

const DEFAULT_LIMIT: i32 = 20;

/// This API's names for the fields that an error may name.
const FIELDS: [(&str, &str); 10] = [
    ("schedule.template.initial_messages", "initial_events"),
    ("schedule.template.agent_id", "agent"),
    ("schedule.template.", ""),
    ("schedule.template", "body"),
    ("schedule.cron.time_zone", "schedule.timezone"),
    ("schedule.cron", "schedule"),
    ("schedule.schedule_id", "deployment_id"),
    ("schedule.", ""),
    ("schedule_id", "deployment_id"),
    ("labels", "metadata"),
];

pub fn routes() -> Routes {
    Routes::new()
        .route("/deployments", post(create).get(list))
        .route("/deployments/{id}", get(retrieve).post(update))
        .route("/deployments/{id}/archive", post(archive))
        .route("/deployments/{id}/pause", post(pause))
        .route("/deployments/{id}/unpause", post(unpause))
        .route("/deployments/{id}/run", post(runs::run_now))
        .route("/deployment_runs", get(runs::list))
        .route("/deployment_runs/{id}", get(runs::retrieve))
}

async fn create(call: Call, RequestId(request_id): RequestId, Body(params): Body<Params>) -> Reply {
    params.check_required()?;
    let changes = params.into_update(&call, format!("depl_{request_id}")).await?;
    if let Some(name) = changes.remove_labels.first() {
        return Err(ApiError::invalid(format!("metadata.{name}"), "is null; use a string"));
    }
    // The hosted service starts a session at each due time, whatever the earlier ones are doing.
    let schedule = changes.schedule.map(|it| Schedule { overlap: Overlap::Allow.into(), ..it });
    let request = CreateScheduleRequest { schedule, request_id };
    let created = schedules::create(&call.service, call.caller.clone(), request).await;
    reply(&call, created.map_err(explain)?.schedule).await
}

async fn retrieve(call: Call, Path(schedule_id): Path<String>) -> Reply {
    reply(&call, call.run(schedules::get, GetScheduleRequest { schedule_id }).await?.schedule).await
}

async fn update(call: Call, Path(id): Path<String>, Body(params): Body<Params>) -> Reply {
    let request = params.into_update(&call, id).await?;
    let updated = schedules::update(&call.service, call.caller.clone(), request).await;
    reply(&call, updated.map_err(explain)?.schedule).await
}

async fn archive(call: Call, Path(schedule_id): Path<String>) -> Reply {
    let archived = call.run(schedules::archive, ArchiveScheduleRequest { schedule_id }).await?;
    reply(&call, archived.schedule).await
}

async fn pause(call: Call, Path(schedule_id): Path<String>) -> Reply {
    let paused = call.run(schedules::pause, PauseScheduleRequest { schedule_id }).await?;
    reply(&call, paused.schedule).await
}

async fn unpause(call: Call, Path(schedule_id): Path<String>) -> Reply {
    let resumed = call.run(schedules::resume, ResumeScheduleRequest { schedule_id }).await?;
    reply(&call, resumed.schedule).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Filter {
    agent_id: Option<String>,
    #[serde(rename = "created_at[gte]")]
    gte: Option<Timestamp>,
    #[serde(rename = "created_at[lte]")]
    lte: Option<Timestamp>,
    #[serde(default)]
    include_archived: bool,
    status: Option<Status>,
    limit: Option<i32>,
    page: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Active,
    Paused,
}

async fn list(call: Call, Query(filter): Query<Filter>) -> Reply {
    use ScheduleState::{Active, Archived, Paused};
    let states = match (filter.status, filter.include_archived) {
        (Some(_), true) => {
            return Err(ApiError::invalid("status", "cannot be combined with include_archived"));
        }
        (Some(Status::Active), false) => vec![Active],
        (Some(Status::Paused), false) => vec![Paused],
        (None, false) => vec![Active, Paused],
        (None, true) => vec![Active, Paused, Archived],
    };
    let request = ListSchedulesRequest {
        page_size: filter.limit.unwrap_or(DEFAULT_LIMIT),
        page_token: filter.page.unwrap_or_default(),
        states: states.into_iter().map(Into::into).collect(),
        agent_id: filter.agent_id.unwrap_or_default(),
        create_time: list::Created { gte: filter.gte, lte: filter.lte, ..Default::default() }
            .range(),
    };
    let page = call.run(schedules::list, request).await?;
    let mut data = Vec::new();
    for schedule in page.schedules {
        data.push(render::deployment(&call, schedule).await);
    }
    Ok(list::page(data, page.next_page_token))
}

async fn reply(call: &Call, schedule: Option<Schedule>) -> Reply {
    Ok(Json(render::deployment(call, schedule.unwrap_or_default()).await))
}

fn explain(error: Error) -> ApiError {
    fields::rename(error, &FIELDS)
}
