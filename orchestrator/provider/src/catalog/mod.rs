//! The catalog of models: each one's window, output limit, prices and abilities.
//!
//! Each fact comes from the first of these that has it: the config file (`overrides`), the model's
//! own provider (`discovery`), and the built-in `table`. A lookup never fails. What nothing knows is
//! left unset.

mod answers;
mod cache;
mod discovery;
mod names;
mod overrides;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use berth_api::v1::{FactSource, ModelDescription, ModelFacts, Prices};

use self::answers::Answer;
use self::cache::Cache;
pub(crate) use self::discovery::Server;
pub use self::overrides::{InvalidModel, ModelConfig};
use crate::{Providers, settings};

/// How long a lookup may wait for the model's provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Use what it has said before, if anything.
    Never,
    /// A few seconds.
    Briefly,
    /// The model is about to be called. Ollama knows a model's window only once it has loaded the
    /// model, so have it do that now.
    ForLoading,
}

#[derive(Default)]
pub(crate) struct Catalog {
    overrides: BTreeMap<String, ModelConfig>,
    answers: Cache,
}

impl Providers {
    /// Adds the config file's `models` tables to the catalog.
    pub fn with_models(
        mut self,
        models: BTreeMap<String, ModelConfig>,
    ) -> Result<Self, InvalidModel> {
        for (name, config) in &models {
            config.check(name, &self)?;
        }
        self.catalog.overrides = models;
        Ok(self)
    }

    /// What is known of `PROVIDER/MODEL`.
    pub async fn describe(&self, name: &str, wait: Wait) -> ModelDescription {
        let (provider, model) = settings::split_name(name);
        let config = self.catalog.overrides.get(name);
        let Some(server) = self.server(provider) else {
            return combine(name, config, provider, Answer::default());
        };
        let ask = server.ask(model, wait);
        let answer = self.catalog.answers.get(name, wait, ask).await;
        combine(name, config, server.vendor(), answer)
    }
}

/// `vendor` is the one whose prices the provider charges.
fn combine(
    name: &str,
    config: Option<&ModelConfig>,
    vendor: &str,
    answer: Answer,
) -> ModelDescription {
    let model = settings::split_name(name).1;
    let listed = match config.and_then(ModelConfig::same_as) {
        Some(other) => table::find(vendor, other),
        // Whatever it is called, a copy on one's own server has neither a hosted price nor a hosted
        // window.
        None if answer.is_self_hosted || vendor == "ollama" => None,
        None => table::find(vendor, model),
    };
    let (listed_source, listed) = listed.unwrap_or_default();

    let mut answered = answer.facts;
    // A provider's listing has no long-context prices, so prefer the table's if they agree otherwise.
    let usual = |prices: Option<Prices>| prices.map(|it| (it.input, it.output));
    if usual(answered.prices) == usual(listed.prices) {
        answered.prices = None;
    }
    let configured = config.map(ModelConfig::facts).unwrap_or_default();
    let mut layers = Layers {
        layers: [
            (FactSource::Config, configured),
            (FactSource::Provider, answered),
            (listed_source, listed),
        ],
        sources: BTreeMap::new(),
    };
    let facts = ModelFacts {
        context_window: layers.first("context_window", |it| it.context_window),
        max_output_tokens: layers.first("max_output_tokens", |it| it.max_output_tokens),
        prices: layers.first("prices", |it| it.prices),
        accepts_images: layers.first("accepts_images", |it| it.accepts_images),
        accepts_pdfs: layers.first("accepts_pdfs", |it| it.accepts_pdfs),
        accepts_tools: layers.first("accepts_tools", |it| it.accepts_tools),
        accepts_tool_history: layers.first("accepts_tool_history", |it| it.accepts_tool_history),
        enforce_window: configured.enforce_window || answered.enforce_window,
    };
    ModelDescription {
        name: name.into(),
        facts: Some(facts),
        sources: layers.sources,
        table_date: table::date().into(),
    }
}

struct Layers {
    layers: [(FactSource, ModelFacts); 3],
    sources: BTreeMap<String, i32>,
}

impl Layers {
    /// Takes a fact from the first layer that has it, and notes which that was.
    fn first<T>(&mut self, field: &str, get: fn(&ModelFacts) -> Option<T>) -> Option<T> {
        let (source, value) =
            self.layers.iter().find_map(|(source, facts)| Some((*source, get(facts)?)))?;
        self.sources.insert(field.into(), source.into());
        Some(value)
    }
}
