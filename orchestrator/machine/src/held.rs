//! What clients see of a session whose answers are held until they have passed their checks.
//!
//! Whoever has read a held answer may quote it: a grader, a hook, the schema's validator, a provider
//! in an error. Their words go through [`comment`] or [`scrub`] before they are put in a public
//! field, so that whatever is later made from that field is safe too. The model is told the original,
//! in a field that [`crate::for_clients`] removes.

use berth_api::v1::HookPoint;
use berth_api::v1::event::Kind;

use crate::guards::guardrails;
use crate::projection::HELD_TOPIC;
use crate::seams::notice;
use crate::turn::Turn;
use crate::{EffectId, Outcome, State, Work, hooks};

pub(crate) const WITHHELD: &str = "[withheld, since it may quote a held answer]";
/// A shorter answer, such as "yes", is likely to be in any text by chance.
const MIN_QUOTE_BYTES: usize = 12;

/// What clients may read of a judgement of the answer in hand. A paraphrase would get past any
/// pattern, so they read none of it unless the answer itself could be released as it is.
pub(crate) fn comment(state: &State, turn: &Turn, text: &str) -> String {
    if turn.answer.is_public {
        return text.into();
    }
    match passed(state, &turn.answer.text) {
        Some(answer) if answer == turn.answer.text => passed(state, text),
        _ => None,
    }
    .unwrap_or_else(|| WITHHELD.into())
}

/// What clients may read of words of the model's that no hook is asked about.
pub(crate) fn passed(state: &State, text: &str) -> Option<String> {
    if hooks::holds_output(state) {
        return None;
    }
    guardrails::apply(&state.agent.output_guardrails, text.into()).ok()
}

/// For an error or a refusal, which is written for clients and which they need.
fn scrub(state: &State, text: &mut String) {
    if text.is_empty() {
        return;
    }
    if let Some(turn) = &state.turn
        && !turn.answer.is_public
        && turn.answer.text.trim().len() >= MIN_QUOTE_BYTES
    {
        *text = text.replace(turn.answer.text.trim(), "[the answer]");
    }
    *text = guardrails::apply(&state.agent.output_guardrails, std::mem::take(text))
        .unwrap_or_else(|_| WITHHELD.into());
}

/// Makes the outcome of an effect that may have been shown a held answer fit to log.
pub(crate) fn screen(state: &State, id: EffectId, outcome: &mut Outcome) {
    match outcome {
        Outcome::ModelFailed(failed) => scrub(state, &mut failed.error),
        Outcome::HookAnswered(answer) => {
            let work = state.pending().remove(&id).map(|effect| effect.work);
            let Some(Work::Decide { request, .. }) = work else { return };
            match (request.point(), &state.turn) {
                (HookPoint::Completion, Some(turn)) => {
                    answer.held = comment(state, turn, &answer.reason) != answer.reason
                }
                (HookPoint::Output | HookPoint::Summary, _) => scrub(state, &mut answer.reason),
                _ => return,
            }
            scrub(state, &mut answer.error);
        }
        _ => {}
    }
}

/// A notice for the model, which clients see too unless it `is_held`.
pub(crate) fn tell(topic: &str, text: String, is_held: bool) -> Kind {
    if is_held { notice(&format!("{HELD_TOPIC}{topic}"), text) } else { notice(topic, text) }
}

/// How often [`tell`] has been used in this turn.
pub(crate) fn times_told(turn: &Turn, topic: &str) -> i32 {
    turn.notices(topic) + turn.notices(&format!("{HELD_TOPIC}{topic}"))
}
