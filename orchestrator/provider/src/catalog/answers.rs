//! Reads what servers say of their models. A value that is missing or makes no sense is left unset.

use berth_api::v1::{ModelFacts, Prices};
use serde_json::Value;

/// What Ollama gives a model on a small machine.
const OLLAMA_SMALLEST_WINDOW: i32 = 4_096;
/// For a million tokens.
const MAX_PRICE: f64 = 1e6;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Answer {
    pub facts: ModelFacts,
    /// The server is one that runs open models.
    pub is_self_hosted: bool,
    /// The window will not be known until the server has loaded the model.
    pub needs_loading: bool,
}

/// Anthropic's `GET /v1/models/ID`.
pub fn anthropic(model: &Value) -> Option<Answer> {
    let supports = |ability: &str| model["capabilities"][ability]["supported"].as_bool();
    let facts = ModelFacts {
        context_window: Some(tokens(&model["max_input_tokens"])?),
        max_output_tokens: tokens(&model["max_tokens"]),
        accepts_images: supports("image_input"),
        accepts_pdfs: supports("pdf_input"),
        ..Default::default()
    };
    Some(Answer { facts, ..Default::default() })
}

/// `GET /v1/models`. OpenAI's has no figures, and each server that adds some names them differently.
pub fn listing(listing: &Value, model: &str) -> Answer {
    let entries = items(&listing["data"]);
    let entry = |id: &str| entries.iter().find(|entry| entry["id"] == id);
    // OpenRouter does not list the suffixes that only choose a route, such as `:nitro`.
    let entry = entry(model).or_else(|| entry(model.rsplit_once(':')?.0)).unwrap_or(&Value::Null);
    let windows = [
        &entry["max_model_len"],      // vLLM, SGLang
        &entry["context_window"],     // Groq
        &entry["max_context_length"], // Mistral
        &entry["context_length"],     // OpenRouter
        &entry["top_provider"]["context_length"],
    ];
    let inputs = &entry["architecture"]["input_modalities"];
    let facts = ModelFacts {
        context_window: windows.into_iter().filter_map(tokens).min(),
        max_output_tokens: tokens(&entry["top_provider"]["max_completion_tokens"])
            .or(tokens(&entry["max_completion_tokens"])),
        prices: prices(&entry["pricing"]),
        accepts_images: has(inputs, "image").or(entry["capabilities"]["vision"].as_bool()),
        accepts_pdfs: has(inputs, "file"),
        accepts_tools: has(&entry["supported_parameters"], "tools"),
        accepts_tool_history: None,
        enforce_window: false,
    };
    let is_self_hosted = entries
        .iter()
        .any(|entry| !entry["max_model_len"].is_null() || entry["owned_by"] == "llamacpp");
    Answer { facts, is_self_hosted, needs_loading: false }
}

/// llama.cpp's `GET /props`, which has the window of one slot. Its listing has only the window that
/// the model was trained for.
pub fn llama_cpp(props: &Value) -> Option<Answer> {
    let facts = ModelFacts {
        context_window: Some(tokens(&props["default_generation_settings"]["n_ctx"])?),
        accepts_images: props["modalities"]["vision"].as_bool(),
        accepts_pdfs: Some(false),
        accepts_tools: template_shows_tools(props),
        accepts_tool_history: props["chat_template_caps"]["supports_tool_calls"].as_bool(),
        ..Default::default()
    };
    Some(Answer { facts, is_self_hosted: true, needs_loading: false })
}

/// llama.cpp's own test misses a template that reads the tools only through a filter such as `map`.
fn template_shows_tools(props: &Value) -> Option<bool> {
    let abilities = &props["chat_template_caps"];
    let names_tools = props["chat_template"].as_str().is_some_and(|text| text.contains("tools"));
    let is_missed = names_tools && abilities["supports_tool_calls"] == true;
    Some(abilities["supports_tools"].as_bool()? || is_missed)
}

/// From the answers to `GET /api/ps` and `GET /v1/models`.
pub fn is_ollama(running: &Value, listing: &Value) -> bool {
    running["models"].is_array()
        || items(&listing["data"]).iter().any(|entry| entry["owned_by"] == "library")
}

/// Ollama's `POST /api/show` and `GET /api/ps`. It seldom gives a model the window that it was
/// trained for, and cuts a longer request without saying so. `was_loaded` is whether it has just
/// been asked to load the model.
pub fn ollama(model: &str, shown: &Value, running: &Value, was_loaded: bool) -> Answer {
    let info = &shown["model_info"];
    let architecture = info["general.architecture"].as_str().unwrap_or_default();
    let trained = tokens(&info[format!("{architecture}.context_length")]);
    let chosen = shown["parameters"].as_str().unwrap_or_default().lines().find_map(|line| {
        line.trim().strip_prefix("num_ctx")?.trim().parse().ok().filter(|tokens| *tokens > 0)
    });
    let untagged = |name: &str| name.trim_end_matches(":latest").to_ascii_lowercase();
    let is_model = |name: &Value| name.as_str().map(untagged) == Some(untagged(model));
    let loaded =
        items(&running["models"]).iter().find(|it| is_model(&it["name"]) || is_model(&it["model"]));
    let allotted = loaded.and_then(|loaded| tokens(&loaded["context_length"]));

    let window = match chosen.into_iter().chain(allotted).min() {
        // It passes these on to its own service, which gives each its whole window.
        _ if model.ends_with(":cloud") || model.ends_with("-cloud") => trained,
        None if loaded.is_some() || was_loaded => Some(OLLAMA_SMALLEST_WINDOW),
        window => window,
    };
    let facts = ModelFacts {
        context_window: window.map(|window| window.min(trained.unwrap_or(window))),
        accepts_images: has(&shown["capabilities"], "vision"),
        accepts_pdfs: Some(false),
        accepts_tools: has(&shown["capabilities"], "tools"),
        enforce_window: window.is_some(),
        ..Default::default()
    };
    Answer { facts, is_self_hosted: true, needs_loading: window.is_none() && shown.is_object() }
}

/// OpenRouter's are strings, for one token. A negative one depends on the route.
fn prices(pricing: &Value) -> Option<Prices> {
    let price = |name: &str| {
        let each: f64 = pricing[name].as_str()?.parse().ok()?;
        // Rounded, so that it equals the same price written for a million.
        Some((each * 1e15).round() / 1e9).filter(|price| (0.0..=MAX_PRICE).contains(price))
    };
    Some(Prices {
        input: price("prompt")?,
        output: price("completion")?,
        cache_read: price("input_cache_read"),
        cache_write: price("input_cache_write"),
        long_context: None,
    })
}

fn tokens(value: &Value) -> Option<i32> {
    i32::try_from(value.as_i64()?).ok().filter(|tokens| *tokens > 0)
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// `None` if there is no list.
fn has(list: &Value, item: &str) -> Option<bool> {
    Some(list.as_array()?.iter().any(|it| it == item))
}
