//! Validation of providers' configuration and of model settings.

use berth_api::v1::ModelSettings;
use serde_json::json;

use super::{KEY, endpoints};
use crate::config::Quirk;
use crate::endpoint::Key;
use crate::settings;

#[test]
fn the_vendors_own_services_need_a_key_and_others_may_not() {
    let all = endpoints(json!({}), &[]).unwrap();
    assert_eq!(all["anthropic"].address(), "https://api.anthropic.com/v1/messages");
    assert_eq!(all["openai"].address(), "https://api.openai.com/v1/responses");
    assert_eq!(all["openai-chat"].quirks, [Quirk::MaxCompletionTokens]);
    assert!(all.iter().all(|(name, it)| matches!(it.key, Key::Missing(_)) || name == "ollama"));

    let all = endpoints(json!({}), &[("OPENAI_BASE_URL", "http://models.test:8/v1/")]).unwrap();
    assert_eq!(all["openai-chat"].address(), "http://models.test:8/v1/chat/completions");
    assert!(matches!(all["openai-chat"].key, Key::Unset(_)));
}

#[test]
fn the_sdks_other_variables_become_headers() {
    let variables = [
        ("ANTHROPIC_AUTH_TOKEN", "token"),
        ("ANTHROPIC_CUSTOM_HEADERS", "A: 1\r\nB: x:y"),
        ("OPENAI_PROJECT_ID", "project"),
    ];
    let all = endpoints(json!({}), &variables).unwrap();
    let headers = ["authorization", "a", "b"].map(|name| &all["anthropic"].headers[name]);
    assert_eq!(headers, ["Bearer token", "1", "x:y"]);
    assert_eq!(all["openai"].headers["openai-project"], "project");
}

#[test]
fn a_table_chooses_the_keys_header_and_its_secrets_are_not_shown() {
    let table = json!({
        "protocol": "openai", "base_url": "https://me:password@models.test/openai?version=1",
        "api_key_env": "MY_KEY", "api_key_header": "api-key",
        "headers": { "x-gateway": "Bearer gateway-token" },
    });
    let all = endpoints(json!({ "mine": table }), &[("MY_KEY", KEY)]).unwrap();
    let mine = &all["mine"];
    assert_eq!(mine.headers["api-key"], KEY);
    assert_eq!(mine.url.query(), Some("version=1"));
    assert_eq!(mine.address(), "https://models.test/openai/responses");
    assert_eq!(mine.mask(&format!("{KEY} gateway-token password")), "[hidden] [hidden] [hidden]");
}

#[test]
fn a_bad_table_is_named_and_its_values_are_not_quoted() {
    for (field, value, setting) in [
        ("base_url", json!("localhost:8080"), "providers.mine.base_url"),
        ("api_key_env", json!(KEY), "providers.mine.api_key_env"),
        ("api_key_env", json!("BROKEN_KEY"), "BROKEN_KEY"),
        ("headers", json!({ "a b": KEY }), "providers.mine.headers"),
    ] {
        let mut table = json!({ "protocol": "anthropic", "base_url": "http://models.test" });
        table[field] = value;
        let all = endpoints(json!({ "mine": table }), &[("BROKEN_KEY", "sk-one\ntwo")]);
        let error = all.err().unwrap().to_string();
        assert!(error.starts_with(setting) && !error.contains("sk-"), "{error}");
    }
}

#[test]
fn a_bad_setting_names_its_field() {
    let field = |change: fn(&mut ModelSettings)| {
        let mut settings = ModelSettings::default();
        change(&mut settings);
        settings::check(&settings, &["known"]).err().map(|error| error.field)
    };
    assert_eq!(field(|_| {}), None);
    assert_eq!(field(|s| s.name = "known/org/model:7b".into()), None);
    assert_eq!(field(|s| s.name = "known".into()), Some("name"));
    assert_eq!(field(|s| s.name = "known/".into()), Some("name"));
    assert_eq!(field(|s| s.name = "other/model".into()), Some("name"));
    assert_eq!(field(|s| s.max_output_tokens = Some(0)), Some("max_output_tokens"));
    assert_eq!(field(|s| s.context_window = Some(-1)), Some("context_window"));
    assert_eq!(field(|s| s.temperature = Some(f64::NAN)), Some("temperature"));
    assert_eq!(field(|s| s.top_p = Some(1.5)), Some("top_p"));
    assert_eq!(field(|s| s.reasoning_effort = "x".repeat(33)), Some("reasoning_effort"));
    assert_eq!(field(|s| s.extra_json = "[]".into()), Some("extra_json"));
    assert_eq!(field(|s| s.extra_json = r#"{"stream":false}"#.into()), Some("extra_json"));
}
