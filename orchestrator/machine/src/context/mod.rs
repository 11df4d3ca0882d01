//! Context epochs. The model, system prompt and tools are logged and stay fixed for an epoch, so
//! that each request starts with the one before: prompt caches and signed reasoning need that.

pub mod layers;
mod preview;
pub mod size;
pub mod sources;

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{ContextOpened, RewindScope};

use crate::seams::{self, Ruling};
use crate::turn::Turn;
use crate::{EffectId, State, usage};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Context {
    pub opened: Arc<ContextOpened>,
    /// The event that began the epoch.
    pub sequence: i64,
    /// The provider's count of the last request and its reply, less our estimate of its messages.
    correction: Option<i64>,
}

impl Context {
    /// `estimate` is that of the conversation after the event.
    pub fn apply(&mut self, kind: &Kind, id: EffectId, estimate: i64) {
        match kind {
            Kind::ContextOpened(opened) => self.opened = Arc::new(opened.clone()),
            Kind::ResultsPruned(_) => {}
            Kind::ContextCompacted(compacted) if compacted.error.is_empty() => {}
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {}
            Kind::ModelCallFinished(reply) => {
                let counted = usage::tokens(reply.usage.unwrap_or_default());
                return self.correction = (counted > 0).then(|| counted - estimate);
            }
            _ => return,
        }
        (self.sequence, self.correction) = (id.0, None);
    }
}

/// Opens an epoch when the next step needs another model, prompt or set of tools than the last.
pub fn open(state: &State, turn: &Turn) -> Ruling {
    if turn.context_is_current {
        return Ruling::Pass;
    }
    let sections: Vec<String> =
        seams::PROMPT.iter().filter_map(|section| section(state, turn)).collect();
    let wanted = ContextOpened {
        model_name: turn.model.name.clone(),
        system_prompt: sections.join("\n\n"),
        tools: turn.catalog.definitions(),
    };
    if wanted == *state.context.opened {
        Ruling::Pass
    } else {
        Ruling::Emit(vec![Kind::ContextOpened(wanted)])
    }
}
