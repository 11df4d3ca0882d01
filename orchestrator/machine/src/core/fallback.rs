//! Moves a turn to one of the agent's fallback models during an outage, and back again.
//!
//! The move is a `ModelChanged`, so it opens a context epoch, and the window and prices are the new
//! model's. It lasts until the turn ends, at most.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{ModelChangeReason, ModelChanged, ModelSettings, StopReason};

use super::turn::stop;
use super::{Events, State, Time, Turn};

/// How long a fallback that works is kept before the turn's own model is tried again.
const RETURN_AFTER: Duration = Duration::from_secs(5 * 60);

/// The fallback model that a turn is using.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Fallback {
    pub model: ModelSettings,
    since: Time,
}

impl Fallback {
    /// The fallback after a change of model. Any other change ends it.
    pub fn after(changed: &ModelChanged, since: Time) -> Option<Self> {
        let model = changed.model.clone()?;
        (changed.reason() == ModelChangeReason::Fallback).then_some(Self { model, since })
    }
}

/// Before a model call: changes the model if another should take it, or stops the turn if none can.
pub(super) fn choose_model(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    // Another author's model was chosen for that author.
    let (own, fallbacks) = match turn.author {
        Some(_) => (&turn.model, &[][..]),
        None => (&turn.own_model, &state.agent.fallback_models[..]),
    };
    let is_stale = |fallback: &Fallback| now >= fallback.since + RETURN_AFTER;
    let model = if turn.attempts.is_empty() && turn.fallback.as_ref().is_some_and(is_stale) {
        own
    } else if let Some((model, _)) = turn.attempts.next(&turn.model, own, fallbacks) {
        model
    } else {
        return Some(vec![stop(StopReason::ModelError, turn.attempts.errors(&own.name))]);
    };
    if model.name == turn.model.name {
        return None;
    }
    let reason = if model.name == own.name {
        ModelChangeReason::Return
    } else {
        ModelChangeReason::Fallback
    };
    let changed = ModelChanged { model: Some(model.clone()), reason: reason.into() };
    Some(vec![Kind::ModelChanged(changed)])
}

/// The fallbacks for a side call that began with `model`. One that was given a model of its own,
/// such as a grader, has none.
pub(super) fn for_side_call<'a>(state: &'a State, model: &ModelSettings) -> &'a [ModelSettings] {
    let own = state.turn.as_ref().map_or(&state.lineage.last_model, |turn| &turn.own_model);
    let fallbacks = &state.agent.fallback_models;
    let is_the_agents = [own].into_iter().chain(fallbacks).any(|it| it.name == model.name);
    if is_the_agents { fallbacks } else { &[] }
}
