//! Sub-agents, from the child's side: it runs one turn, keeps its parent told, and closes.

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CloseReason, Delivery, DropReason, SessionClosed, StopReason, ThreadReport, TurnResult,
};

use crate::{Command, Events, State, calls};

/// The request id of a child's task.
pub const TASK: &str = "task";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Child {
    result: Option<TurnResult>,
    told: ThreadReport,
}

impl Child {
    pub fn apply(&mut self, kind: &Kind) {
        let result = match kind {
            Kind::ParentTold(report) => return self.told = report.clone(),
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
        self.result.get_or_insert(result);
    }
}

pub fn unstarted(reason: StopReason, error: String) -> TurnResult {
    TurnResult { stop_reason: reason.into(), error, ..Default::default() }
}

/// A client may watch, steer and interrupt a child, but not give it other work.
pub fn refuses(state: &State, command: &Command) -> bool {
    state.created.parent.is_some()
        && match command {
            Command::Send(send) => {
                send.message.request_id != TASK && send.message.delivery() != Delivery::Steer
            }
            Command::OpenWorkspace(_) => state.sandbox.is_borrowed(),
            Command::ChangeGoal(_) | Command::Rewind(_) => true,
            _ => false,
        }
}

pub fn tend(state: &State) -> Option<Events> {
    let thread = state.created.parent.as_ref()?.thread;
    let Child { result, told } = &state.child;
    let pending_actions = calls::pending_actions(state);
    if (&pending_actions, result) != (&told.pending_actions, &told.result) {
        return Some(vec![Kind::ParentTold(ThreadReport {
            thread,
            pending_actions,
            result: result.clone(),
        })]);
    }
    if result.is_none() || state.closed.is_some() || state.sandbox.is_busy() {
        return None;
    }
    let leave = if state.sandbox.is_borrowed() { state.sandbox.park() } else { Vec::new() };
    Some(
        [leave, vec![Kind::SessionClosed(SessionClosed { reason: CloseReason::Archived.into() })]]
            .concat(),
    )
}
