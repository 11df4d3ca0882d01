//! Where features plug in. Each seam is an ordered list of plain functions.

use berth_api::v1::NoticeAdded;
use berth_api::v1::event::Kind;

use crate::calls::{Cell, OpenCall};
use crate::guards::{follow_up, nudges, repeats};
use crate::turn::Turn;
use crate::{Events, State, answer, context, hooks, inbox, limits, mcp, policy};

/// A rule's answer at a boundary. After `Emit`, the seam is asked again from its start.
pub enum Ruling {
    Pass,
    Emit(Events),
}

impl Ruling {
    /// Something that the rule has started must end first.
    pub const WAIT: Self = Self::Emit(Vec::new());
}

/// A gate's answer, from the most lenient to the strictest.
pub enum Verdict {
    Allow,
    /// A person must consent, for this reason.
    Ask(String),
    /// The gate cannot say yet. These events find out, or none if that is under way.
    Consult(Events),
    /// The call breaks a policy, and the model is given this reason.
    Deny(String),
    /// The call cannot work, and the model is given this text.
    Refuse(String),
}

type Rule = fn(&State, &Turn) -> Ruling;
/// The last parameter is the call's checked arguments.
type Gate = fn(&State, &Turn, &OpenCall, &str) -> Verdict;
type Section = fn(&State, &Turn) -> Option<String>;

pub const BEFORE_MODEL_CALL: &[Rule] = &[
    limits::steps,
    limits::spending,
    limits::garbled_replies,
    inbox::steer,
    repeats::check,
    mcp::list,
    context::open,
    answer::ask_for_schema,
    nudges::check,
    context::fits_window,
];

pub const PROMPT: &[Section] = &[context::sandbox_section, context::agent_section];

pub const TOOL_GATE: &[Gate] = &[Cell::gate, policy::gate, hooks::gate];

pub const BEFORE_FINISHING: &[Rule] = &[
    inbox::steer,
    follow_up::check,
    answer::fits_schema,
    answer::completion_gate,
    answer::output_hooks,
    answer::release,
];

/// The events of the first rule that does not pass.
pub fn consult(seam: &[Rule], state: &State, turn: &Turn) -> Option<Events> {
    seam.iter().find_map(|rule| match rule(state, turn) {
        Ruling::Pass => None,
        Ruling::Emit(events) => Some(events),
    })
}

/// The strictest verdict. A person is asked last, and so approves exactly what will run.
pub fn gate(state: &State, turn: &Turn, open: &OpenCall, arguments_json: &str) -> Verdict {
    let strictness = |verdict: &Verdict| match verdict {
        Verdict::Allow => 0,
        Verdict::Ask(_) => 1,
        Verdict::Consult(_) => 2,
        Verdict::Deny(_) => 3,
        Verdict::Refuse(_) => 4,
    };
    TOOL_GATE
        .iter()
        .map(|gate| gate(state, turn, open, arguments_json))
        .max_by_key(strictness)
        .unwrap_or(Verdict::Allow)
}

/// Text for the model from Berth itself, which the brackets set apart from a user's.
pub fn notice(topic: &str, text: impl AsRef<str>) -> Kind {
    Kind::NoticeAdded(NoticeAdded { text: format!("[{}]", text.as_ref()), topic: topic.into() })
}
