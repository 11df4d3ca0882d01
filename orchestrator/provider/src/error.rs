//! Classifies a failed model call as transient, permanent or a context overflow, and explains it to
//! the user. Text quoted from the server is truncated, and has no secrets or control characters.

use std::error::Error;
use std::iter;
use std::time::{Duration, SystemTime};

use berth_api::v1::ModelFailure::{self, ContextOverflow, Permanent, Transient};
use berth_api::v1::Usage;
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::Failure;
use crate::draft::{MAX_PARTS, MAX_REPLY_BYTES};
use crate::endpoint::{Endpoint, Key};
use crate::protocol::text;

const MAX_QUOTED_CHARACTERS: usize = 600;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(crate) enum CallError {
    MissingKey(String),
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
    should_retry: Option<bool>,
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
        Self {
            status: error["code"].as_u64().filter(|c| (400..600).contains(c)).map(|c| c as u16),
            codes: codes.filter(|code| !matches!(*code, "" | "error")).map(str::to_owned).collect(),
            message: message.map_or_else(|| error.to_string(), str::to_owned),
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
        let header = |name| headers.get(name)?.to_str().ok();
        let seconds = |name, per_second: f64| {
            Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? / per_second).ok()
        };
        let date = || httpdate::parse_http_date(header("retry-after")?).ok();
        error.should_retry = header("x-should-retry").and_then(|value| value.parse().ok());
        error.retry_after = seconds("retry-after-ms", 1000.0)
            .or_else(|| seconds("retry-after", 1.0))
            .or_else(|| date()?.duration_since(now).ok())
            .map(|wait| wait.min(MAX_RETRY_AFTER));
        error
    }

    /// The status that an error of this kind has when it is not inside a stream.
    fn effective_status(&self) -> u16 {
        let has = |part: &str| self.codes.iter().any(|code| code.contains(part));
        match self.status {
            _ if has("insufficient_quota") || has("billing") => 402,
            _ if has("model_not_found") => 404,
            Some(status) => status,
            None if has("authentication") => 401,
            None if has("permission") => 403,
            None if has("invalid") || has("policy") || has("image") => 400,
            None => 500,
        }
    }

    fn advice(&self, endpoint: &Endpoint) -> (ModelFailure, String) {
        if self.is_overflow() {
            let advice = "The conversation does not fit the model";
            return (ContextOverflow, advice.to_owned());
        }
        let url = &endpoint.url_setting;
        let (kind, advice) = match (self.effective_status(), &endpoint.key) {
            (401 | 403, Key::Sent(variable)) => (
                Permanent,
                format!("Check that the key in {variable} is right and may use this model."),
            ),
            (401 | 403, Key::Missing(setting) | Key::Unset(setting)) => {
                (Permanent, format!("No key was sent: set {setting}, and restart Berth."))
            }
            (402, _) => (Permanent, "Check the account's credit with the provider.".to_owned()),
            (404, _) => (Permanent, format!("Check the model's name, and {url}.")),
            (..=399 | 405, _) => (Permanent, format!("That is not a model's stream: check {url}.")),
            (408 | 409 | 429 | 500.., _) => (Transient, "Try again later.".to_owned()),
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
        if error.is_connect() {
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
        let mut retry_after = None;
        let (kind, message) = match self {
            Self::MissingKey(variable) => {
                (Permanent, format!("there is no key. Set {variable}, and restart Berth."))
            }
            Self::Unreachable(cause) => (
                Transient,
                format!(
                    "cannot reach {address}: {}. Check that the server is running, and {url}.",
                    quote(&cause)
                ),
            ),
            Self::IdleTimeout(timeout) => (
                Transient,
                format!(
                    "{address} sent nothing for {timeout:?}. If the model is that slow, raise \
                     --model-idle-timeout."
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
                Transient,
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
                retry_after = error.retry_after;
                let (kind, advice) = error.advice(endpoint);
                let status = error.status.map_or("with an error".to_owned(), |s| s.to_string());
                let code = error.codes.last().map(|code| format!(" ({})", quote(code)));
                let code = code.unwrap_or_default();
                let said = quote(&error.message);
                (kind, format!("{address} answered {status}{code}: {said}. {advice}"))
            }
        };
        Failure { kind, message: format!("{model}: {message}"), retry_after, usage }
    }
}
