//! Lookups by name, the order of the sources, what servers say, and the cache.

use berth_api::v1::ModelSettings;
use serde_json::{Value, json};

use super::discovery::Silence;
use super::*;

fn facts(name: &str) -> ModelFacts {
    combine(name, None, settings::split_name(name).0, Answer::default()).facts.unwrap()
}

fn window_and_price(facts: ModelFacts) -> (Option<i32>, Option<f64>) {
    (facts.context_window, facts.prices.map(|prices| prices.input))
}

#[test]
fn a_closed_model_is_found_by_any_of_its_names() {
    let haiku = facts("anthropic/claude-haiku-4-5");
    assert_eq!(window_and_price(haiku), (Some(200_000), Some(1.0)));
    for name in [
        "anthropic/claude-haiku-4-5-20251001",
        "vertex/claude-haiku-4-5@20251001",
        "vertex/claude-haiku-4-5@default",
        "foundry/Claude-Haiku-4-5",
        "openrouter/anthropic/claude-haiku-4.5",
        "openrouter/anthropic/claude-haiku-4.5:nitro",
        "bedrock/global.anthropic.claude-haiku-4-5-20251001-v1:0",
        "gateway/us-gov.anthropic.claude-haiku-4-5-20251001-v1:0",
        "gateway/arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-haiku-4-5-v1:0",
        "openai-chat/claude-haiku-4-5-latest",
    ] {
        assert_eq!(facts(name), haiku, "{name}");
    }
    for name in ["openai", "openai-chat", "azure"].map(|it| format!("{it}/gpt-6.2-sol-2026-12-01"))
    {
        assert_eq!(window_and_price(facts(&name)), (Some(922_000), Some(2.0)), "{name}");
    }
    assert_eq!(facts("gateway/models/gemini-2.5-pro"), facts("gemini/gemini-2.5-pro"));
}

#[test]
fn a_row_of_its_own_wins_over_the_makers_and_the_undated_one() {
    let price = |name| window_and_price(facts(name)).1.unwrap();
    assert_eq!(price("bedrock/anthropic.claude-haiku-4-5"), 1.1);
    assert_eq!([price("openai/gpt-4o"), price("openai/gpt-4o-2024-05-13")], [2.5, 5.0]);
    assert_eq!(price("openai/ft:gpt-4.1-2025-04-14:acme::a1"), 3.0);
}

#[test]
fn the_default_models_have_every_fact() {
    for name in ["anthropic/claude-sonnet-5-6", "openai/gpt-6.2-sol"] {
        let sources = combine(name, None, "", Answer::default()).sources;
        assert_eq!(Vec::from_iter(sources.into_values()), [FactSource::Table as i32; 5], "{name}");
    }
}

#[test]
fn an_open_model_has_a_hosts_figures_only_at_that_host() {
    for (host, model) in [
        ("groq", "openai/gpt-oss-120b"),
        ("deepseek", "deepseek-v4-pro"),
        ("mistral", "mistral-small-latest"),
        ("gemini", "gemma-3-27b-it"),
    ] {
        let name = format!("{host}/{model}");
        assert!(facts(&name).context_window.is_some(), "{name}");
        for provider in ["openai-chat", "openai", "anthropic", "ollama", "lab"] {
            assert_eq!(facts(&format!("{provider}/{model}")), ModelFacts::default(), "{model}");
        }
        let own_server = Answer { is_self_hosted: true, ..Default::default() };
        assert_eq!(combine(&name, None, host, own_server).facts, Some(ModelFacts::default()));
    }
    assert_eq!(facts("ollama/gpt-4o:latest"), ModelFacts::default());
}

#[test]
fn a_model_newer_than_the_table_gets_its_relatives_smallest_window_and_no_price() {
    for (name, window) in [
        ("bedrock/anthropic.claude-sonnet-5-9", Some(1_000_000)),
        ("anthropic/claude-unheard-of", Some(200_000)),
        ("openai/gpt-6.9-sol", Some(922_000)),
        ("openai-chat/gpt-j", None),
        ("openai-chat/", None),
    ] {
        assert_eq!(window_and_price(facts(name)), (window, None), "{name}");
    }
}

