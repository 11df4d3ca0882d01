//! How much of a tool result the model is given.

use berth_api::v1::Role;

use super::OpenCall;
use crate::core::context::size;
use crate::core::{State, limits};

/// A cell can process more than the model could read.
pub const MAX_NESTED_RESULT_CHARACTERS: usize = 500_000;
const MIN_RESULT_CHARACTERS: usize = 500;

pub(super) fn max_characters(state: &State, open: &OpenCall) -> usize {
    if open.parent.is_some() {
        return MAX_NESTED_RESULT_CHARACTERS;
    }
    let usual = limits::result_characters(state);
    let (share, results) = share_of_step(state);
    let tool = state.turn.as_ref().and_then(|turn| turn.catalog(state).get(&open.call.name));
    if tool.is_some_and(|tool| tool.needs_full_result) {
        share
    } else if results == 1 {
        usual
    } else {
        share.min(usual)
    }
}

/// One step's results may use half the input budget, or they would be pruned before the model saw
/// them. Returns the next result's share in characters, and how many results the step has in all.
fn share_of_step(state: &State) -> (usize, usize) {
    let messages = state.conversation.messages().iter().rev();
    let results = messages.take_while(|message| message.role() != Role::Assistant);
    let (count, used) = results
        .filter(|message| message.role() == Role::Tool)
        .fold((0, 0), |(count, used), message| (count + 1, used + size::of_message(message)));
    let open = state.turn.iter().flat_map(|turn| &turn.calls.open);
    let open = open.filter(|open| open.parent.is_none()).count().max(1);
    let tokens_left = (size::input_budget(state.model()) / 2 - used).max(0);
    let characters_left = tokens_left as usize * size::BYTES_PER_TOKEN;
    ((characters_left / open).max(MIN_RESULT_CHARACTERS), count + open)
}
