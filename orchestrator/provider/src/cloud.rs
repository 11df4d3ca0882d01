//! How each cloud's address and requests differ from those of the model's own vendor.

use std::collections::BTreeMap;

use reqwest::Url;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use crate::config::{ConfigError, ConfigProblem, Definition};
use crate::protocol::Protocol;

/// Vertex's name for the version of Messages that Berth speaks.
const VERTEX_VERSION: &str = "vertex-2023-10-16";

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Cloud {
    Bedrock,
    Vertex,
    Foundry,
    Azure,
}

/// Whose credentials a cloud takes when it is given no key.
pub(crate) enum Identity {
    Aws { region: String, profile: Option<String> },
    Google,
    Entra,
}

#[derive(Debug, thiserror::Error)]
#[error("a model on Vertex is named with letters, digits and `-_.@` only")]
pub(crate) struct InvalidModel;

/// Rejects the keys of a table that would have no effect.
pub(crate) fn check_keys(definition: &Definition) -> Result<(), ConfigError> {
    let config = &definition.config;
    let (allowed, context): (&[&str], _) = match config.cloud {
        None => (&["protocol"], "without `cloud`"),
        Some(Cloud::Bedrock) if config.api_key_env.is_some() => (&["region"], "here"),
        Some(Cloud::Bedrock) => (&["region", "profile"], "to this cloud"),
        Some(Cloud::Vertex) => (&["region", "project"], "to this cloud"),
        Some(Cloud::Foundry) if config.base_url.is_none() => (&["resource"], "to this cloud"),
        Some(Cloud::Foundry) => (&[], "beside an address"),
        Some(Cloud::Azure) => (&[], "to this cloud"),
    };
    let keys = [
        ("protocol", config.protocol.is_some()),
        ("region", config.region.is_some()),
        ("project", config.project.is_some()),
        ("resource", config.resource.is_some()),
        ("profile", config.profile.is_some()),
    ];
    match keys.into_iter().find(|(key, is_set)| *is_set && !allowed.contains(key)) {
        Some((key, _)) => Err(definition.invalid(key, ConfigProblem::Unused(context))),
        None => Ok(()),
    }
}

impl Cloud {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bedrock => "bedrock",
            Self::Vertex => "vertex",
            Self::Foundry => "foundry",
            Self::Azure => "azure",
        }
    }

    pub fn protocol(self) -> Protocol {
        match self {
            Self::Bedrock | Self::Vertex | Self::Foundry => Protocol::Anthropic,
            Self::Azure => Protocol::Responses,
        }
    }

    pub fn key_headers(self) -> &'static [&'static str] {
        match self {
            Self::Bedrock | Self::Vertex => &["authorization"],
            Self::Foundry => &["x-api-key", "api-key"],
            Self::Azure => &["api-key"],
        }
    }

    pub fn identity(self, definition: &Definition) -> Result<Identity, ConfigError> {
        Ok(match self {
            Self::Bedrock => Identity::Aws {
                region: region(definition)?.to_owned(),
                profile: definition.config.profile.clone(),
            },
            Self::Vertex => Identity::Google,
            Self::Foundry | Self::Azure => Identity::Entra,
        })
    }

    /// The address for a definition with no `base_url`.
    pub fn base_url(self, definition: &Definition) -> Result<String, ConfigError> {
        Ok(match self {
            Self::Bedrock => {
                format!("https://bedrock-mantle.{}.api.aws/anthropic", region(definition)?)
            }
            Self::Vertex => match region(definition)? {
                "global" => "https://aiplatform.googleapis.com/v1".to_owned(),
                area @ ("us" | "eu") => format!("https://aiplatform.{area}.rep.googleapis.com/v1"),
                region => format!("https://{region}-aiplatform.googleapis.com/v1"),
            },
            Self::Foundry => {
                let resource = &definition.config.resource;
                let resource = identifier(definition, "resource", resource, "my-resource", "-")?;
                format!("https://{resource}.services.ai.azure.com/anthropic")
            }
            Self::Azure => return Err(definition.invalid("base_url", ConfigProblem::Unset)),
        })
    }

    /// The path of a call, from the path of the base URL with no final slash.
    pub fn path(self, base: &str, definition: &Definition) -> Result<String, ConfigError> {
        let path = self.protocol().path();
        Ok(match self {
            Self::Bedrock | Self::Foundry => format!("{base}{path}"),
            Self::Vertex => {
                let region = region(definition)?;
                // An old project's id can start with a domain, as in `example.com:project`.
                let project = &definition.config.project;
                let project = identifier(definition, "project", project, "my-project", "-.:")?;
                format!("{base}/projects/{project}/locations/{region}/publishers/anthropic/models")
            }
            // Azure's portal shows the endpoint both with and without this path.
            Self::Azure => {
                let base = base.trim_end_matches("/openai/v1").trim_end_matches("/openai");
                format!("{base}/openai/v1{path}")
            }
        })
    }
}

/// Vertex takes the model in the path. A client chooses it, so it must stay one plain segment.
pub(crate) fn vertex_url(models: &Url, model: &str) -> Result<Url, InvalidModel> {
    if !is_name(model, "-_.@") {
        return Err(InvalidModel);
    }
    let mut url = models.clone();
    url.set_path(&format!("{}/{model}:streamRawPredict", models.path()));
    Ok(url)
}

/// Vertex takes the version in the body, and refuses a `model` there.
pub(crate) fn vertex_body(body: &[u8]) -> serde_json::Result<Vec<u8>> {
    let version = to_raw_value(VERTEX_VERSION)?;
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(body)?;
    fields.remove("model");
    fields.entry("anthropic_version".to_owned()).or_insert(&version);
    serde_json::to_vec(&fields)
}

fn region(definition: &Definition) -> Result<&str, ConfigError> {
    let is_google = definition.config.cloud == Some(Cloud::Vertex);
    let example = if is_google { "us-east5" } else { "us-east-1" };
    identifier(definition, "region", &definition.config.region, example, "-")
}

/// A required value that becomes part of an address, and so must not be able to change the rest.
fn identifier<'a>(
    definition: &Definition,
    key: &str,
    value: &'a Option<String>,
    example: &'static str,
    punctuation: &str,
) -> Result<&'a str, ConfigError> {
    match value {
        None => Err(definition.invalid(key, ConfigProblem::Unset)),
        Some(value) if is_name(value, punctuation) => Ok(value),
        Some(_) => Err(definition.invalid(key, ConfigProblem::Identifier(example))),
    }
}

fn is_name(text: &str, punctuation: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
