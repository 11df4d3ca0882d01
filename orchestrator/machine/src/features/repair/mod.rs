//! Repairs a request that the provider rejects, so that no history can wedge a session.
//!
//! What the rejection names is left out first. After that come [`guesses`], from the least
//! loss to the most, each in place of the one before. Every repair is on trial: it lasts if the
//! provider then accepts the request, and is undone if the turn ends first. So an error that has
//! nothing to do with the history costs none of it.
//!
//! A refused turn is taken out as it ends, since the refusals would otherwise go on.

mod guesses;
mod parts;
#[cfg(test)]
mod tests;
mod tools;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    MessagePart, ModelChangeReason, ModelFailure, ModelStop, RejectionCause, Repair,
    RequestRejection, RequestRepaired, SideCallPurpose, StopReason,
};

use self::tools::RepairedTools;
use super::compaction::{self, Extent};
use crate::core::slots::slot;
use crate::core::tools::Tool;
use crate::core::turn::stop;
use crate::core::{Boundary, EffectId, Entry, Feature, Ruling, State, Turn};
use crate::projection::BERTH;

/// The most repairs of each sort between one accepted request and the next.
const MAX_NAMED: usize = 32;
const MAX_GUESSES: usize = 64;
const REFUSED: &str = "[A request and the work on it were refused, and are left out here. Any \
    changes that the work made to files remain.]";
const REFUSED_SUMMARY: &str = "[Earlier messages are left out, since their summary was refused.]";

pub(crate) struct Repairs;

/// The effort to have a request accepted. It starts again with each reply.
#[derive(Clone, Debug, Default, PartialEq)]
struct Trial {
    due: Due,
    /// The latest rejection, and its error.
    rejection: RequestRejection,
    error: String,
    named: usize,
    guessed: Vec<RequestRepaired>,
    /// How the latest attempt at a summary for a repair ended.
    summary_failure: ModelFailure,
    /// The repairs of tools from before the trial.
    tools: RepairedTools,
}
slot!(Trial, Turn);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Due {
    #[default]
    Request,
    Repair,
    Summary(Extent),
    /// Another model has taken over, and its reply would say nothing about the repairs.
    Undo,
}

/// The refused turns that are still in the conversation.
#[derive(Clone, Debug, Default, PartialEq)]
struct Refused(Vec<i32>);
slot!(Refused, Conversation);

/// The conversation's summary.
#[derive(Clone, Debug, Default, PartialEq)]
struct Summary {
    /// The turn during which it was adopted.
    turn: Option<i32>,
    /// Whether it tells of a refused turn, and no turn has been completed since.
    is_suspect: bool,
    /// Whether a second turn was refused while it was suspect.
    must_go: bool,
}
slot!(Summary, Conversation);

impl Feature for Repairs {
    fn apply(&self, state: &mut State, Entry { kind, id, .. }: Entry) {
        let awaits_summary = |state: &State| matches!(state.get::<Trial>().due, Due::Summary(_));
        if matches!(kind, Kind::ContextCompacted(compacted) if compacted.error.is_empty()) {
            state.get_mut::<Summary>().turn = state.turn.as_ref().map(|turn| turn.number);
        }
        match kind {
            Kind::ModelCallFailed(failed) if failed.failure() == ModelFailure::Rejected => {
                let trial = state.get_mut::<Trial>();
                trial.due = Due::Repair;
                trial.rejection = failed.rejection.clone().unwrap_or_default();
                trial.error.clone_from(&failed.error);
            }
            // An interrupt may come before the provider has read the request.
            Kind::ModelCallFinished(reply) if reply.stop() != ModelStop::Interrupted => {
                if state.conversation.is_on_trial() {
                    state.conversation.keep_trial();
                    *state.get_mut() = Trial::default();
                }
                if reply.stop() == ModelStop::Refusal {
                    note_refusal(state);
                }
            }
            Kind::TurnStopping(stopping) if stopping.stop_reason() == StopReason::Refusal => {
                note_refusal(state)
            }
            Kind::TurnEnded(result) if result.success => {
                state.get_mut::<Summary>().is_suspect = false
            }
            Kind::ModelChanged(changed) if changed.reason() != ModelChangeReason::Unspecified => {
                let is_on_trial = state.conversation.is_on_trial();
                state.get_mut::<Trial>().due = if is_on_trial { Due::Undo } else { Due::Request };
            }
            Kind::RequestRepaired(repaired) => record(state, repaired, id),
            Kind::SideCallFinished(finished) if awaits_summary(state) => {
                let summary = state.session.side_calls.effect_id(SideCallPurpose::Summary);
                if summary == Some(EffectId(finished.start_sequence)) {
                    state.get_mut::<Trial>().summary_failure = finished.failure();
                }
            }
            Kind::ContextCompacted(compacted) if awaits_summary(state) => {
                let trial = state.get_mut::<Trial>();
                trial.due = if compacted.error.is_empty() { Due::Request } else { Due::Repair };
                // What it named was in another version of the conversation.
                trial.rejection.parts.clear();
            }
            _ => {}
        }
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        match (at, state.get::<Trial>().due) {
            (Boundary::BeforeModelCall, Due::Repair) => next_repair(state, turn),
            (Boundary::BeforeModelCall, Due::Undo) => {
                Ruling::Emit(vec![Kind::RequestRepaired(undo())])
            }
            (Boundary::BeforeModelCall, Due::Summary(extent)) => {
                compaction::summarise(state, turn, extent)
                    .unwrap_or_else(|| next_guess(state, turn))
            }
            (Boundary::BeforeTurnEnds, _) => {
                last_repair(state).map(|repaired| vec![Kind::RequestRepaired(repaired)]).into()
            }
            _ => Ruling::Pass,
        }
    }

