//! What the session knows of its models: windows, output limits, prices and abilities.
//!
//! The shell looks models up before the session takes a command that may use them, and what it finds
//! is logged. So a newer catalog changes later turns, and never the meaning of an old log. These
//! facts go in `ModelSettings.facts`, apart from what a client chose, which always wins.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::v1::event::Kind;
use berth_api::v1::{Delivery, ModelFacts, ModelSettings, ModelsDescribed, TurnOptions};

use super::{Events, State, inbox, settings};
use crate::command::Command;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KnownModels(BTreeMap<String, ModelFacts>);

impl KnownModels {
    /// Replaces the model's facts with those that were last logged under its name.
    pub fn fill(&self, model: &mut ModelSettings) {
        model.facts = self.0.get(&model.name).copied();
    }

    /// A side call keeps the facts that it started with.
    pub(super) fn annotate(&self, kind: &mut Kind) {
        if let Kind::SideCallStarted(started) = kind
            && let Some(model) = &mut started.model
        {
            self.fill(model);
        }
    }
}

/// Runs after the core has applied an event, since any event may have changed the turn's model.
pub(super) fn apply(state: &mut State, kind: &Kind) {
    let known = &mut state.lineage.known_models;
    if let Kind::ModelsDescribed(described) = kind {
        known.0.extend(described.models.clone());
    }
    known.fill(&mut state.lineage.last_model);
    if let Some(turn) = &mut state.turn {
        known.fill(&mut turn.model);
        known.fill(&mut turn.own_model);
        if let Some(fallback) = &mut turn.fallback {
            known.fill(&mut fallback.model);
        }
    }
}

/// Logs those of the facts that are news.
pub(super) fn described(state: &State, mut models: BTreeMap<String, ModelFacts>) -> Events {
    models.retain(|name, facts| {
        let known = state.lineage.known_models.0.get(name).copied().unwrap_or_default();
        // The provider may be down. Its last word is better than a guess.
        if facts.context_window.is_none() {
            facts.context_window = known.context_window;
            facts.enforce_window = known.enforce_window;
        }
        facts.max_output_tokens = facts.max_output_tokens.or(known.max_output_tokens);
        facts.prices = facts.prices.or(known.prices);
        facts.accepts_images = facts.accepts_images.or(known.accepts_images);
        facts.accepts_pdfs = facts.accepts_pdfs.or(known.accepts_pdfs);
        facts.accepts_tools = facts.accepts_tools.or(known.accepts_tools);
        facts.accepts_tool_history = facts.accepts_tool_history.or(known.accepts_tool_history);
        *facts != known
    });
    if models.is_empty() || state.session.closed.is_some() {
        return Vec::new();
    }
    vec![Kind::ModelsDescribed(ModelsDescribed { models })]
}

/// Every model that a turn on `model` may call, with its facts.
pub(super) fn of_turn(
    state: &State,
    model: &ModelSettings,
    options: &TurnOptions,
) -> Vec<ModelSettings> {
    let mut chosen = vec![ModelSettings::default()];
    chosen.extend(state.agent.fallback_models.iter().cloned());
    for feature in state.features() {
        feature.other_models(state, options, &mut chosen);
    }
    let resolve = |chosen| {
        let mut model = settings::instead(Some(chosen), model);
        state.lineage.known_models.fill(&mut model);
        model
    };
    chosen.into_iter().map(resolve).collect()
}

impl State {
    /// The models to look up before these commands are taken.
    pub fn models_to_describe<'a>(
        &self,
        commands: impl IntoIterator<Item = &'a Command>,
    ) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        let names_of = |model: Option<&ModelSettings>, options: Option<&TurnOptions>| {
            let models = of_turn(
                self,
                model.unwrap_or(&ModelSettings::default()),
                options.unwrap_or(&TurnOptions::default()),
            );
            models.into_iter().map(|model| model.name)
        };
        // Work that has begun keeps its facts. It has none if an older release began it.
        if let Some(turn) = &self.turn {
            names.extend(names_of(Some(&turn.own_model), Some(&turn.options)));
        }
        for message in self.session.queue.iter() {
            names.extend(names_of(message.model.as_ref(), message.options.as_ref()));
        }
        names.retain(|name| !self.lineage.known_models.0.contains_key(name));
        // A provider that is failing may not have answered the turn's first lookup either.
        if let Some(turn) = &self.turn
            && turn.attempts.due(&turn.model.name).is_some()
        {
            names.insert(turn.model.name.clone());
        }

        for command in commands {
            names.extend(match command {
                Command::Send(send) if send.message.delivery() != Delivery::Steer => {
                    names_of(Some(&inbox::model_of(self, send)), send.message.options.as_ref())
                }
                Command::SetModel(changed) => names_of(changed.model.as_ref(), None),
                Command::Compact(_) => names_of(Some(self.model()), None),
                _ => continue,
            });
        }
        names.remove("");
        names
    }
}
