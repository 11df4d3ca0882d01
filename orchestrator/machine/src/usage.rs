//! Adds up the tokens that events report, and prices them.

use berth_api::v1::event::Kind;
use berth_api::v1::{
    ModelCallFailed, ModelCallFinished, ModelSettings, Prices, SideCallFinished, ThreadEnded,
    TurnResult, Usage,
};

/// The prices that a client set, or else the catalog's.
pub fn prices(model: &ModelSettings) -> Option<Prices> {
    model.prices.or_else(|| model.facts?.prices)
}

/// Fills in the cost of one call, or else counts its tokens as unpriced.
pub fn price(model: Option<&ModelSettings>, usage: &mut Option<Usage>) {
    let Some(usage) = usage else { return };
    let Some(usual) = model.and_then(prices) else {
        usage.unpriced_tokens = tokens(*usage);
        return;
    };
    let prices = match usual.long_context {
        Some(long) if usage.prompt_tokens() > i64::from(long.above_tokens) => long.into(),
        _ => usual,
    };
    let parts = [
        (usage.input_tokens, prices.input),
        (usage.output_tokens, prices.output),
        (usage.cache_read_tokens, prices.cache_read.unwrap_or(prices.input)),
        (usage.cache_write_tokens, prices.cache_write.unwrap_or(prices.input)),
    ];
    usage.cost = parts.into_iter().map(|(tokens, price)| tokens as f64 * price / 1e6).sum();
}

/// Tokens of every kind.
pub fn tokens(usage: Usage) -> i64 {
    usage.prompt_tokens().saturating_add(usage.output_tokens)
}

/// Adds the usage that the event reports, if any.
pub fn add(total: &mut Usage, kind: &Kind) {
    let (Kind::ModelCallFinished(ModelCallFinished { usage: Some(usage), .. })
    | Kind::ModelCallFailed(ModelCallFailed { usage: Some(usage), .. })
    | Kind::SideCallFinished(SideCallFinished { usage: Some(usage), .. })
    | Kind::ThreadEnded(ThreadEnded {
        result: Some(TurnResult { usage: Some(usage), .. }),
        ..
    })) = kind
    else {
        return;
    };
    total.cost += usage.cost;
    total.unpriced_tokens = total.unpriced_tokens.saturating_add(usage.unpriced_tokens);
    total.input_tokens = total.input_tokens.saturating_add(usage.input_tokens);
    total.output_tokens = total.output_tokens.saturating_add(usage.output_tokens);
    total.reasoning_tokens = total.reasoning_tokens.saturating_add(usage.reasoning_tokens);
    total.cache_read_tokens = total.cache_read_tokens.saturating_add(usage.cache_read_tokens);
    total.cache_write_tokens = total.cache_write_tokens.saturating_add(usage.cache_write_tokens);
}
