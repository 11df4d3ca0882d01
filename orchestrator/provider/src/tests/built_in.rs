//! The built-in providers, clouds in tables, and where each key goes.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;
use serde_json::{Value, json};

use super::{KEY, endpoints};
use crate::config::Quirk;
use crate::endpoint::{self, Endpoint};
use crate::{Setup, TenantKey};

const GUIDE: &str = include_str!("../../../../docs/guides/providers.md");
const COMPOSE: &str = include_str!("../../../../deploy/compose.yaml");
const CLOUDS: &str = "AWS_REGION=eu-west-1 CLOUD_ML_REGION=us-east5 GOOGLE_CLOUD_PROJECT=shop \
    ANTHROPIC_FOUNDRY_RESOURCE=acme AZURE_OPENAI_ENDPOINT=https://acme.openai.azure.com/";

fn pairs(variables: &str) -> Vec<(&str, &str)> {
    variables.split_whitespace().filter_map(|pair| pair.split_once('=')).collect()
}

fn built_in(variables: &str) -> BTreeMap<String, Endpoint> {
    endpoints(json!({}), &pairs(variables)).unwrap()
}

/// Its headers apart from the protocol's own, sorted.
fn credentials(endpoint: &Endpoint) -> String {
    let headers = endpoint.headers.iter().map(|(k, v)| format!("{k}: {}", v.to_str().unwrap()));
    let is_own = |line: &String| !line.contains("content-type") && !line.contains("-version");
    Vec::from_iter(BTreeSet::from_iter(headers.filter(is_own))).join(", ")
}

#[test]
fn each_provider_has_its_vendors_address() {
    let all = built_in(CLOUDS);
    for (name, address) in [
        ("bedrock", "bedrock-mantle.eu-west-1.api.aws/anthropic/v1/messages"),
        (
            "vertex",
            "us-east5-aiplatform.googleapis.com/v1/projects/shop/locations/us-east5/publishers/anthropic/models/m@1:streamRawPredict",
        ),
        ("foundry", "acme.services.ai.azure.com/anthropic/v1/messages"),
        ("azure", "acme.openai.azure.com/openai/v1/responses"),
        ("deepseek", "api.deepseek.com/chat/completions"),
        ("gemini", "generativelanguage.googleapis.com/v1beta/openai/chat/completions"),
        ("groq", "api.groq.com/openai/v1/chat/completions"),
        ("mistral", "api.mistral.ai/v1/chat/completions"),
        ("openrouter", "openrouter.ai/api/v1/chat/completions"),
        ("xai", "api.x.ai/v1/chat/completions"),
    ] {
        assert_eq!(all[name].url_for("m@1").unwrap().as_str(), format!("https://{address}"));
    }
    assert!(all["mistral"].quirks.contains(&Quirk::NoStreamOptions));
}

#[test]
fn an_address_may_be_written_in_each_usual_way() {
    for (name, variables, start) in [
        ("ollama", "", "http://127.0.0.1:11434/v1/chat"),
        ("ollama", "OLLAMA_HOST=0.0.0.0", "http://127.0.0.1:11434/v1/chat"),
        ("ollama", "OLLAMA_HOST=:8", "http://127.0.0.1:8/v1/chat"),
        ("ollama", "OLLAMA_HOST=[::1]", "http://[::1]:11434/v1/chat"),
        ("ollama", "OLLAMA_HOST=gpu.test:8/a/", "http://gpu.test:8/a/v1/chat"),
        ("ollama", "OLLAMA_HOST=https://gpu.test/v1", "https://gpu.test/v1/chat"),
        ("groq", "GROQ_BASE_URL=http://a.test", "http://a.test/openai/v1/chat"),
        ("groq", "GROQ_BASE_URL=http://a.test/b", "http://a.test/b/chat"),
        ("azure", "AZURE_OPENAI_ENDPOINT=http://a.test/openai/v1/", "http://a.test/openai/v1/resp"),
        ("bedrock", "AWS_DEFAULT_REGION=r-1", "https://bedrock-mantle.r-1.api.aws/"),
        (
            "vertex",
            "GOOGLE_CLOUD_PROJECT=p CLOUD_ML_REGION=global",
            "https://aiplatform.googleapis.",
        ),
        ("vertex", "GOOGLE_CLOUD_PROJECT=p CLOUD_ML_REGION=eu", "https://aiplatform.eu.rep.google"),
    ] {
        let address = built_in(variables)[name].address();
        assert!(address.starts_with(start), "{variables}: {address}");
    }
}

#[test]
fn a_models_name_cannot_change_vertexs_address() {
    let all = built_in(CLOUDS);
    for model in ["../../x", "a/b", "a?b", "a#b", "a\\b", "a%2Fb", "a:rawPredict", "..", "a\nb"] {
        assert!(all["vertex"].url_for(model).is_err(), "{model}");
    }
}

#[test]
fn a_cloud_that_is_half_set_up_says_what_it_lacks_and_stops_nothing() {
    let needs = |variable: &str| Setup::Needs(variable.into());
    let invalid = "AWS_REGION: must be a name such as us-east-1, not a URL";
    for (name, variables, setup) in [
        ("bedrock", "AWS_BEARER_TOKEN_BEDROCK=k", needs("AWS_REGION")),
        ("bedrock", "AWS_REGION=a.test/", Setup::Invalid(invalid.into())),
        ("vertex", "CLOUD_ML_REGION=global", needs("ANTHROPIC_VERTEX_PROJECT_ID")),
        ("foundry", "ANTHROPIC_FOUNDRY_API_KEY=k", needs("ANTHROPIC_FOUNDRY_RESOURCE")),
        ("azure", "", needs("AZURE_OPENAI_ENDPOINT")),
    ] {
        let set = BTreeMap::from_iter(pairs(variables));
        let read = |name: &str| set.get(name).map(ToString::to_string);
        assert_eq!(Setup::from(&endpoint::unusable(&built_in(variables), &read)[name]), setup);
    }
}

