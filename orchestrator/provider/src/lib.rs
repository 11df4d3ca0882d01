//! Streaming adapters for Anthropic Messages, OpenAI Responses and Chat Completions.
//!
//! Each protocol is a pure encoder and a pure decoder. A call goes through `conversation` (repairs
//! that every protocol needs), `PROTOCOL/encode`, HTTP in `providers`, `sse`, `PROTOCOL/decode`,
//! `draft` (the reply so far) and `markup` (thinking and calls in its text). `error` explains what
//! went wrong.
//!
//! Encoding is deterministic and never looks ahead, so within a context each request starts with
//! the whole of the one before. Prompt caches and signed reasoning depend on that.

mod anthropic;
mod built_in;
mod catalog;
mod chat;
mod cloud;
mod config;
mod conversation;
mod credentials;
mod draft;
mod endpoint;
mod error;
pub mod image;
mod markup;
mod media;
pub mod pdf;
mod prompted_tools;
mod protocol;
mod providers;
mod reasoning;
mod rejection;
mod response;
mod responses;
mod settings;
mod setup;
mod sse;
#[cfg(test)]
mod tests;
mod usage;
mod wait;
mod wording;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::{
    ContentBlock, ContextOpened, Message, ModelFailure, ModelSettings, ModelStop, RequestRejection,
    Usage,
};
use bytes::Bytes;

pub use catalog::{InvalidModel, ModelConfig, Wait};
pub use config::{ConfigError, ProviderConfig};
pub use endpoint::TenantKey;
pub use media::{MAX_MEDIA_BYTES, blob_ids};
pub use providers::Providers;
pub use settings::{InvalidSetting, SettingProblem};
pub use setup::Setup;

/// Everything that one model call is made from.
#[derive(Clone, Debug)]
pub struct Request {
    /// The model and how to call it.
    pub settings: ModelSettings,
    /// The system prompt and tools.
    pub context: Arc<ContextOpened>,
    /// The event that opened `context`. Reasoning that is bound to an earlier prefix is not sent.
    pub context_sequence: i64,
    /// The conversation, in which every tool call has its result.
    pub messages: Vec<Arc<Message>>,
    /// The images and documents that `messages` refer to, by blob id.
    pub images: HashMap<String, Bytes>,
    /// The same for requests that share a prefix, so that they reach the same prompt cache.
    pub cache_key: String,
    /// The key to send in place of the operator's credentials.
    pub tenant_key: Option<TenantKey>,
}

/// A piece of a reply, as it arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delta<'a> {
    Text(&'a str),
    Reasoning(&'a str),
    /// Text that is not part of the answer.
    Commentary(&'a str),
    /// The text so far has turned out to be reasoning.
    Retraction,
}

/// A whole reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    /// Its tool calls have no `call_id` yet.
    pub content: Vec<ContentBlock>,
    pub stop: ModelStop,
    pub usage: Usage,
}

/// A call that gave no reply. Any deltas that it produced must be discarded.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: ModelFailure,
    /// What went wrong and what to do. It never holds a key.
    pub message: String,
    /// How long the provider asked the caller to wait before retrying.
    pub retry_after: Option<Duration>,
    /// Whether a rate limit refused it, which other calls with the same model and key share.
    pub is_rate_limit: bool,
    /// Whether it failed before any attempt to connect, and so says nothing about the address.
    pub is_unsent: bool,
    /// For a rejected request, what the provider objects to.
    pub rejection: Option<Box<RequestRejection>>,
    /// The tokens that the call is known to have used.
    pub usage: Usage,
}
