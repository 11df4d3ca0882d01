//! Moves a turn to one of the agent's fallback models during an outage, and back again.
//!
//! The move is a `ModelChanged`, so it opens a context epoch, and the window and prices are the new
//! model's. It lasts until the turn ends, at most.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{ModelChangeReason, ModelChanged, ModelSettings, StopReason};

use super::context::size;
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
    let changed =
        ModelChanged { model: Some(model.clone()), reason: reason.into(), ..Default::default() };
    Some(vec![Kind::ModelChanged(changed)])
}

/// Where `events` would stop the turn because a fallback cannot take the request, gives up that
/// fallback instead.
pub(super) fn instead_of_stopping(turn: &Turn, events: Events) -> Events {
    match &events[..] {
        [Kind::TurnStopping(stopping)]
            if turn.fallback.is_some()
                && turn.author.is_none()
                && matches!(
                    stopping.stop_reason(),
                    StopReason::ModelError | StopReason::ContextOverflow
                ) =>
        {
            vec![Kind::ModelChanged(ModelChanged {
                model: Some(turn.own_model.clone()),
                reason: ModelChangeReason::Return.into(),
                error: stopping.error.clone(),
            })]
        }
        _ => events,
    }
}

/// The other models for a side call that began with `model`, and reads the conversation up to the
/// event `through`. One that was given a model of its own, such as a grader, has none.
pub(super) fn for_side_call(
    state: &State,
    model: &ModelSettings,
    through: i64,
) -> Vec<ModelSettings> {
    let own = state.turn.as_ref().map_or(&state.lineage.last_model, |turn| &turn.own_model);
    let mut models = Vec::from_iter([own].into_iter().chain(&state.agent.fallback_models).cloned());
    if !models.iter().any(|it| it.name == model.name) {
        return Vec::new();
    }
    // A summary of what fits a smaller window would still replace the whole.
    let tokens: i64 =
        state.conversation.through(through).iter().map(|it| size::of_message(it)).sum();
    let needed = size::input_budget(model).min(tokens * 4 / 3);
    models.retain_mut(|other| {
        state.lineage.known_models.fill(other);
        other.name != model.name && size::input_budget(other) >= needed
    });
    models
}
