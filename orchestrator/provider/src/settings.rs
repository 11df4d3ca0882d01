//! Validates a client's model settings, and reads those that default to the catalog's facts.

use berth_api::v1::{ModelSettings, Prices};
use serde_json::{Map, Value};

const MAX_NAME_BYTES: usize = 512;
const MAX_EFFORT_BYTES: usize = 32;
const MAX_EXTRA_BYTES: usize = 64 << 10;
const MAX_PRICE: f64 = 1e12;

/// Fields that carry the conversation, or change the shape of the reply.
const RESERVED_FIELDS: [&str; 11] = [
    "background",
    "conversation",
    "input",
    "instructions",
    "messages",
    "model",
    "n",
    "previous_response_id",
    "stream",
    "system",
    "tools",
];

/// A field of `ModelSettings` that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct InvalidSetting {
    pub field: &'static str,
    pub problem: SettingProblem,
}

#[derive(Debug, thiserror::Error)]
pub enum SettingProblem {
    #[error("has {bytes} bytes, and the limit is {limit}")]
    TooLong { bytes: usize, limit: usize },
    #[error("must be at least 1, not {0}")]
    NotPositive(i32),
    #[error("must be from 0 to {limit}, not {value}")]
    OutOfRange { value: f64, limit: f64 },
    #[error(
        "{name:?} must be PROVIDER/MODEL, where PROVIDER is one of {}; the server's config file \
         can name more",
        .providers.join(", ")
    )]
    UnknownProvider { name: String, providers: Vec<String> },
    #[error("must be a JSON object: {0}")]
    NotAnObject(serde_json::Error),
    #[error("must not set `{0}`, which Berth controls; remove it")]
    ReservedField(&'static str),
}

/// The provider and the model. The model's own name may have slashes.
pub(crate) fn split_name(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or_default()
}

pub(crate) fn check(settings: &ModelSettings, providers: &[&str]) -> Result<(), InvalidSetting> {
    let field = |field, result: Result<(), SettingProblem>| {
        result.map_err(|problem| InvalidSetting { field, problem })
    };
    field("name", check_name(&settings.name, providers))?;
    field("max_output_tokens", positive(settings.max_output_tokens))?;
    field("context_window", positive(settings.context_window))?;
    field("temperature", up_to(2.0, settings.temperature))?;
    field("top_p", up_to(1.0, settings.top_p))?;
    field("prices", settings.prices.map_or(Ok(()), check_prices))?;
    let long_context = settings.prices.and_then(|prices| prices.long_context);
    field("prices.long_context.above_tokens", positive(long_context.map(|it| it.above_tokens)))?;
    field("reasoning_effort", no_longer_than(MAX_EFFORT_BYTES, &settings.reasoning_effort))?;
    field("extra_json", extra_fields(settings).map(drop))
}

pub(crate) fn extra_fields(settings: &ModelSettings) -> Result<Map<String, Value>, SettingProblem> {
    if settings.extra_json.trim().is_empty() {
        return Ok(Map::new());
    }
    no_longer_than(MAX_EXTRA_BYTES, &settings.extra_json)?;
    let fields: Map<String, Value> =
        serde_json::from_str(&settings.extra_json).map_err(SettingProblem::NotAnObject)?;
    match RESERVED_FIELDS.iter().find(|name| fields.contains_key(**name)) {
        Some(name) => Err(SettingProblem::ReservedField(name)),
        None => Ok(fields),
    }
}

/// The output limit for a protocol that requires one. Unless a client chose it, it leaves three
/// quarters of the window for the request.
pub(crate) fn max_output_tokens(settings: &ModelSettings, if_unknown: i32) -> i32 {
    let facts = settings.facts.unwrap_or_default();
    let window = settings.context_window.or(facts.context_window).unwrap_or(i32::MAX);
    let most = facts.max_output_tokens.unwrap_or(if_unknown);
    settings.max_output_tokens.unwrap_or(most.min(window / 4).max(1))
}

pub(crate) fn accepts_images(settings: &ModelSettings, if_unknown: bool) -> bool {
    let facts = settings.facts.unwrap_or_default();
    settings.accepts_images.or(facts.accepts_images).unwrap_or(if_unknown)
}

/// A client's `accepts_images` covers PDFs too.
pub(crate) fn accepts_pdfs(settings: &ModelSettings, if_unknown: bool) -> bool {
    let facts = settings.facts.unwrap_or_default();
    let chosen = settings.accepts_images.or(facts.accepts_pdfs);
    chosen.unwrap_or(if_unknown && facts.accepts_images != Some(false))
}

fn check_prices(usual: Prices) -> Result<(), SettingProblem> {
    let mut all = vec![Some(usual.input), Some(usual.output), usual.cache_read, usual.cache_write];
    if let Some(long) = usual.long_context {
        all.extend([Some(long.input), Some(long.output), long.cache_read, long.cache_write]);
    }
    all.into_iter().try_for_each(|price| up_to(MAX_PRICE, price))
}

fn check_name(name: &str, providers: &[&str]) -> Result<(), SettingProblem> {
    no_longer_than(MAX_NAME_BYTES, name)?;
    let (provider, model) = split_name(name);
    if name.is_empty() || (providers.contains(&provider) && !model.trim().is_empty()) {
        return Ok(());
    }
    let providers = providers.iter().map(ToString::to_string).collect();
    Err(SettingProblem::UnknownProvider { name: name.into(), providers })
}

fn no_longer_than(limit: usize, text: &str) -> Result<(), SettingProblem> {
    if text.len() > limit {
        return Err(SettingProblem::TooLong { bytes: text.len(), limit });
    }
    Ok(())
}

fn positive(value: Option<i32>) -> Result<(), SettingProblem> {
    match value {
        Some(value) if value < 1 => Err(SettingProblem::NotPositive(value)),
        _ => Ok(()),
    }
}

fn up_to(limit: f64, value: Option<f64>) -> Result<(), SettingProblem> {
    match value {
        Some(value) if !(0.0..=limit).contains(&value) => {
            Err(SettingProblem::OutOfRange { value, limit })
        }
        _ => Ok(()),
    }
}
