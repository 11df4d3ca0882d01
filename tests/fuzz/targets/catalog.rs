//! Fuzzes the catalog's reading of a model's name, and of what a server says of it. The first line is
//! the name, and the rest is JSON. It checks that:
//!
//! - A name is reduced to one that has no path.
//! - No answer gives a size below 1, or a price that is negative or not finite.

#![no_main]

extern crate berth_fuzz as berth_api;

#[allow(dead_code)]
#[path = "../../../orchestrator/provider/src/catalog"]
mod catalog {
    pub mod answers;
    pub mod names;
}

use catalog::{answers, names};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &str| {
    let (model, json) = input.split_once('\n').unwrap_or((input, ""));
    let key = names::key(model);
    assert!(!key.contains(['/', '.', '@']) && key.starts_with(names::undated(&key)));

    let Ok(body) = serde_json::from_str(json) else { return };
    let all = [
        answers::anthropic(&body),
        answers::llama_cpp(&body),
        Some(answers::listing(&body, model)),
        Some(answers::ollama(model, &body, &body, false)),
    ];
    for facts in all.into_iter().flatten().map(|answer| answer.facts) {
        let sizes = [facts.context_window, facts.max_output_tokens];
        assert!(sizes.into_iter().flatten().all(|tokens| tokens > 0));
        let prices = facts.prices.unwrap_or_default();
        let prices =
            [Some(prices.input), Some(prices.output), prices.cache_read, prices.cache_write];
        assert!(prices.into_iter().flatten().all(|price| price.is_finite() && price >= 0.0));
    }
});
