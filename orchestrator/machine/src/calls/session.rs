//! Calls that the session answers itself, from its own state: sub-agents and the goal. They start
//! like any other, but have no effect to wait for.

use berth_api::v1::ToolOutcome;
use berth_api::v1::event::Kind;

use super::finish::{UNKNOWN, finish, returned};
use super::{OpenCall, ToolOutput};
use crate::threads::Thread;
use crate::tools::{AgentAction, SessionCall};
use crate::turn::Turn;
use crate::{Events, State, goal};

/// Gives a result to the first such call that can have one.
pub fn advance(state: &State, turn: &Turn) -> Option<Events> {
    turn.calls.running().find_map(|(open, _)| {
        // The key went away with an earlier driver, so there is nothing to re-attach with.
        if open.written().is_none() && turn.session_call(&open.call.call_id).is_none() {
            let output = ToolOutput::error(UNKNOWN);
            return Some(vec![finish(state, open, ToolOutcome::Unknown, output, None)]);
        }
        let ran = |output| returned(state, open, ToolOutcome::Ran, output);
        Some(match turn.session_call(&open.call.call_id)? {
            SessionCall::UpdateGoal { status, note } => {
                match goal::update(state, status, note.unwrap_or_default()) {
                    Ok(changed) => vec![changed, ran(ToolOutput::ok("The goal is updated."))],
                    Err(problem) => vec![ran(ToolOutput::error(problem))],
                }
            }
            SessionCall::SpawnAgent(arguments) => {
                let thread = turn.threads.of_call(&open.call.call_id)?;
                match arguments.background {
                    Some(true) => vec![ran(thread.describe())],
                    _ => vec![await_end(state, open, thread, open.cancelled)?],
                }
            }
            SessionCall::CheckAgent { handle, action } => {
                vec![match (turn.threads.get(handle), action.unwrap_or_default()) {
                    (None, _) => ran(ToolOutput::error(format!(
                        "No agent of this turn has the handle {handle}."
                    ))),
                    (Some(thread), AgentAction::Cancel) => await_end(state, open, thread, true)?,
                    (Some(thread), AgentAction::Wait) if !open.cancelled => {
                        await_end(state, open, thread, false)?
                    }
                    (Some(thread), _) => ran(thread.describe()),
                }]
            }
            _ => return None,
        })
    })
}

fn await_end(state: &State, open: &OpenCall, thread: &Thread, stop: bool) -> Option<Kind> {
    if thread.result.is_none() {
        return thread.stop().filter(|_| stop);
    }
    let outcome = if thread.is_stopping { ToolOutcome::Cancelled } else { ToolOutcome::Ran };
    Some(returned(state, open, outcome, thread.describe()))
}
