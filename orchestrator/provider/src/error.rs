//! Classifies a failed model call by what could make it succeed, and explains it to the user. Text
//! quoted from the server is truncated, and has no secrets or control characters.

use std::error::Error;
use std::iter;
use std::time::{Duration, SystemTime};

use berth_api::v1::ModelFailure::{self, BadReply, ContextOverflow, Permanent, Transient};
use berth_api::v1::{RequestRejection, Usage};
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::Failure;
use crate::draft::{MAX_PARTS, MAX_REPLY_BYTES};
use crate::endpoint::Endpoint;
use crate::protocol::text;
use crate::wait;

const MAX_QUOTED_CHARACTERS: usize = 600;

#[derive(Debug)]
pub(crate) enum CallError {
    MissingKey(String),
    Credentials { kind: ModelFailure, cause: String, advice: &'static str },
    Unreachable(String),
    IdleTimeout(Duration),
    Disconnected(String),
    Api(ApiError),
    Malformed(Malformed),
    Unfinished,
    TooLarge,
}

/// Why a stream cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Malformed {
    #[error("an event is not UTF-8")]
    NotUtf8,
    #[error("an event is not JSON: {0}")]
    NotJson(serde_json::Error),
    #[error("a delta came before its block")]
    DeltaBeforeBlock,
    #[error("it does not match its schema")]
    SchemaMismatch,
    #[error("it is not a stream of events")]
    NotEvents,
}

impl From<Malformed> for CallError {
    fn from(problem: Malformed) -> Self {
        Self::Malformed(problem)
    }
}

/// An error that the server sent, as a response or inside a stream.
#[derive(Debug, Default)]
pub(crate) struct ApiError {
    pub status: Option<u16>,
    /// Its `type` and `code`, which servers use interchangeably.
    pub codes: Vec<String>,
    pub message: String,
    /// The whole error, with whatever details the server adds.
    pub json: Box<Value>,
    /// What [`Self::examine`] found.
    pub rejection: Option<Box<RequestRejection>>,
    pub should_retry: Option<bool>,
    retry_after: Option<Duration>,
}

impl From<ApiError> for CallError {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

impl ApiError {
    pub fn from_json(body: &Value) -> Self {
        let body = body.get(0).unwrap_or(body); // Gemini wraps it in an array.
        let error = body.get("error").filter(|error| !error.is_null()).unwrap_or(body);
        let message = error.as_str().or(error["message"].as_str());
        let codes = [text(&error["type"]), text(&error["code"])].into_iter();
        let number = error["code"].as_u64().or_else(|| text(&error["code"]).parse().ok());
        Self {
            retry_after: wait::in_body(error),
            status: number.filter(|c| (400..600).contains(c)).map(|c| c as u16),
            codes: codes.filter(|code| !matches!(*code, "" | "error")).map(str::to_owned).collect(),
            message: message.map_or_else(|| error.to_string(), str::to_owned),
            json: Box::new(error.clone()),
            ..Self::default()
        }
    }

    /// From a response that is not a stream.
    pub fn from_response(status: u16, headers: &HeaderMap, body: &str, now: SystemTime) -> Self {
        let json = serde_json::from_str(body).unwrap_or_else(|_| Value::from(body));
        let mut error = Self::from_json(&json);
        if status != 200 || json.get("error").is_none() {
            error.status = Some(status);
        }
        let should_retry = headers.get("x-should-retry").and_then(|value| value.to_str().ok());
        error.should_retry = should_retry.and_then(|value| value.parse().ok());
        error.retry_after = error.retry_after.max(wait::in_headers(headers, now));
        error
    }

