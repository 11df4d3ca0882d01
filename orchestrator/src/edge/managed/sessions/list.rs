//! `GET /v1/sessions`.

use berth_api::v1::{ListSessionsRequest, SessionState, SessionView};
use jiff::Timestamp;
use serde::Deserialize;

use super::render::{self, Status};
use crate::edge::managed::extract::{Call, Query};
use crate::edge::managed::list::{self, Created, Order};
use crate::edge::managed::{Reply, values};
use crate::service::sessions;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    limit: i32,
    page: String,
    order: Option<Order>,
    agent_id: String,
    agent_version: Option<i32>,
    deployment_id: String,
    memory_store_id: String,
    statuses: Vec<Status>,
    include_archived: bool,
    #[serde(rename = "created_at[gt]")]
    gt: Option<Timestamp>,
    #[serde(rename = "created_at[gte]")]
    gte: Option<Timestamp>,
    #[serde(rename = "created_at[lt]")]
    lt: Option<Timestamp>,
    #[serde(rename = "created_at[lte]")]
    lte: Option<Timestamp>,
}

pub async fn list(call: Call, Query(params): Query<Params>) -> Reply {
    let Params { gt, gte, lt, lte, .. } = params;
    let mut request = ListSessionsRequest {
        page_size: params.limit,
        page_token: params.page,
        oldest_first: params.order == Some(Order::Asc),
        agent_id: params.agent_id,
        agent_version: params.agent_version,
        schedule_id: params.deployment_id,
        memory_store_id: params.memory_store_id,
        create_time: Created { gt, gte, lt, lte }.range(),
        ..with_statuses(&params.statuses)
    };
    if !params.include_archived {
        request.states.retain(|state| *state != i32::from(SessionState::Archived));
    }
    let found = sessions::list(&call.service, call.caller.clone(), request).await;
    let found = found.map_err(super::explain)?;
    let mut data = Vec::new();
    for session in found.sessions {
        data.push(render::session(&call, session).await?);
    }
    let mut page = list::page(data, found.next_page_token);
    page["prev_page"] = values::non_empty(&found.previous_page_token).into();
    Ok(page)
}

/// A request for whole sessions that have one of these statuses, or any if there are none.
pub fn with_statuses(statuses: &[Status]) -> ListSessionsRequest {
    let statuses = if statuses.is_empty() { &Status::ALL } else { statuses };
    let waits = statuses.contains(&Status::Rescheduling);
    ListSessionsRequest {
        states: statuses.iter().flat_map(|it| it.states()).map(|state| (*state).into()).collect(),
        waits_for_model: (waits != statuses.contains(&Status::Running)).then_some(waits),
        view: SessionView::Full.into(),
        ..Default::default()
    }
}
