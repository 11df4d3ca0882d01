//! Schedules and runs as this API shows them.

use berth_api::v1::{
    CreateSessionRequest, GetAgentRequest, Schedule, ScheduleRun, ScheduleRunError,
    ScheduleRunState, ScheduleState,
};
use serde_json::{Value, json};

use crate::edge::managed::extract::Call;
use crate::edge::managed::values::{non_empty, time};
use crate::edge::managed::{events, resources, sessions};
use crate::service::agents;

pub async fn deployment(call: &Call, schedule: Schedule) -> Value {
    let is_paused = schedule.state() == ScheduleState::Paused;
    let template = schedule.template.unwrap_or_default();
    let version = agent_version(call, &template).await;
    let paused_reason = is_paused.then(|| match &schedule.pause_error {
        Some(error) => json!({ "type": "error", "error": { "type": error_type(error) } }),
        None => json!({ "type": "manual" }),
    });
    let upcoming = Vec::from_iter(schedule.upcoming_times.into_iter().map(Some).map(time));
    let timing = schedule.cron.map(|cron| {
        json!({
            "type": "cron",
            "expression": cron.expression,
            "timezone": non_empty(&cron.time_zone).unwrap_or("UTC"),
            "last_run_at": time(schedule.last_run_time),
            "upcoming_runs_at": upcoming,
        })
    });
    json!({
        "type": "deployment",
        "id": schedule.schedule_id,
        "name": non_empty(&schedule.name).unwrap_or(&schedule.schedule_id),
        "description": non_empty(&schedule.description),
        "metadata": schedule.labels,
        "agent": { "type": "agent", "id": template.agent_id, "version": version },
        "environment_id": template.environment_id,
        "initial_events": Vec::from_iter(template.initial_messages.iter().map(events::render_initial)),
        "resources": resources::render_request(&template),
        "vault_ids": template.vault_ids,
        "budget": sessions::Budget::render(template.budget),
        "async_tools": { "type": "disabled" },
        "schedule": timing,
        "status": if is_paused { "paused" } else { "active" },
        "paused_reason": paused_reason,
        "created_at": time(schedule.create_time),
        "updated_at": time(schedule.update_time),
        "archived_at": time(schedule.archive_time),
    })
}

/// A schedule made over gRPC may follow the latest version of its agent. It is 0 if that is gone.
async fn agent_version(call: &Call, template: &CreateSessionRequest) -> i32 {
    if template.agent_version != 0 {
        return template.agent_version;
    }
    let request = GetAgentRequest { agent_id: template.agent_id.clone(), ..Default::default() };
    let found = call.run(agents::get, request).await.ok().and_then(|found| found.agent);
    found.map_or(0, |agent| agent.version)
}

pub fn run(run: ScheduleRun) -> Value {
    let passed_over = |why: &str| {
        let message = match run.last_due_time {
            Some(last) => format!("{why}, here and at each due time up to {last}"),
            None => why.into(),
        };
        json!({ "type": "unknown_error", "message": message })
    };
    let error = match run.state() {
        ScheduleRunState::Failed => {
            let error = run.error.clone().unwrap_or_default();
            json!({ "type": error_type(&error), "message": error.message })
        }
        ScheduleRunState::Missed => passed_over("no server started a session in time"),
        ScheduleRunState::Overlapped => passed_over("an earlier session was still working"),
        ScheduleRunState::Paused => passed_over("the deployment was paused"),
        ScheduleRunState::Pending | ScheduleRunState::Started | ScheduleRunState::Unspecified => {
            Value::Null
        }
    };
    let trigger = match run.due_time {
        Some(_) => json!({ "type": "schedule", "scheduled_at": time(run.due_time) }),
        None => json!({ "type": "manual" }),
    };
    json!({
        "type": "deployment_run",
        "id": run.run_id,
        "deployment_id": run.schedule_id,
        "agent": { "type": "agent", "id": run.agent_id, "version": run.agent_version },
        "session_id": if error.is_null() { non_empty(&run.session_id) } else { None },
        "error": error,
        "trigger_context": trigger,
        "created_at": time(run.create_time),
    })
}

/// The last two kinds never pause a schedule, so a pause's reason need not allow them.
fn error_type(error: &ScheduleRunError) -> &'static str {
    match &*error.reason {
        "AGENT_ARCHIVED" => "agent_archived_error",
        "ENVIRONMENT_ARCHIVED" => "environment_archived_error",
        "ENVIRONMENT_NOT_FOUND" => "environment_not_found_error",
        "VAULT_ARCHIVED" => "vault_archived_error",
        "VAULT_NOT_FOUND" => "vault_not_found_error",
        "FILE_NOT_FOUND" => "file_not_found_error",
        "MEMORY_STORE_ARCHIVED" => "memory_store_archived_error",
        "MEMORY_STORE_NOT_FOUND" => "session_resource_not_found_error",
        "SKILL_NOT_FOUND" => "skill_not_found_error",
        "MCP_SERVER_NOT_ALLOWED" => "mcp_egress_blocked_error",
        "QUOTA_EXCEEDED" | "POOL_FULL" => "session_rate_limited_error",
        "INVALID_ARGUMENT" | "POLICY_VIOLATION" => "session_creation_rejected_error",
        _ => "unknown_error",
    }
}
