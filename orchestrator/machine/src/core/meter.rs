//! Reads from a log which model used which tokens, for usage reports.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, Usage};

use super::{State, Time};

/// Follows a session's events in order. The default starts at the first event.
#[derive(Default)]
pub struct Meter {
    /// The model of the open context, which the turn's calls go to.
    model: String,
    /// The models of the side calls in flight, by the event that started each.
    side_models: BTreeMap<i64, String>,
}

/// What one model call used. Each is in the log of the session that made it, and no other.
#[derive(Clone, Debug, PartialEq)]
pub struct Spend {
    pub time: Time,
    pub model: String,
    pub usage: Usage,
}

impl Meter {
    /// A meter for the events that follow `state`.
    pub fn after(state: &State) -> Self {
        let side_models = state.session.side_calls.models();
        Self {
            model: state.lineage.context.model_name.clone(),
            side_models: side_models.map(|(id, model)| (id.0, model.name.clone())).collect(),
        }
    }

    pub fn read(&mut self, event: &Event) -> Option<Spend> {
        let (model, usage) = match event.kind.as_ref()? {
            Kind::ContextOpened(opened) => {
                self.model.clone_from(&opened.model_name);
                return None;
            }
            Kind::SideCallStarted(started) => {
                self.side_models.insert(event.sequence, started.model.as_ref()?.name.clone());
                return None;
            }
            Kind::ModelCallFinished(reply) => (self.model.clone(), reply.usage?),
            Kind::ModelCallFailed(failed) => (self.model.clone(), failed.usage?),
            Kind::SideCallFinished(finished) => {
                (self.side_models.remove(&finished.start_sequence)?, finished.usage?)
            }
            _ => return None,
        };
        let time = event.time.unwrap_or_default().into();
        (usage != Usage::default()).then_some(Spend { time, model, usage })
    }
}
