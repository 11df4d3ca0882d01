//! A deployment's runs.

use axum::Json;
use berth_api::v1::ScheduleRunState::{Failed, Missed, Overlapped, Started};
use berth_api::v1::{GetScheduleRunRequest, ListScheduleRunsRequest, RunScheduleRequest};
use jiff::Timestamp;
use serde::Deserialize;

use super::{DEFAULT_LIMIT, render};
use crate::edge::managed::extract::{Call, Path, Query, RequestId};
use crate::edge::managed::{Reply, list};
use crate::service::schedules::runs;

pub async fn run_now(
    call: Call,
    RequestId(request_id): RequestId,
    Path(schedule_id): Path<String>,
) -> Reply {
    let ran = call.run(runs::run_now, RunScheduleRequest { schedule_id, request_id }).await?;
    Ok(Json(render::run(ran.run.unwrap_or_default())))
}

pub async fn retrieve(call: Call, Path(run_id): Path<String>) -> Reply {
    let found = call.run(runs::get, GetScheduleRunRequest { run_id }).await?;
    Ok(Json(render::run(found.run.unwrap_or_default())))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    deployment_id: Option<String>,
    has_error: Option<bool>,
    trigger_type: Option<Trigger>,
    #[serde(rename = "created_at[gt]")]
    gt: Option<Timestamp>,
    #[serde(rename = "created_at[gte]")]
    gte: Option<Timestamp>,
    #[serde(rename = "created_at[lt]")]
    lt: Option<Timestamp>,
    #[serde(rename = "created_at[lte]")]
    lte: Option<Timestamp>,
    limit: Option<i32>,
    page: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Trigger {
    Schedule,
    Manual,
}

pub async fn list(call: Call, Query(filter): Query<Filter>) -> Reply {
    let Filter { gt, gte, lt, lte, .. } = filter;
    // In this API a run has either a session or an error, and a pause leaves no runs.
    let states = match filter.has_error {
        Some(true) => vec![Failed, Missed, Overlapped],
        Some(false) => vec![Started],
        None => vec![Started, Failed, Missed, Overlapped],
    };
    let request = ListScheduleRunsRequest {
        page_size: filter.limit.unwrap_or(DEFAULT_LIMIT),
        page_token: filter.page.unwrap_or_default(),
        schedule_id: filter.deployment_id.unwrap_or_default(),
        states: states.into_iter().map(Into::into).collect(),
        manual: filter.trigger_type.map(|trigger| trigger == Trigger::Manual),
        create_time: list::Created { gt, gte, lt, lte }.range(),
    };
    let page = call.run(runs::list, request).await?;
    Ok(list::page(page.runs.into_iter().map(render::run), page.next_page_token))
}
