//! Keeps a held answer from reaching clients through someone else's words.
//!
//! Anything that has read a held answer may quote it: a reviewer, a validator, or a provider in an
//! error. Such text goes through [`comment`] or [`scrub`] before it is put in a public field, so
//! whatever is later made from that field is safe too. The model gets the original, in a field that
//! the projection removes.

use berth_api::v1::event::Kind;

use super::feature::OutputCheck;
use super::notice::notice;
use super::{State, Turn};
use crate::projection::HELD_TOPIC;

pub const WITHHELD: &str = "[withheld, since it may quote a held answer]";
/// A shorter answer, such as "yes", is likely to occur in any text by chance.
const MIN_QUOTE_BYTES: usize = 12;

/// What clients may read of a comment on the current answer. A paraphrase would get past any
/// pattern, so they read none of it unless the answer itself could be released unchanged.
pub fn comment(state: &State, turn: &Turn, text: &str) -> String {
    if turn.answer.is_public {
        return text.into();
    }
    if screened(state, &turn.answer.text).as_ref() == Some(&turn.answer.text) {
        for_clients(state, text)
    } else {
        WITHHELD.into()
    }
}

/// What clients may read of words of the model's that are not its answer.
pub fn for_clients(state: &State, text: &str) -> String {
    screened(state, text).unwrap_or_else(|| WITHHELD.into())
}

fn screened(state: &State, text: &str) -> Option<String> {
    if state.output_check() == OutputCheck::Remote {
        return None;
    }
    state.screen_output(text.into()).ok()
}

/// Removes the answer from an error or a refusal. Clients need those, so the rest is kept.
pub fn scrub(state: &State, text: &mut String) {
    if text.is_empty() {
        return;
    }
    if let Some(turn) = &state.turn
        && !turn.answer.is_public
        && turn.answer.text.trim().len() >= MIN_QUOTE_BYTES
    {
        *text = text.replace(turn.answer.text.trim(), "[the answer]");
    }
    *text = state.screen_output(std::mem::take(text)).unwrap_or_else(|_| WITHHELD.into());
}

/// A notice for the model, which clients see too unless it `is_held`.
pub fn tell(topic: &str, text: String, is_held: bool) -> Kind {
    if is_held { notice(&format!("{HELD_TOPIC}{topic}"), text) } else { notice(topic, text) }
}

/// How often [`tell`] has been used with this topic in this turn.
pub(super) fn times_told(turn: &Turn, topic: &str) -> i32 {
    turn.notices(topic) + turn.notices(&format!("{HELD_TOPIC}{topic}"))
}
