//! What a server asks of a person (an *elicitation*), and the answer, as the protocol has them.

use berth_api::v1::{InputAction, InputAnswered, InputRequested};
use berth_machine::patterns::{self, SchemaError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use crate::secrets::Secrets;

pub const METHOD: &str = "elicitation/create";
const MAX_BYTES: usize = 64 << 10;

/// It has either a schema or a URL.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Prompt {
    message: String,
    schema_json: String,
    url: String,
}

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error("it is over {} KiB", MAX_BYTES >> 10)]
    TooLarge,
    #[error("it has no message")]
    NoMessage,
    #[error("its mode is neither form nor url")]
    UnknownMode,
    #[error("its url is not an http or https address")]
    InvalidUrl,
    #[error("its requestedSchema does not describe an object")]
    NotAnObject,
    #[error("its requestedSchema {0}")]
    InvalidSchema(#[from] SchemaError),
}

impl Prompt {
    pub fn parse(params: &Value) -> Result<Self, PromptError> {
        if params.to_string().len() > MAX_BYTES {
            return Err(PromptError::TooLarge);
        }
        let message = params["message"].as_str().ok_or(PromptError::NoMessage)?.into();
        match params["mode"].as_str() {
            None | Some("form") => {
                let schema = &params["requestedSchema"];
                if schema["type"] != "object" {
                    return Err(PromptError::NotAnObject);
                }
                let schema_json = schema.to_string();
                patterns::form(&schema_json)?;
                Ok(Self { message, schema_json, ..Self::default() })
            }
            Some("url") => {
                // Parsing spells out a host that only looks like another.
                let url = params["url"].as_str().and_then(|url| Url::parse(url).ok());
                let url = url.filter(|url| ["http", "https"].contains(&url.scheme()));
                let url = url.ok_or(PromptError::InvalidUrl)?.into();
                Ok(Self { message, url, ..Self::default() })
            }
            Some(_) => Err(PromptError::UnknownMode),
        }
    }
}

impl From<Prompt> for InputRequested {
    fn from(Prompt { message, schema_json, url }: Prompt) -> Self {
        Self { message, schema_json, url, ..Self::default() }
    }
}

/// The answer as the server gets it. `None` if it was sealed under a key that has been lost.
pub fn response(answer: &InputAnswered, secrets: &Secrets) -> Option<Value> {
    Some(match answer.action() {
        InputAction::Accept if answer.content_json.is_empty() => json!({ "action": "accept" }),
        InputAction::Accept => {
            let exact = match &*answer.sealed_content {
                [] => answer.content_json.clone(),
                sealed => secrets.open(sealed)?,
            };
            json!({ "action": "accept", "content": serde_json::from_str::<Value>(&exact).ok()? })
        }
        InputAction::Decline => json!({ "action": "decline" }),
        InputAction::Cancel | InputAction::Unspecified => dismissal(),
    })
}

pub fn dismissal() -> Value {
    json!({ "action": "cancel" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_no_client_could_safely_show_is_refused() {
        let page = |url| json!({ "mode": "url", "message": "Go", "url": url });
        let form = |schema| json!({ "message": "Fill", "requestedSchema": schema });
        for (params, problem) in [
            (json!(7), "no message"),
            (json!({ "mode": "voice", "message": "Say" }), "neither form nor url"),
            (page("javascript:alert(1)"), "not an http"),
            (page("file:///etc/passwd"), "not an http"),
            (form(json!(true)), "not describe an object"),
            (form(json!({ "type": "object", "required": 1 })), "not a JSON Schema"),
            (form(json!({ "type": "object", "title": "x".repeat(MAX_BYTES) })), "over 64 KiB"),
        ] {
            let error = Prompt::parse(&params).unwrap_err().to_string();
            assert!(error.contains(problem), "{error}");
        }
        let look_alike = Prompt::parse(&page("https://аpple.example/a")).unwrap();
        assert_eq!(look_alike.url, "https://xn--pple-43d.example/a");
    }
}
