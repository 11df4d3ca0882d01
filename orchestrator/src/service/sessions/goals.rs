//! Operations on a session's goal.

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_machine::{ChangeGoal, Command};

use crate::ids::SessionKey;
use crate::service::error::invalid;
use crate::service::idempotency::RequestId;
use crate::service::{Caller, Result, Role, Service, checks, client_view, inbox};

pub async fn set(
    service: &Service,
    caller: Caller,
    request: SetGoalRequest,
) -> Result<SetGoalResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let SetGoalRequest { session_id, objective, budget, request_id } = request;
    checks::message_text("objective", &objective)?;
    checks::size("objective", objective.len(), checks::MAX_NOTE_BYTES)?;
    let GoalBudget { max_continuations, max_total_tokens } = budget.unwrap_or_default();
    checks::within("budget.max_continuations", max_continuations, 0..=100_000)?;
    checks::within("budget.max_total_tokens", max_total_tokens, 1..=i64::MAX)?;
    let request_id = RequestId::parse(&request_id)?.scoped("goal");
    let session = service.find_session(&tenant, &session_id).await?.key;
    let goal = Goal { objective, budget, state: GoalState::Active.into(), ..Default::default() };
    Ok(SetGoalResponse { goal: change(service, &session, request_id, goal).await? })
}

/// Also returns the task frame.
pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetGoalRequest,
) -> Result<GetGoalResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let session = service.find_session(&tenant, &request.session_id).await?.key;
    client_view::goal(service, &session.id).await
}

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateGoalRequest,
) -> Result<UpdateGoalResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let UpdateGoalRequest { session_id, state, note, request_id } = request;
    if matches!(checks::known("state", state)?, GoalState::Unspecified | GoalState::Spent) {
        return Err(invalid("state", "must be active, paused, completed or blocked").into());
    }
    checks::size("note", note.len(), checks::MAX_NOTE_BYTES)?;
    let request_id = RequestId::parse(&request_id)?.scoped("update-goal");
    let session = service.find_session(&tenant, &session_id).await?.key;
    let goal = Goal { state, note, ..Default::default() };
    Ok(UpdateGoalResponse { goal: change(service, &session, request_id, goal).await? })
}

pub async fn clear(
    service: &Service,
    caller: Caller,
    request: ClearGoalRequest,
) -> Result<ClearGoalResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let session = service.find_session(&tenant, &request.session_id).await?.key;
    inbox::send(service, &session, Command::ChangeGoal(ChangeGoal { goal: None })).await?;
    Ok(ClearGoalResponse {})
}

/// Returns the goal as it is after the change.
async fn change(
    service: &Service,
    session: &SessionKey,
    request_id: String,
    goal: Goal,
) -> Result<Option<Goal>> {
    let command = Command::ChangeGoal(ChangeGoal { goal: Some(goal) });
    let mut submitted = inbox::submit(service, session, request_id, command).await?;
    let changed = submitted.event(|kind| match kind {
        Kind::GoalChanged(changed) => Some(changed.goal),
        _ => None,
    });
    changed.await
}