    fn advice(&self, endpoint: &Endpoint) -> (ModelFailure, String) {
        // First, because such an error quotes the model, which may have written anything.
        if self.is_bad_tool_call() {
            let advice = "The model wrote a bad tool call. Try again, or use another model.";
            return (BadReply, advice.to_owned());
        }
        if let Some(rejection) = &self.rejection {
            return (ModelFailure::Rejected, crate::rejection::advice(rejection).to_owned());
        }
        if self.is_overflow() || self.is_over_whole_allowance() {
            let advice = "The conversation does not fit the model";
            return (ContextOverflow, advice.to_owned());
        }
        let url = &endpoint.url_setting;
        let (kind, advice) = match (self.effective_status(), &endpoint.key) {
            (401 | 403, key) => (Permanent, key.advice()),
            (402, _) => {
                let advice =
                    "Add credit to the account with the provider, or raise its spending limit.";
                return (Permanent, advice.to_owned());
            }
            (404, _) => (Permanent, format!("Check the model's name, and {url}.")),
            (..=399 | 405 | 501, _) => {
                (Permanent, format!("That is not a model's stream: check {url}."))
            }
            // Groq uses 498 when it is out of capacity.
            (408 | 409 | 429 | 498 | 500.., _) => (Transient, "Try again later.".to_owned()),
            _ => (Permanent, "Check the model's settings.".to_owned()),
        };
        let asked = self.should_retry.map(|retry| if retry { Transient } else { Permanent });
        (asked.unwrap_or(kind), advice)
    }
}

impl CallError {
    pub fn from_transport(error: reqwest::Error, idle_timeout: Duration) -> Self {
        let error = error.without_url();
        let causes = iter::successors(Some(&error as &dyn Error), |&error| error.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        // The second is a port on which something other than HTTP listens.
        if error.is_connect() || cause.contains("invalid HTTP") {
            Self::Unreachable(cause)
        } else if error.is_timeout() {
            Self::IdleTimeout(idle_timeout)
        } else {
            Self::Disconnected(cause)
        }
    }

    pub fn explain(self, model: &str, endpoint: &Endpoint, usage: Usage) -> Failure {
        let address = endpoint.address();
        let url = &endpoint.url_setting;
        let quote = |text: &str| {
            let masked = endpoint.mask(text);
            // The message reaches terminals, which would obey an escape sequence in it.
            let words = masked.split(|c: char| c.is_whitespace() || c.is_control());
            let words = Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ");
            words.trim_end_matches('.').chars().take(MAX_QUOTED_CHARACTERS).collect::<String>()
        };
        let (mut retry_after, mut is_rate_limit) = (None, false);
        let is_unsent = matches!(self, Self::MissingKey(_) | Self::Credentials { .. });
        let rejection = if let Self::Api(error) = &self { error.rejection.clone() } else { None };
        let (kind, message) = match self {
            Self::MissingKey(variable) => {
                (Permanent, format!("there is no key. Set {variable}, and restart Berth."))
            }
            Self::Credentials { kind, cause, advice } => {
                (kind, format!("cannot get credentials: {}. {advice}", quote(&cause)))
            }
            Self::Unreachable(cause) => (
                ModelFailure::Unreachable,
                format!(
                    "cannot reach {address}: {}. Check that the server is running, and {url}.",
                    quote(&cause)
                ),
            ),
            Self::IdleTimeout(timeout) => (
                Transient,
                format!(
                    "{address} sent nothing for {timeout:?}, apart from any pings. If the model is \
                     that slow, raise --model-idle-timeout."
                ),
            ),
            Self::Disconnected(cause) => (
                Transient,
                format!("the connection to {address} broke: {}. Try again.", quote(&cause)),
            ),
            Self::Unfinished => {
                (Transient, format!("{address} ended its stream before the reply. Try again."))
            }
            Self::Malformed(problem) => (
                BadReply,
                format!("{address} sent a reply that cannot be used: {problem}. Try again."),
            ),
            Self::TooLarge => (
                Permanent,
                format!(
                    "the reply passed the limit of {} MiB or {MAX_PARTS} blocks, or one event of \
                     its stream {} MiB. Set max_output_tokens.",
                    MAX_REPLY_BYTES >> 20,
                    crate::sse::MAX_EVENT_BYTES >> 20
                ),
            ),
            Self::Api(error) => {
                let (kind, advice) = error.advice(endpoint);
                if kind == Transient {
                    retry_after = error.retry_after;
                    is_rate_limit = error.effective_status() == 429;
                }
                let status = error.status.map_or("with an error".to_owned(), |s| s.to_string());
                let code = error.codes.last().map(|code| format!(" ({})", quote(code)));
                let code = code.unwrap_or_default();
                let said = quote(&error.message);
                (kind, format!("{address} answered {status}{code}: {said}. {advice}"))
            }
        };
        Failure {
            kind,
            message: format!("{model}: {message}"),
            retry_after,
            is_rate_limit,
            is_unsent,
            rejection,
            usage,
        }
    }
}