    fn restrict_tools(&self, state: &State, turn: &Turn, tools: &mut Vec<Tool>) {
        state.get::<RepairedTools>().restrict(&turn.model.name, tools);
    }
}

fn note_refusal(state: &mut State) {
    let turn = state.lineage.turns;
    let Refused(turns) = state.get_mut();
    if !turns.contains(&turn) {
        turns.push(turn);
    }
}

fn record(state: &mut State, repaired: &RequestRepaired, id: EffectId) {
    if repaired.undoes_earlier {
        state.conversation.undo_trial();
        *state.get_mut() = state.get::<Trial>().tools.clone();
    }
    state.refresh_tools();
    match repaired.repair() {
        Repair::Undone => {
            *state.get_mut() = Trial::default();
            return;
        }
        Repair::RefusedTurn => {
            *state.get_mut() = Refused::default();
            let summary = state.get_mut::<Summary>();
            summary.must_go = summary.is_suspect && !repaired.turns.is_empty();
            summary.is_suspect = summary.turn.is_some_and(|turn| repaired.turns.contains(&turn));
        }
        repair => {
            if !state.conversation.is_on_trial() {
                state.conversation.begin_trial();
                state.get_mut::<Trial>().tools = state.get::<RepairedTools>().clone();
            }
            let trial = state.get_mut::<Trial>();
            trial.due = match repair {
                Repair::Summary => Due::Summary(Extent::Older),
                Repair::FullSummary => Due::Summary(Extent::All),
                _ => Due::Request,
            };
            if repair == Repair::Named {
                trial.named += 1;
            } else {
                trial.guessed.push(RequestRepaired { undoes_earlier: false, ..repaired.clone() });
            }
        }
    }
    let (model, turn) = (state.model().name.clone(), state.lineage.turns);
    state.get_mut::<RepairedTools>().add(&model, &repaired.tools);
    state.conversation.rewrite(id, |messages| parts::apply(repaired, messages, turn, id));
}

fn next_repair(state: &State, turn: &Turn) -> Ruling {
    let Trial { rejection, named, .. } = state.get();
    // A filter objects to the turn, unless it also refused the last one, which is gone by now.
    if rejection.cause() == RejectionCause::ContentFilter
        && state.lineage.last_stop_reason != StopReason::Refusal
    {
        return give_up(state);
    }
    match tools::named(state, turn, &rejection.tools).or_else(|| parts::named(state, rejection)) {
        Some(repaired) if *named < MAX_NAMED => Ruling::Emit(vec![Kind::RequestRepaired(repaired)]),
        _ => next_guess(state, turn),
    }
}

fn next_guess(state: &State, turn: &Turn) -> Ruling {
    let Trial { rejection, guessed, summary_failure, .. } = state.get();
    let all = guesses::in_order(state, turn, rejection.cause(), *summary_failure);
    match all.into_iter().find(|guess| !guessed.contains(guess)) {
        Some(guess) if guessed.len() < MAX_GUESSES => {
            let undoes_earlier = state.conversation.is_on_trial();
            Ruling::Emit(vec![Kind::RequestRepaired(RequestRepaired { undoes_earlier, ..guess })])
        }
        _ => give_up(state),
    }
}

fn give_up(state: &State) -> Ruling {
    let Trial { rejection, error, .. } = state.get();
    let reason = match rejection.cause() {
        RejectionCause::ContentFilter => StopReason::Refusal,
        cause if guesses::may_be_overflow(state, cause) => StopReason::ContextOverflow,
        _ => StopReason::ModelError,
    };
    Ruling::Emit(vec![stop(reason, error)])
}

/// What must be logged before the turn ends, so that a fork or a rewind to its end has it.
fn last_repair(state: &State) -> Option<RequestRepaired> {
    if state.conversation.is_on_trial() {
        return Some(undo());
    }
    let Refused(turns) = state.get();
    if turns.is_empty() {
        return state.get::<Summary>().must_go.then(|| without_summary(state));
    }
    Some(RequestRepaired {
        turns: turns.clone(),
        notice: REFUSED.into(),
        ..event(Repair::RefusedTurn, "the refused turn is left out of later requests")
    })
}

/// The summary also held the reminders, such as the project's instructions, so those are given anew.
fn without_summary(state: &State) -> RequestRepaired {
    let reminders = state.reminders().into_iter().map(|reminder| format!("\n\n[{reminder}]"));
    RequestRepaired {
        parts: vec![MessagePart { author: BERTH.into(), ..Default::default() }],
        note: format!("{REFUSED_SUMMARY}{}", String::from_iter(reminders)),
        ..event(Repair::RefusedTurn, "the summary of an earlier refused turn is left out")
    }
}

fn undo() -> RequestRepaired {
    let description = "no repair led to a reply, so nothing is left out";
    RequestRepaired { undoes_earlier: true, ..event(Repair::Undone, description) }
}

fn event(repair: Repair, description: impl Into<String>) -> RequestRepaired {
    RequestRepaired { repair: repair.into(), description: description.into(), ..Default::default() }
}

/// Such as "1 tool" or "2 tools".
fn counted(count: usize, one: &str, several: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { several })
}
