//! Decides which of a model's earlier reasoning goes back to it.
//!
//! Reasoning goes only to the model that wrote it. Claude's is also bound to everything before it,
//! so it is dropped when an epoch ends. Other models need theirs back even after a pruning, and
//! Gemini and DeepSeek reject a call that comes without any. A model may be behind a router or an
//! alias, so it is known by its name or by what it sent.

use berth_api::v1::ContentBlock;
use serde_json::Value;

use crate::Reply;
use crate::conversation::ProviderData;
use crate::protocol::{Protocol, text};
use crate::settings::split_name;

/// Notes in the reply's provider data that `model` wrote it.
pub(crate) fn attribute(mut reply: Reply, model: &str) -> Reply {
    for ContentBlock { provider_json, .. } in &mut reply.content {
        if let Some(fields) = provider_json.strip_suffix('}') {
            *provider_json = format!(r#"{fields},"model":{}}}"#, Value::from(model));
        }
    }
    reply
}

/// The model that a request is for.
pub(crate) struct Recipient<'a> {
    name: &'a str,
    protocol: Protocol,
    /// In lower case, without the provider.
    model: String,
}

impl<'a> Recipient<'a> {
    pub fn new(name: &'a str, protocol: Protocol) -> Self {
        Self { name, protocol, model: split_name(name).1.to_lowercase() }
    }

    /// Whether it is sent `kept`, which `is_current` if it is from this epoch.
    pub fn takes(&self, kept: &ProviderData, is_current: bool) -> bool {
        kept.protocol == self.protocol.name()
            && match &kept.model {
                Some(author) => author == self.name && (is_current || !self.binds(kept)),
                None => is_current,
            }
    }

    pub fn is_gemini(&self) -> bool {
        self.model.contains("gemini")
    }

    /// The distilled models are others' in all but name, and some of their hosts reject
    /// `reasoning_content`.
    pub fn is_deepseek(&self) -> bool {
        self.model.contains("deepseek") && !self.model.contains("distill")
    }

    fn binds(&self, kept: &ProviderData) -> bool {
        if self.is_gemini() || self.is_deepseek() {
            return false;
        }
        let details = kept.reasoning_details.map(|details| serde_json::from_str(details.get()));
        let details: Vec<Value> = details.and_then(Result::ok).unwrap_or_default();
        let is_claudes = |detail: &Value| match text(&detail["format"]) {
            "" | "unknown" => !text(&detail["signature"]).is_empty(),
            format => format.starts_with("anthropic"),
        };
        self.protocol == Protocol::Anthropic
            || self.model.contains("claude")
            || details.iter().any(is_claudes)
    }
}
