//! The sub-agent's own side: it runs one turn, reports to its parent, and closes.

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CloseReason, Delivery, DropReason, SessionClosed, StopReason, ThreadReport, TurnResult,
};

use crate::command::Command;
use crate::core::slots::slot;
use crate::core::{Events, State, calls};

/// The request id of a sub-agent's task.
pub const TASK: &str = "task";

#[derive(Clone, Debug, Default, PartialEq)]
struct Progress {
    result: Option<TurnResult>,
    reported: ThreadReport,
}
slot!(Progress, Lineage);

pub fn apply(state: &mut State, kind: &Kind) {
    if let Kind::SessionCreated(created) = kind
        && let Some(sandbox) = created.parent.as_ref().and_then(|parent| parent.sandbox.clone())
    {
        state.workspace.borrow(sandbox);
    }
    if state.created.parent.is_none() {
        return;
    }
    let result = match kind {
        Kind::ParentTold(report) => return state.get_mut::<Progress>().reported = report.clone(),
        Kind::TurnEnded(result) => result.clone(),
        Kind::MessageDropped(dropped) if dropped.request_id == TASK => match dropped.reason() {
            DropReason::PolicyViolation => {
                unstarted(StopReason::PolicyViolation, dropped.detail.clone())
            }
            _ => unstarted(StopReason::Interrupted, "it was stopped before it began".into()),
        },
        Kind::SessionClosed(_) => {
            unstarted(StopReason::Interrupted, "it was closed before it began".into())
        }
        _ => return,
    };
    state.get_mut::<Progress>().result.get_or_insert(result);
}

/// The result of a sub-agent whose turn never ran.
pub fn unstarted(reason: StopReason, error: String) -> TurnResult {
    TurnResult { stop_reason: reason.into(), error, ..Default::default() }
}

/// A client may watch, steer and interrupt a sub-agent, but not give it other work.
pub fn refuses(state: &State, command: &Command) -> bool {
    state.created.parent.is_some()
        && match command {
            Command::Send(send) => {
                send.message.request_id != TASK && send.message.delivery() != Delivery::Steer
            }
            Command::OpenWorkspace(_) => state.workspace.is_borrowed(),
            Command::ChangeGoal(_) | Command::Rewind(_) | Command::Update(_) => true,
            _ => false,
        }
}

/// Tells the parent of any change, and closes the session once it has its result.
pub fn report_or_close(state: &State) -> Option<Events> {
    let thread = state.created.parent.as_ref()?.thread;
    let Progress { result, reported } = state.get();
    let pending_actions = calls::pending_actions(state);
    let workspace = &state.workspace;
    let wants_checkpoint = workspace.is_borrowed() && workspace.files.is_progress_wanted();
    let has_ended = result.is_some() != reported.result.is_some();
    if pending_actions != reported.pending_actions || has_ended || wants_checkpoint {
        let report =
            ThreadReport { thread, pending_actions, result: result.clone(), wants_checkpoint };
        return Some(vec![Kind::ParentTold(report)]);
    }
    if result.is_none() || state.session.closed.is_some() || state.workspace.is_busy() {
        return None;
    }
    let mut events =
        if state.workspace.is_borrowed() { state.workspace.park() } else { Vec::new() };
    events.push(Kind::SessionClosed(SessionClosed { reason: CloseReason::Archived.into() }));
    Some(events)
}
