//! A client's changes to the session's title, labels, tools and budget.
//!
//! They are settings rather than conversation, so a rewind keeps them. A fork has those that were
//! logged before the moment that it copies.

use berth_api::v1::event::Kind;
use berth_api::v1::{SessionLabels, SessionUpdated};

use super::derived::Derived;
use super::{Entry, Events, State};
use crate::command::{Rejection, UpdateSession};

pub const MAX_LABELS: usize = 64;

/// Logs what differs from the session, if anything does.
pub(super) fn handle(state: &State, update: UpdateSession) -> Result<Events, Rejection> {
    let current = &state.created;
    let mut labels = current.labels.clone();
    labels.retain(|name, _| !update.remove_labels.contains(name));
    labels.extend(update.labels);
    if labels.len() > MAX_LABELS {
        return Err(Rejection::TooManyLabels);
    }
    let updated = SessionUpdated {
        title: update.title.filter(|title| *title != current.title),
        labels: (labels != current.labels).then_some(SessionLabels { labels }),
        agent: update.agent.filter(|agent| *agent != state.agent),
        budget: update.budget.filter(|budget| Some(*budget) != current.budget),
        budget_removed: update.remove_budget && current.budget.is_some(),
    };
    // A turn's open calls were made, and perhaps approved, under the tools that it began with.
    if updated.agent.is_some() && state.has_turns_to_run() {
        return Err(Rejection::Busy);
    }
    let is_news = updated != SessionUpdated::default();
    Ok(Vec::from_iter(is_news.then_some(Kind::SessionUpdated(updated))))
}

/// The next turn finds that its tools differ from the last request's, and opens a context epoch.
pub(super) fn apply(state: &mut State, updated: &SessionUpdated, entry: Entry) {
    state.session.update_time = entry.time;
    if let Some(title) = &updated.title {
        state.created.title.clone_from(title);
    }
    if let Some(all) = &updated.labels {
        state.created.labels.clone_from(&all.labels);
    }
    if let Some(agent) = &updated.agent {
        state.agent = agent.clone();
        state.compiled = Derived::default();
        state.lineage.agent_sequence = entry.event.sequence;
    }
    if updated.budget.is_some() || updated.budget_removed {
        state.created.budget = updated.budget;
    }
}
