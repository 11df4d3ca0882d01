//! Calls that wait for a client: for their result, or for a person's approval.

use berth_api::v1::event::Kind;
use berth_api::v1::pending_action::Action;
use berth_api::v1::{ApprovalGranted, InputRequested, PendingAction, ToolOutcome};
use prost::bytes::Bytes;

use super::finish::{ToolOutput, finish, returned};
use super::{OpenCall, Stage};
use crate::command::{Rejection, ResolveApproval, SubmitResult};
use crate::core::{Events, State};

pub fn submit_result(state: &State, result: SubmitResult) -> Result<Events, Rejection> {
    let open = find(state, &result.call_id, |stage| matches!(stage, Stage::Deferred(_)))?;
    let output = ToolOutput { is_error: result.is_error, ..ToolOutput::ok(result.text) };
    Ok(vec![returned(state, open, ToolOutcome::Ran, output)])
}

pub fn resolve_approval(state: &State, answer: ResolveApproval) -> Result<Events, Rejection> {
    let open = find(state, &answer.call_id, |stage| matches!(stage, Stage::Asking(_)))?;
    if answer.approve {
        return Ok(vec![Kind::ApprovalGranted(ApprovalGranted { call_id: answer.call_id })]);
    }
    let text = format!("Not run (POLICY_VIOLATION): the user refused this call. {}", answer.reason);
    let output = ToolOutput::error(text.trim_end());
    let mut denied = finish(state, open, ToolOutcome::PolicyViolation, output, None);
    if let Kind::ToolCallFinished(finished) = &mut denied {
        finished.denial_reason = answer.reason;
    }
    Ok(vec![denied])
}

/// Everything that the session needs from a client.
pub fn pending_actions(state: &State) -> Vec<PendingAction> {
    let Some(turn) = &state.turn else { return Vec::new() };
    let actions = turn.calls.open.iter().filter_map(|open| match &open.stage {
        Stage::Asking(asked) => Some(Action::Approval(asked.clone())),
        Stage::Deferred(deferred) => Some(Action::ToolCall(deferred.clone())),
        _ => open.question().map(|question| {
            Action::Input(InputRequested { sealed_continuation: Bytes::new(), ..question.clone() })
        }),
    });
    let of_features = state.features().flat_map(|feature| feature.pending_actions(state));
    actions.map(|action| PendingAction { action: Some(action) }).chain(of_features).collect()
}

fn find<'a>(
    state: &'a State,
    call_id: &str,
    waits: impl Fn(&Stage) -> bool,
) -> Result<&'a OpenCall, Rejection> {
    let open = state.turn.as_ref().and_then(|turn| turn.calls.get(call_id));
    open.filter(|open| waits(&open.stage)).ok_or(Rejection::NoSuchOpenCall)
}