#[test]
fn each_fact_comes_from_the_config_then_the_provider_then_the_table() {
    let config = serde_json::from_value(json!({ "max_output_tokens": 9 })).unwrap();
    let answer = answers::anthropic(&json!({ "max_input_tokens": 500, "max_tokens": 50 })).unwrap();
    let model = combine("anthropic/claude-haiku-4-5", Some(&config), "anthropic", answer);
    let facts = model.facts.unwrap();
    assert_eq!(
        (facts.max_output_tokens, window_and_price(facts)),
        (Some(9), (Some(500), Some(1.0)))
    );
    assert_eq!(
        ["max_output_tokens", "context_window", "prices"].map(|it| model.get_sources(it).unwrap()),
        [FactSource::Config, FactSource::Provider, FactSource::Table]
    );
}

#[test]
fn a_listing_gives_prices_and_keeps_the_tables_long_context_ones_if_they_agree() {
    let describe = |model: &str, prompt: &str| {
        let entry = json!({
            "id": "openai/gpt-6.2-sol",
            "context_length": 1_050_000,
            "top_provider": { "context_length": 400_000, "max_completion_tokens": null },
            "architecture": { "input_modalities": ["text", "image"] },
            "pricing": { "prompt": prompt, "completion": "0.00001" },
        });
        let answer = answers::listing(&json!({ "data": [entry] }), model);
        combine(&format!("openrouter/{model}"), None, "openrouter", answer).facts.unwrap()
    };
    let agreed = describe("openai/gpt-6.2-sol:nitro", "0.000002");
    assert_eq!((agreed.context_window, agreed.accepts_pdfs), (Some(400_000), Some(false)));
    assert_eq!(agreed.prices.unwrap().long_context.unwrap().above_tokens, 272_000);
    let changed = describe("openai/gpt-6.2-sol", "0.0000003").prices.unwrap();
    assert_eq!((changed.input, changed.long_context), (0.3, None));
}

#[test]
fn figures_that_make_no_sense_are_left_unknown() {
    for bad in [json!(0), json!(-1), json!(1e30), json!(1_i64 << 40), json!("NaN"), json!("-1")] {
        let pricing = json!({ "prompt": bad, "completion": bad });
        let entry = json!({ "id": "m", "context_length": bad, "pricing": pricing });
        assert_eq!(answers::listing(&json!({ "data": [entry] }), "m"), Answer::default(), "{bad}");
        let props = json!({ "default_generation_settings": { "n_ctx": bad } });
        assert_eq!(answers::llama_cpp(&props), None, "{bad}");
    }
}

#[test]
fn llama_cpp_says_whether_its_template_shows_tools_and_earlier_calls() {
    for (says_tools, says_calls, template, expected) in [
        (true, true, "{{ tools | tojson }}", true),
        (false, true, "{{ tools | map(attribute='function') }}", true),
        (true, false, "{{ tools | tojson }}", true),
        (false, true, "{{ message.tool_calls }}", false),
        (false, false, "{{ message.tools }}", false),
    ] {
        let props = json!({
            "default_generation_settings": { "n_ctx": 8_192 },
            "chat_template": template,
            "chat_template_caps": { "supports_tools": says_tools, "supports_tool_calls": says_calls },
        });
        let facts = answers::llama_cpp(&props).unwrap().facts;
        assert_eq!(facts.accepts_tools, Some(expected), "{template}");
        assert_eq!(facts.accepts_tool_history, Some(says_calls));
    }
}

