//! A session as this API shows it, and the parts that a thread has too.

use std::time::{Duration, SystemTime};

use berth_api::v1::{Agent, Session, SessionState};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::budget::{Budget, money};
use crate::edge::managed::extract::Call;
use crate::edge::managed::{Result, agents, events, resources, values};

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Idle,
    Running,
    Rescheduling,
    Terminated,
}

impl Status {
    pub const ALL: [Self; 4] = [Self::Idle, Self::Running, Self::Rescheduling, Self::Terminated];

    pub fn of(session: &Session) -> Self {
        match session.state() {
            SessionState::Running if session.model_wait.is_some() => Self::Rescheduling,
            SessionState::Running => Self::Running,
            SessionState::Archived | SessionState::Expired => Self::Terminated,
            SessionState::Idle | SessionState::Waiting | SessionState::Unspecified => Self::Idle,
        }
    }

    pub fn states(self) -> &'static [SessionState] {
        match self {
            Self::Idle => &[SessionState::Idle, SessionState::Waiting],
            Self::Running | Self::Rescheduling => &[SessionState::Running],
            Self::Terminated => &[SessionState::Archived, SessionState::Expired],
        }
    }
}

/// Takes a session in the full view.
pub async fn session(call: &Call, mut session: Session) -> Result<Value> {
    let agent = agents::session_agent(&take_agent(&mut session));
    Ok(json!({
        "type": "session",
        "id": session.session_id,
        "agent": agent,
        "environment_id": session.environment_id,
        "deployment_id": values::non_empty(&session.schedule_id),
        "title": values::non_empty(&session.title),
        "metadata": session.labels,
        "status": Status::of(&session),
        "vault_ids": session.vault_ids,
        "resources": resources::render(&session),
        "outcome_evaluations": events::outcome_evaluations(call, &session).await?,
        "budget": Budget::render(session.budget),
        "async_tools": { "type": "disabled" },
        "stats": stats(&session),
        "usage": usage(&session),
        "created_at": values::time(session.create_time),
        "updated_at": values::time(session.update_time.or(session.active_time)),
        "archived_at": archived_at(&session),
    }))
}

pub fn take_agent(session: &mut Session) -> Agent {
    let mut agent = session.agent.take().unwrap_or_default();
    // A list has no more than this of a session that is deleted while it is read.
    agent.agent_id.clone_from(&session.agent_id);
    agent.version = session.agent_version;
    agent
}

pub fn archived_at(session: &Session) -> Value {
    match session.state() {
        SessionState::Archived => values::time(session.close_time),
        _ => Value::Null,
    }
}

pub fn stats(session: &Session) -> Value {
    let instant = |time| SystemTime::try_from(time).ok();
    let end = session.close_time.and_then(instant).unwrap_or_else(SystemTime::now);
    let age = session.create_time.and_then(instant).map(|start| end.duration_since(start));
    json!({
        "active_seconds": active_seconds(session),
        "duration_seconds": age.map(|age| age.unwrap_or_default().as_secs_f64()),
    })
}

pub fn usage(session: &Session) -> Value {
    let usage = session.usage.unwrap_or_default();
    json!({
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "cache_creation": {
            "ephemeral_5m_input_tokens": usage.cache_write_tokens,
            "ephemeral_1h_input_tokens": 0,
        },
        "list_cost": (usage.unpriced_tokens == 0).then(|| money(usage.cost)),
        "active_seconds": active_seconds(session),
    })
}

fn active_seconds(session: &Session) -> Option<f64> {
    Some(Duration::try_from(session.running_time?).ok()?.as_secs_f64())
}
