//! Calls that wait for a client: for their result, or for a person's consent.

use berth_api::v1::event::Kind;
use berth_api::v1::pending_action::Action;
use berth_api::v1::{ApprovalGranted, PendingAction, ToolOutcome};

use super::finish::{ToolOutput, finish, returned};
use super::{OpenCall, Stage};
use crate::{Events, Rejection, ResolveApproval, State, SubmitResult, threads};

pub fn submit_result(state: &State, result: SubmitResult) -> Result<Events, Rejection> {
    if let Some(passed) =
        threads::answer(state, &result.call_id, false, !result.is_error, &result.text)
    {
        return Ok(passed);
    }
    let open = find(state, &result.call_id, |stage| matches!(stage, Stage::Deferred(_)))?;
    let output = ToolOutput { is_error: result.is_error, ..ToolOutput::ok(result.text) };
    Ok(vec![returned(state, open, ToolOutcome::Ran, output)])
}

pub fn resolve_approval(state: &State, answer: ResolveApproval) -> Result<Events, Rejection> {
    if let Some(passed) =
        threads::answer(state, &answer.call_id, true, answer.approve, &answer.reason)
    {
        return Ok(passed);
    }
    let open = find(state, &answer.call_id, |stage| matches!(stage, Stage::Asking(_)))?;
    if answer.approve {
        return Ok(vec![Kind::ApprovalGranted(ApprovalGranted { call_id: answer.call_id })]);
    }
    let text = format!("Not run (POLICY_VIOLATION): the user refused this call. {}", answer.reason);
    Ok(vec![finish(
        state,
        open,
        ToolOutcome::PolicyViolation,
        ToolOutput::error(text.trim_end()),
        None,
    )])
}

pub fn pending_actions(state: &State) -> Vec<PendingAction> {
    let actions =
        state.turn.iter().flat_map(|turn| &turn.calls.open).filter_map(|open| match &open.stage {
            Stage::Asking(asked) => Some(Action::Approval(asked.clone())),
            Stage::Deferred(deferred) => Some(Action::ToolCall(deferred.clone())),
            _ => None,
        });
    let surfaced = state.turn.iter().flat_map(|turn| turn.threads.pending_actions()).cloned();
    actions.map(|action| PendingAction { action: Some(action) }).chain(surfaced).collect()
}

fn find<'a>(
    state: &'a State,
    call_id: &str,
    waits: impl Fn(&Stage) -> bool,
) -> Result<&'a OpenCall, Rejection> {
    let open = state.turn.as_ref().and_then(|turn| turn.calls.get(call_id));
    open.filter(|open| waits(&open.stage)).ok_or(Rejection::NoSuchOpenCall)
}