#[test]
fn ollamas_window_is_what_it_allots_and_not_what_the_model_was_trained_for() {
    let window = |model: &str, parameters: &str, loaded: Value, was_loaded: bool| {
        let info = json!({ "general.architecture": "qwen3", "qwen3.context_length": 40_960 });
        let shown = json!({ "model_info": info, "parameters": parameters });
        let answer = answers::ollama(model, &shown, &json!({ "models": [loaded] }), was_loaded);
        assert_eq!(answer.needs_loading, answer.facts.context_window.is_none());
        answer.facts.context_window
    };
    let loaded = |name: &str| json!({ "name": name, "context_length": 8_192 });
    assert_eq!(window("qwen3", "", loaded("qwen3:latest"), false), Some(8_192));
    assert_eq!(window("qwen3:8b", "", loaded("qwen3:latest"), false), None);
    assert_eq!(window("qwen3", "top_k 20\nnum_ctx    16384", Value::Null, false), Some(16_384));
    assert_eq!(window("qwen3", "num_ctx 999999", Value::Null, false), Some(40_960));
    assert_eq!(window("qwen3:cloud", "", Value::Null, false), Some(40_960));
    // Old versions do not say.
    assert_eq!(window("qwen3", "", json!({ "name": "qwen3:latest" }), false), Some(4_096));
    assert_eq!(window("qwen3", "", Value::Null, true), Some(4_096));
}

#[test]
fn a_clients_settings_win_over_the_facts_in_a_request() {
    let model = |name| ModelSettings { facts: Some(facts(name)), ..Default::default() };
    let limit = |model: ModelSettings| settings::max_output_tokens(&model, 32_000);
    assert_eq!(limit(model("lab/unknown")), 32_000);
    assert_eq!(limit(model("vertex/claude-3-haiku@20240307")), 4_096);
    let opus = model("anthropic/claude-opus-5");
    assert_eq!(limit(opus.clone()), 128_000);
    assert_eq!(limit(ModelSettings { context_window: Some(8_000), ..opus.clone() }), 2_000);
    assert_eq!(limit(ModelSettings { max_output_tokens: Some(200_000), ..opus }), 200_000);

    let media = |model: ModelSettings, usual| {
        (settings::accepts_images(&model, usual), settings::accepts_pdfs(&model, usual))
    };
    assert_eq!(media(model("openai-chat/gpt-4o"), false), (true, true));
    assert_eq!(media(model("xai/grok-4.5"), false), (true, false));
    assert_eq!(media(model("openai/o3-mini"), true), (false, false));
    let chosen = ModelSettings { accepts_images: Some(false), ..model("openai/gpt-4o") };
    assert_eq!(media(chosen, true), (false, false));
}

fn with_window(tokens: i32) -> Answer {
    let facts = ModelFacts { context_window: Some(tokens), ..Default::default() };
    Answer { facts, ..Default::default() }
}

#[tokio::test]
async fn an_answer_is_kept_until_the_cache_is_full_or_the_model_must_be_loaded() {
    let cache = Cache::default();
    let get = async |name: &str, wait, answer| cache.get(name, wait, async { Ok(answer) }).await;
    assert_eq!(get("a", Wait::Never, with_window(1)).await, Answer::default());
    assert_eq!(get("a", Wait::Briefly, with_window(2)).await, with_window(2));
    assert_eq!(get("a", Wait::ForLoading, with_window(3)).await, with_window(2));

    let unloaded = Answer { needs_loading: true, ..Default::default() };
    get("b", Wait::Briefly, unloaded).await;
    assert_eq!(get("b", Wait::Briefly, with_window(4)).await, unloaded);
    assert_eq!(get("b", Wait::ForLoading, with_window(5)).await, with_window(5));

    for number in 1..cache::MAX_MODELS {
        get(&number.to_string(), Wait::Briefly, with_window(6)).await;
    }
    assert_eq!(get("b", Wait::Briefly, with_window(7)).await, with_window(5));
    assert_eq!(get("a", Wait::Briefly, with_window(8)).await, with_window(8));
}

#[tokio::test]
async fn the_last_answer_stands_while_the_provider_is_silent() {
    let cache = Cache::default();
    cache
        .get("a", Wait::Briefly, async { Ok(Answer { needs_loading: true, ..with_window(1) }) })
        .await;
    let timed_out = cache.get("a", Wait::ForLoading, async { Err(Silence::TimedOut) }).await;
    assert_eq!(timed_out, with_window(1));
    // The next turn does not wait for it again.
    assert_eq!(cache.get("a", Wait::ForLoading, async { Ok(with_window(2)) }).await, timed_out);
}
