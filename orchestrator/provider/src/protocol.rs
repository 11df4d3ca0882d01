//! Dispatches encoding and decoding to one of the three protocols, and holds what they share.

use serde::Deserialize;
use serde_json::Value;

use crate::config::Quirk;
use crate::conversation::Conversation;
use crate::draft::Draft;
use crate::error::{ApiError, CallError, Malformed};
use crate::{Request, anthropic, chat, prompted_tools, responses, settings};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub(crate) enum Protocol {
    #[serde(rename = "anthropic")]
    Anthropic,
    #[serde(rename = "openai")]
    Responses,
    #[serde(rename = "openai-chat")]
    Chat,
}

impl Protocol {
    /// As the config file and `provider_json` spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Anthropic => "anthropic",
            Self::Responses => "openai",
            Self::Chat => "openai-chat",
        }
    }

    /// What the vendor's SDK adds to a base URL.
    pub fn path(self) -> &'static str {
        match self {
            Self::Anthropic => "/v1/messages",
            Self::Responses => "/responses",
            Self::Chat => "/chat/completions",
        }
    }

    pub fn key_header(self) -> &'static str {
        match self {
            Self::Anthropic => "x-api-key",
            Self::Responses | Self::Chat => "authorization",
        }
    }

    /// The body of a request.
    pub fn encode(self, request: &Request, quirks: &[Quirk]) -> serde_json::Result<Vec<u8>> {
        let request = &*prompted_tools::adapt(request, self);
        let conversation = Conversation::new(request, self, quirks);
        let encode = match self {
            Self::Anthropic => anthropic::encode,
            Self::Responses => responses::encode,
            Self::Chat => chat::encode,
        };
        encode(request, &conversation, quirks)
    }

    /// Adds the data of one server-sent event to the reply.
    pub fn decode(self, data: &str, draft: &mut Draft) -> Result<(), CallError> {
        if data.trim() == "[DONE]" {
            if self == Self::Chat {
                draft.stop.get_or_insert(berth_api::v1::ModelStop::Finished);
            }
            draft.ended = true;
            return Ok(());
        }
        let event: Value = serde_json::from_str(data).map_err(Malformed::NotJson)?;
        if event["type"] == "error" || !event["error"].is_null() {
            return Err(ApiError::from_json(&event).into());
        }
        match self {
            Self::Anthropic => anthropic::decode(&event, draft),
            Self::Responses => responses::decode(&event, draft),
            Self::Chat => chat::decode(&event, draft),
        }
    }
}

/// The top-level fields of a request that come from its settings: `own`, the ones that every
/// protocol names alike, then `extra_json` as a JSON merge patch.
pub(crate) fn options(request: &Request, own: Value) -> Value {
    let settings = &request.settings;
    let mut options = serde_json::json!({ "model": settings::split_name(&settings.name).1 });
    merge(&mut options, own);
    merge(
        &mut options,
        serde_json::json!({
            "stream": true,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
        }),
    );
    if let Ok(extra) = settings::extra_fields(settings) {
        merge(&mut options, Value::Object(extra));
    }
    options
}

/// RFC 7396: objects merge, and null removes.
fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(fields), Value::Object(patch)) => {
            for (name, value) in patch {
                if value.is_null() {
                    fields.shift_remove(&name);
                } else {
                    merge(fields.entry(name).or_insert(Value::Null), value);
                }
            }
        }
        (target, patch) => *target = patch,
    }
}

/// A field's text. Servers differ in whether they leave a field out, or send it null or empty.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
