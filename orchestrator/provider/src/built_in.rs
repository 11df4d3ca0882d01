//! The providers that need no table, from the variables that the vendors' SDKs read.
//!
//! Each provider reads only its own variables, so one's key or headers never reach another's
//! address. That is why the clouds ignore `ANTHROPIC_CUSTOM_HEADERS`, which the SDK sends to them.

use reqwest::Url;

use crate::cloud::Cloud;
use crate::config::Quirk::{AlternateRoles, MaxCompletionTokens, NoStreamOptions, ShortCallIds};
use crate::config::{Definition, ProviderConfig, Quirk, Variables};
use crate::protocol::Protocol;

const OLLAMA_PORT: u16 = 11434;

/// `anthropic`, `openai` and `openai-chat`, which may also be pointed at any compatible server.
pub(crate) fn general(variables: Variables) -> [Definition; 3] {
    let vendor = |name: &str, protocol, url_variable, default_url: &str, key: &str, headers| {
        let base_url = variables(url_variable).unwrap_or_else(|| default_url.to_owned());
        let headers = variables(headers).unwrap_or_default();
        let headers = headers.lines().filter_map(|line| line.split_once(':'));
        Definition {
            name: name.to_owned(),
            origins: vec![("base_url", url_variable)],
            is_key_optional: base_url.trim_end_matches('/') != default_url,
            config: ProviderConfig {
                protocol: Some(protocol),
                base_url: Some(base_url),
                api_key_env: Some(key.to_owned()),
                headers: headers.map(|(k, v)| (k.trim().to_owned(), v.trim().to_owned())).collect(),
                ..Default::default()
            },
            ..Default::default()
        }
    };

    let mut anthropic = vendor(
        "anthropic",
        Protocol::Anthropic,
        "ANTHROPIC_BASE_URL",
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_CUSTOM_HEADERS",
    );
    if variables("ANTHROPIC_API_KEY").is_none() && variables("ANTHROPIC_AUTH_TOKEN").is_some() {
        anthropic.config.api_key_env = Some("ANTHROPIC_AUTH_TOKEN".to_owned());
        anthropic.is_token = true;
    }

    let openai = |name, protocol| {
        let mut openai = vendor(
            name,
            protocol,
            "OPENAI_BASE_URL",
            "https://api.openai.com/v1",
            "OPENAI_API_KEY",
            "OPENAI_CUSTOM_HEADERS",
        );
        for (header, variable) in
            [("openai-organization", "OPENAI_ORG_ID"), ("openai-project", "OPENAI_PROJECT_ID")]
        {
            openai.config.headers.extend(variables(variable).map(|id| (header.to_owned(), id)));
        }
        if !openai.is_key_optional {
            openai.config.quirks.push(MaxCompletionTokens);
        }
        openai
    };
    [anthropic, openai("openai", Protocol::Responses), openai("openai-chat", Protocol::Chat)]
}

/// The clouds and the other vendors. Their variables are often set for some other program.
pub(crate) fn specific(variables: Variables) -> Vec<Definition> {
    let vendors = VENDORS.iter().map(|vendor| vendor.define(variables));
    vendors.chain([ollama(variables)]).chain(clouds(variables)).collect()
}

/// A hosted service that speaks Chat Completions.
struct Vendor {
    name: &'static str,
    key_variable: &'static str,
    url_variable: &'static str,
    origin: &'static str,
    path: &'static str,
    quirks: &'static [Quirk],
}

const VENDORS: [Vendor; 6] = [
    Vendor {
        name: "deepseek",
        key_variable: "DEEPSEEK_API_KEY",
        url_variable: "DEEPSEEK_BASE_URL",
        origin: "https://api.deepseek.com",
        path: "",
        quirks: &[],
    },
    Vendor {
        name: "gemini",
        key_variable: "GEMINI_API_KEY",
        url_variable: "GEMINI_BASE_URL",
        origin: "https://generativelanguage.googleapis.com",
        path: "/v1beta/openai",
        quirks: &[],
    },
    Vendor {
        name: "groq",
        key_variable: "GROQ_API_KEY",
        url_variable: "GROQ_BASE_URL",
        origin: "https://api.groq.com",
        path: "/openai/v1",
        quirks: &[MaxCompletionTokens],
    },
    Vendor {
        name: "mistral",
        key_variable: "MISTRAL_API_KEY",
        url_variable: "MISTRAL_BASE_URL",
        origin: "https://api.mistral.ai",
        path: "/v1",
        quirks: &[ShortCallIds, AlternateRoles, NoStreamOptions],
    },
    Vendor {
        name: "openrouter",
        key_variable: "OPENROUTER_API_KEY",
        url_variable: "OPENROUTER_BASE_URL",
        origin: "https://openrouter.ai",
        path: "/api/v1",
        quirks: &[],
    },
    Vendor {
        name: "xai",
        key_variable: "XAI_API_KEY",
        url_variable: "XAI_BASE_URL",
        origin: "https://api.x.ai",
        path: "/v1",
        quirks: &[],
    },
];

