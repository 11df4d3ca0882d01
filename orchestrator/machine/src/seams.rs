//! Where features plug in. Each seam is an ordered list of plain functions.

use berth_api::v1::NoticeAdded;
use berth_api::v1::event::Kind;

use crate::calls::{Cell, OpenCall};
use crate::context::{layers, sources};
use crate::guards::{follow_up, nudges, repeats};
use crate::turn::Turn;
use crate::{Events, State, answer, calls, context, hooks, inbox, limits, mcp, policy, stand_in};
use crate::{compaction, deliveries, frame, goal, memory, outcome, round, skills, threads};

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

impl Verdict {
    pub fn strictest(verdicts: impl Iterator<Item = Self>) -> Self {
        let strictness = |verdict: &Self| match verdict {
            Self::Allow => 0,
            Self::Ask(_) => 1,
            Self::Consult(_) => 2,
            Self::Deny(_) => 3,
            Self::Refuse(_) => 4,
        };
        verdicts.max_by_key(strictness).unwrap_or(Self::Allow)
    }
}

type Rule = fn(&State, &Turn) -> Ruling;
/// The last parameter is the arguments that the call would run with, which may hold secrets.
type Gate = fn(&State, &Turn, &OpenCall, &str) -> Verdict;
type Section = fn(&State, &Turn) -> Option<String>;

pub const BEFORE_MODEL_CALL: &[Rule] = &[
    calls::await_cell_stop,
    limits::steps,
    limits::spending,
    limits::garbled_replies,
    inbox::steer,
    repeats::check,
    round::give_floor,
    mcp::list,
    context::open,
    memory::recall,
    sources::tell,
    stand_in::tell,
    deliveries::report_failure,
    goal::before_step,
    frame::tell,
    outcome::open,
    answer::ask_for_schema,
    nudges::check,
    compaction::check,
];

pub const PROMPT: &[Section] = &[
    layers::base,
    layers::behaviour,
    layers::language,
    layers::results_are_data,
    layers::stand_ins,
    skills::section,
    layers::knowledge,
    layers::agent,
    round::section,
];

/// What is told again beside a summary, so that it survives compaction.
pub const CARRIED: &[fn(&State) -> Vec<String>] =
    &[sources::carried, skills::carried, threads::carried, frame::carried, goal::carried];

pub const TOOL_GATE: &[Gate] = &[Cell::gate, stand_in::gate, policy::gate, hooks::gate];

pub const BEFORE_FINISHING: &[Rule] = &[
    outcome::reach_verdict,
    inbox::steer,
    follow_up::check,
    threads::remind,
    goal::keep_working,
    round::require_tool,
    answer::fits_schema,
    answer::completion_gate,
    outcome::judge,
    answer::output_hooks,
    answer::release,
    round::end_speech,
    round::give_floor,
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
    Verdict::strictest(TOOL_GATE.iter().map(|gate| gate(state, turn, open, arguments_json)))
}

/// Text for the model from Berth itself, which the brackets set apart from a user's.
pub fn notice(topic: &str, text: impl AsRef<str>) -> Kind {
    Kind::NoticeAdded(bracketed(topic, text.as_ref()))
}

/// A notice that goes before a user's message that the model has yet to see.
pub fn notice_ahead(topic: &str, text: impl AsRef<str>) -> Kind {
    Kind::NoticeAdded(NoticeAdded { ahead: true, ..bracketed(topic, text.as_ref()) })
}

fn bracketed(topic: &str, text: &str) -> NoticeAdded {
    NoticeAdded { text: format!("[{text}]"), topic: topic.into(), ahead: false }
}
