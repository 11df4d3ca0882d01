//! The turn's answer, and its release to clients.
//!
//! If any feature checks the model's output, replies are *held*: clients see only their tool calls
//! until the final answer has passed and is logged as `OutputReleased`.

use berth_api::v1::event::Kind;
use berth_api::v1::{OutputReleased, StopReason};

use super::feature::{Blocked, OutputCheck};
use super::turn::stop;
use super::{Events, Ruling, State, Turn, held, limits};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// The last reply's text, or the result of a tool that ends the turn.
    pub text: String,
    pub is_tool_result: bool,
    /// The event that gave it.
    pub sequence: i64,
    /// Whether clients may see it.
    pub is_public: bool,
}

/// Whether the running turn's replies are held.
pub(super) fn is_held(state: &State) -> bool {
    state.turn.is_some() && state.output_check() != OutputCheck::None
}

/// Runs after every other check, so that it applies to whatever those have rewritten.
pub(super) fn release(state: &State, turn: &Turn) -> Option<Events> {
    if turn.answer.is_public {
        return None;
    }
    let text = match state.screen_output(turn.answer.text.clone()) {
        Ok(text) => text,
        Err(Blocked(reason)) => return Some(vec![stop(StopReason::PolicyViolation, reason)]),
    };
    let released = state.features().try_fold(text, |text, it| it.release(state, turn, text));
    Some(vec![match released {
        Ok(text) => Kind::OutputReleased(OutputReleased { text }),
        Err(stop) => *stop,
    }])
}

/// Sends the model back to work with `feedback`, or calls `give_up` once it is out of retries.
/// `feedback` is given `why` as it is, and `give_up` is given it as clients may see it.
pub fn send_back(
    state: &State,
    turn: &Turn,
    topic: &str,
    why: &str,
    feedback: impl FnOnce(&str) -> String,
    give_up: impl FnOnce(&str) -> Kind,
) -> Ruling {
    let public = held::comment(state, turn, why);
    if held::times_told(turn, topic) < limits::max_output_retries(state) {
        Ruling::Emit(vec![held::tell(topic, feedback(why), public != why)])
    } else {
        Ruling::Emit(vec![give_up(&public)])
    }
}
