//! Context epochs.
//!
//! The model, system prompt and tools are logged, and stay fixed for an epoch. Each request
//! therefore starts with the previous one, which prompt caches and signed reasoning depend on.

mod preview;
pub mod size;
mod system_prompt;

use berth_api::v1::ContextOpened;
use berth_api::v1::event::Kind;

use super::{Events, State, Turn};

/// Opens an epoch if the next step needs a different model, system prompt or set of tools.
pub(super) fn open(state: &State, turn: &Turn) -> Option<Events> {
    if turn.context_is_current {
        return None;
    }
    let wanted = ContextOpened {
        model_name: turn.model.name.clone(),
        system_prompt: system_prompt::build(state, turn),
        tools: turn.catalog(state).definitions(),
    };
    (wanted != *state.lineage.context).then(|| vec![Kind::ContextOpened(wanted)])
}
