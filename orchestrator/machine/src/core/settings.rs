//! Combines model settings from the turn, the agent and the server.

use berth_api::v1::ModelSettings;

/// Fills in what `top` leaves unset. Settings that are specific to one model or provider are not
/// carried over to another.
///
/// Replay applies this to `ModelChanged`, so the rule for an existing field must not change.
pub fn overlay(top: ModelSettings, base: ModelSettings) -> ModelSettings {
    let or = |top: String, base: String| if top.is_empty() { base } else { top };
    let same_model = top.name.is_empty() || base.name.is_empty() || top.name == base.name;
    let provider = |name: &str| name.split_once('/').unwrap_or_default().0.to_owned();
    let same_provider = same_model || provider(&top.name) == provider(&base.name);
    let model = if same_model { base.clone() } else { ModelSettings::default() };
    ModelSettings {
        name: or(top.name, base.name),
        max_output_tokens: top.max_output_tokens.or(base.max_output_tokens),
        reasoning_effort: or(top.reasoning_effort, base.reasoning_effort),
        temperature: top.temperature.or(base.temperature),
        top_p: top.top_p.or(base.top_p),
        context_window: top.context_window.or(model.context_window),
        accepts_images: top.accepts_images.or(model.accepts_images),
        extra_json: if same_provider {
            or(top.extra_json, base.extra_json)
        } else {
            top.extra_json
        },
        prices: top.prices.or(model.prices),
        // They are filled in by name, and never inherited or taken from a client.
        facts: None,
    }
}

/// The settings for work that may choose its own model. A different model inherits nothing from
/// `usual`.
pub fn instead(chosen: Option<ModelSettings>, usual: &ModelSettings) -> ModelSettings {
    match chosen.unwrap_or_default() {
        other if !other.name.is_empty() && other.name != usual.name => other,
        same => overlay(same, usual.clone()),
    }
}