#[test]
fn each_key_goes_to_its_own_provider_and_a_tenants_replaces_everything() {
    let all = built_in(&format!(
        "{CLOUDS} ANTHROPIC_AUTH_TOKEN=a ANTHROPIC_CUSTOM_HEADERS=gate:b OPENAI_API_KEY=c \
         OPENAI_ORG_ID=d AWS_BEARER_TOKEN_BEDROCK=e ANTHROPIC_FOUNDRY_API_KEY=f \
         AZURE_OPENAI_AD_TOKEN=g AZURE_OPENAI_API_KEY=unused DEEPSEEK_API_KEY=h GEMINI_API_KEY=i \
         GROQ_API_KEY=j MISTRAL_API_KEY=k OPENROUTER_API_KEY=l XAI_API_KEY=m OLLAMA_API_KEY=unused"
    ));
    let bearer = "authorization: Bearer T";
    let expected = [
        ("anthropic", "authorization: Bearer a, gate: b", "x-api-key: T"),
        ("openai", "authorization: Bearer c, openai-organization: d", bearer),
        ("openai-chat", "authorization: Bearer c, openai-organization: d", bearer),
        ("bedrock", "authorization: Bearer e", bearer),
        ("vertex", "", bearer),
        ("foundry", "api-key: f, x-api-key: f", "api-key: T, x-api-key: T"),
        ("azure", "authorization: Bearer g", "api-key: T"),
        ("deepseek", "authorization: Bearer h", bearer),
        ("gemini", "authorization: Bearer i", bearer),
        ("groq", "authorization: Bearer j", bearer),
        ("mistral", "authorization: Bearer k", bearer),
        ("openrouter", "authorization: Bearer l", bearer),
        ("xai", "authorization: Bearer m", bearer),
        ("ollama", "", bearer),
    ];
    assert_eq!(all.len(), expected.len());
    for (name, operators, tenants) in expected {
        assert_eq!(credentials(&all[name]), operators, "{name}");
        let own = all[name].with_tenant_key(&TenantKey("T".into())).unwrap();
        assert_eq!((credentials(&own).as_str(), &own.url), (tenants, &all[name].url), "{name}");
    }
}

#[test]
fn a_tenants_key_is_masked_and_the_password_in_the_address_stays_behind() {
    let table = json!({ "protocol": "anthropic", "base_url": "https://me:password@a.test" });
    let all = endpoints(json!({ "mine": table }), &[]).unwrap();
    let key = TenantKey(KEY.into());
    let own = all["mine"].with_tenant_key(&key).unwrap();
    assert_eq!(own.url.as_str(), "https://a.test/v1/messages");
    assert!(!own.mask(KEY).contains(KEY) && !format!("{key:?}").contains(KEY));
}

#[test]
fn a_table_can_name_a_cloud_and_takes_nothing_from_the_built_in_provider() {
    let setup = |table: Value| {
        let all = endpoints(json!({ "mine": table }), &pairs("AWS_BEARER_TOKEN_BEDROCK=k K=k"));
        all.map_or_else(|error| error.to_string(), |all| Setup::from(&all["mine"]).to_string())
    };
    for (table, said) in [
        (json!({ "cloud": "bedrock", "region": "r", "profile": "p" }), "with AWS's credential"),
        (json!({ "cloud": "vertex", "region": "r", "project": "a.test:p" }), "with Google's"),
        (json!({ "cloud": "foundry", "resource": "r", "api_key_env": "K" }), "with the key in K"),
        (json!({ "cloud": "azure", "base_url": "https://a.test" }), "with Azure's credential"),
        (json!({ "cloud": "bedrock" }), "providers.mine.region: must be set"),
        (json!({ "cloud": "foundry", "resource": "a.test/" }), "mine.resource: must be a name"),
        (json!({ "cloud": "vertex", "region": "r", "project": ".." }), "mine.project: must be a"),
        (json!({ "cloud": "azure", "protocol": "openai" }), "mine.protocol: does not apply"),
        (json!({ "protocol": "openai", "region": "r" }), "mine.region: does not apply"),
        (json!({ "base_url": "https://a.test" }), "mine.protocol: must be set"),
        (json!({ "protocol": "openai" }), "mine.base_url: must be set"),
    ] {
        let setup = setup(table);
        assert!(setup.contains(said), "{setup}");
    }
}

#[test]
fn the_guide_names_every_variable_that_is_read_and_compose_passes_on_each() {
    let name = Regex::new("`([A-Z]+(?:_[A-Z0-9]+)+)`").unwrap();
    let promised = BTreeSet::from_iter(name.captures_iter(GUIDE).map(|found| found[1].to_owned()));

    let read = RefCell::new(BTreeSet::new());
    let set = BTreeMap::from_iter(pairs(CLOUDS).into_iter().chain([("OLLAMA_HOST", "a.test")]));
    let variables = |name: &str| {
        read.borrow_mut().insert(name.to_owned());
        set.get(name).map(ToString::to_string)
    };
    endpoint::all(BTreeMap::new(), &variables).unwrap();
    assert_eq!(Vec::from_iter(read.borrow().difference(&promised)), [""; 0]);

    let (orchestrator, _) = COMPOSE.split_once("\n  sandbox:").unwrap();
    let passed = orchestrator.lines().filter_map(|line| line.trim().strip_suffix(':'));
    let passed = BTreeSet::from_iter(passed.map(str::to_owned));
    assert_eq!(Vec::from_iter(promised.difference(&passed)), [""; 0]);
}