impl Vendor {
    fn define(&self, variables: Variables) -> Definition {
        let mut base_url = variables(self.url_variable).unwrap_or_else(|| self.origin.to_owned());
        // Some SDKs take the address with its path, and others without.
        if let Ok(mut url) = Url::parse(&base_url)
            && url.path() == "/"
        {
            url.set_path(self.path);
            base_url = url.into();
        }
        Definition {
            name: self.name.to_owned(),
            origins: vec![("base_url", self.url_variable)],
            config: ProviderConfig {
                protocol: Some(Protocol::Chat),
                base_url: Some(base_url),
                api_key_env: Some(self.key_variable.to_owned()),
                quirks: self.quirks.to_vec(),
                ..Default::default()
            },
            ..Default::default()
        }
    }
}

fn ollama(variables: Variables) -> Definition {
    let host = variables("OLLAMA_HOST");
    Definition {
        name: "ollama".to_owned(),
        origins: vec![("base_url", "OLLAMA_HOST")],
        is_key_optional: true,
        is_assumed: host.is_none(),
        config: ProviderConfig {
            protocol: Some(Protocol::Chat),
            base_url: Some(ollama_url(host.as_deref().unwrap_or_default())),
            // The key is for a hosted Ollama, not for whatever listens on the usual port.
            api_key_env: host.is_some().then(|| "OLLAMA_API_KEY".to_owned()),
            ..Default::default()
        },
        ..Default::default()
    }
}

/// `OLLAMA_HOST` is also where Ollama listens, so it may lack its scheme, its host or its port.
fn ollama_url(host: &str) -> String {
    let mut url = host.trim_end_matches('/').to_owned();
    if !host.contains("://") {
        let (authority, path) = url.split_at(url.find('/').unwrap_or(url.len()));
        let port = authority.rsplit_once(':').and_then(|(it, port)| Some((it, port.parse().ok()?)));
        let (name, port) = port.unwrap_or((authority, OLLAMA_PORT));
        let name = if matches!(name, "" | "0.0.0.0" | "[::]") { "127.0.0.1" } else { name };
        url = format!("http://{name}:{port}{path}");
    }
    format!("{}/v1", url.trim_end_matches("/v1"))
}

fn clouds(variables: Variables) -> [Definition; 4] {
    // The first that is set, or else the first, for errors to name.
    let either = |first, second| match (variables(first), variables(second)) {
        (None, Some(_)) => second,
        _ => first,
    };
    let cloud = |name: &str, cloud, key: Option<&str>, origins: &[(&'static str, &'static str)]| {
        let read = |key| variables(origins.iter().find(|(known, _)| *known == key)?.1);
        Definition {
            name: name.to_owned(),
            origins: origins.to_vec(),
            config: ProviderConfig {
                cloud: Some(cloud),
                base_url: read("base_url"),
                region: read("region"),
                project: read("project"),
                resource: read("resource"),
                api_key_env: key.filter(|key| variables(key).is_some()).map(str::to_owned),
                ..Default::default()
            },
            ..Default::default()
        }
    };

    let bedrock = cloud(
        "bedrock",
        Cloud::Bedrock,
        Some("AWS_BEARER_TOKEN_BEDROCK"),
        &[
            ("base_url", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL"),
            ("region", either("AWS_REGION", "AWS_DEFAULT_REGION")),
        ],
    );
    let vertex = cloud(
        "vertex",
        Cloud::Vertex,
        None,
        &[
            ("base_url", "ANTHROPIC_VERTEX_BASE_URL"),
            ("region", "CLOUD_ML_REGION"),
            ("project", either("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")),
        ],
    );
    let foundry = cloud(
        "foundry",
        Cloud::Foundry,
        Some("ANTHROPIC_FOUNDRY_API_KEY"),
        &[("base_url", "ANTHROPIC_FOUNDRY_BASE_URL"), ("resource", "ANTHROPIC_FOUNDRY_RESOURCE")],
    );
    let azure_key = either("AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY");
    let mut azure =
        cloud("azure", Cloud::Azure, Some(azure_key), &[("base_url", "AZURE_OPENAI_ENDPOINT")]);
    azure.is_token = azure_key == "AZURE_OPENAI_AD_TOKEN";
    [bedrock, vertex, foundry, azure]
}
