//! A session's goal, and its task frame.

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_machine::{ChangeGoal, Command};
use berth_shared::status::invalid;

use super::commands::request_key;
use super::{Api, Result, checks, sessions};
use crate::service::access::Caller;

pub async fn set(api: &Api, caller: Caller, request: SetGoalRequest) -> Result<SetGoalResponse> {
    let SetGoalRequest { session_id, objective, budget, request_id } = request;
    checks::message_text("objective", &objective)?;
    checks::size("objective", objective.len(), checks::MAX_NOTE_BYTES)?;
    let GoalBudget { max_continuations, max_total_tokens } = budget.unwrap_or_default();
    checks::within("budget.max_continuations", max_continuations, 0..=100_000)?;
    checks::within("budget.max_total_tokens", max_total_tokens, 1..=i64::MAX)?;
    let goal = Goal { objective, budget, state: GoalState::Active.into(), ..Default::default() };
    let goal = change(api, caller, &session_id, request_key("goal", &request_id)?, goal).await?;
    Ok(SetGoalResponse { goal })
}

pub async fn get(api: &Api, caller: Caller, request: GetGoalRequest) -> Result<GetGoalResponse> {
    let state =
        api.load(&sessions::find(api, &caller.tenant, &request.session_id).await?.key).await?;
    Ok(GetGoalResponse {
        goal: state.goal().cloned(),
        task_frame: Some(state.task_frame().clone()),
    })
}

pub async fn update(
    api: &Api,
    caller: Caller,
    request: UpdateGoalRequest,
) -> Result<UpdateGoalResponse> {
    let UpdateGoalRequest { session_id, state, note, request_id } = request;
    if matches!(checks::known("state", state)?, GoalState::Unspecified | GoalState::Spent) {
        return Err(invalid("state", "must be active, paused, completed or blocked"));
    }
    checks::size("note", note.len(), checks::MAX_NOTE_BYTES)?;
    let goal = change(
        api,
        caller,
        &session_id,
        request_key("update-goal", &request_id)?,
        Goal { state, note, ..Default::default() },
    )
    .await?;
    Ok(UpdateGoalResponse { goal })
}

pub async fn clear(
    api: &Api,
    caller: Caller,
    request: ClearGoalRequest,
) -> Result<ClearGoalResponse> {
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    api.command(&session, Command::ChangeGoal(ChangeGoal { goal: None })).await?;
    Ok(ClearGoalResponse {})
}

async fn change(
    api: &Api,
    caller: Caller,
    session_id: &str,
    key: String,
    goal: Goal,
) -> Result<Option<Goal>> {
    let session = sessions::find(api, &caller.tenant, session_id).await?.key;
    let mut submitted =
        api.submit(&session, key, Command::ChangeGoal(ChangeGoal { goal: Some(goal) })).await?;
    let changed = submitted.event(|kind| match kind {
        Kind::GoalChanged(changed) => Some(changed.goal),
        _ => None,
    });
    changed.await
}
