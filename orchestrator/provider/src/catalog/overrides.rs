//! The config file's `[models."PROVIDER/MODEL"]` tables.

use berth_api::v1::{FactSource, LongContextPrices, ModelFacts, ModelSettings, Prices};
use serde::Deserialize;

use super::table;
use crate::settings::split_name;
use crate::{InvalidSetting, Providers};

/// What the operator says of one model.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelConfig {
    /// Its name in the built-in table, where the provider calls it something else.
    same_as: Option<String>,
    context_window: Option<i32>,
    max_output_tokens: Option<i32>,
    accepts_images: Option<bool>,
    accepts_pdfs: Option<bool>,
    accepts_tools: Option<bool>,
    accepts_tool_history: Option<bool>,
    prices: Option<PricesConfig>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct PricesConfig {
    input: f64,
    output: f64,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
    long_context: Option<LongContextConfig>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct LongContextConfig {
    above_tokens: i32,
    input: f64,
    output: f64,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
}

/// A `models` table that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum InvalidModel {
    #[error("models.{0:?}.{1}")]
    Setting(String, InvalidSetting),
    #[error("models.{0:?}.same_as: the built-in table has no model {1:?}")]
    NotListed(String, String),
}

impl ModelConfig {
    pub(super) fn same_as(&self) -> Option<&str> {
        self.same_as.as_deref()
    }

    pub(super) fn facts(&self) -> ModelFacts {
        ModelFacts {
            context_window: self.context_window,
            max_output_tokens: self.max_output_tokens,
            prices: self.prices.map(Prices::from),
            accepts_images: self.accepts_images,
            accepts_pdfs: self.accepts_pdfs,
            accepts_tools: self.accepts_tools,
            accepts_tool_history: self.accepts_tool_history,
            enforce_window: self.context_window.is_some(),
        }
    }

    pub(super) fn check(&self, name: &str, providers: &Providers) -> Result<(), InvalidModel> {
        let ModelFacts { context_window, max_output_tokens, prices, .. } = self.facts();
        let settings = ModelSettings {
            name: name.into(),
            context_window,
            max_output_tokens,
            prices,
            ..Default::default()
        };
        providers.check(&settings).map_err(|error| InvalidModel::Setting(name.into(), error))?;

        let Some(other) = self.same_as() else { return Ok(()) };
        let server = providers.server(split_name(name).0);
        match table::find(server.as_ref().map_or("", |server| server.vendor()), other) {
            Some((FactSource::Table, _)) => Ok(()),
            _ => Err(InvalidModel::NotListed(name.into(), other.into())),
        }
    }
}

impl From<PricesConfig> for Prices {
    fn from(config: PricesConfig) -> Self {
        let PricesConfig { input, output, cache_read, cache_write, long_context } = config;
        Self { input, output, cache_read, cache_write, long_context: long_context.map(Into::into) }
    }
}

impl From<LongContextConfig> for LongContextPrices {
    fn from(config: LongContextConfig) -> Self {
        let LongContextConfig { above_tokens, input, output, cache_read, cache_write } = config;
        Self { above_tokens, input, output, cache_read, cache_write }
    }
}
