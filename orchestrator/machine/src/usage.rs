//! Adds up the tokens that events report, and prices them.

use berth_api::v1::event::Kind;
use berth_api::v1::{
    ModelCallFailed, ModelCallFinished, ModelSettings, SideCallFinished, ThreadEnded, TurnResult,
    Usage,
};

/// Fills in the cost, if the model has prices.
pub fn price(model: Option<&ModelSettings>, usage: &mut Option<Usage>) {
    let Some((prices, usage)) = model.and_then(|model| model.prices).zip(usage.as_mut()) else {
        return;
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
    total.input_tokens = total.input_tokens.saturating_add(usage.input_tokens);
    total.output_tokens = total.output_tokens.saturating_add(usage.output_tokens);
    total.reasoning_tokens = total.reasoning_tokens.saturating_add(usage.reasoning_tokens);
    total.cache_read_tokens = total.cache_read_tokens.saturating_add(usage.cache_read_tokens);
    total.cache_write_tokens = total.cache_write_tokens.saturating_add(usage.cache_write_tokens);
}
