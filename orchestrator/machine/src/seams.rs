//! Where features plug in. Each seam is an ordered list of plain functions.

use berth_api::v1::ToolCall;

use crate::turn::Turn;
use crate::{Events, State, calls, context, inbox, limits};

/// A rule's answer at a boundary. After `Emit`, the seam is asked again from its start.
pub enum Ruling {
    Pass,
    Emit(Events),
}

pub enum Verdict {
    Allow,
    /// The call does not run, and the model is given this reason.
    Deny(String),
}

type Rule = fn(&State, &Turn) -> Ruling;
type Gate = fn(&State, &Turn, &ToolCall) -> Verdict;
type Section = fn(&State) -> Option<String>;

pub const BEFORE_MODEL_CALL: &[Rule] =
    &[limits::steps, limits::garbled_replies, inbox::steer, context::open, context::fits_window];

pub const PROMPT: &[Section] = &[context::sandbox_section, context::agent_section];

pub const TOOL_GATE: &[Gate] = &[calls::complete, calls::offered];

pub const BEFORE_FINISHING: &[Rule] = &[inbox::steer];

/// The events of the first rule that does not pass.
pub fn consult(seam: &[Rule], state: &State, turn: &Turn) -> Option<Events> {
    seam.iter().find_map(|rule| match rule(state, turn) {
        Ruling::Pass => None,
        Ruling::Emit(events) => Some(events),
    })
}

/// The strictest verdict.
pub fn gate(state: &State, turn: &Turn, call: &ToolCall) -> Verdict {
    let mut verdicts = TOOL_GATE.iter().map(|gate| gate(state, turn, call));
    verdicts.find(|verdict| matches!(verdict, Verdict::Deny(_))).unwrap_or(Verdict::Allow)
}
