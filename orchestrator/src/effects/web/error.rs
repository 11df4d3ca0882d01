//! How a web tool can fail. The messages are written for the model.

use std::time::Duration;

use berth_api::sandbox::v1::BlockedRequest;
use berth_shared::egress::{Refusal, advice};
use reqwest::StatusCode;
use url::{ParseError, Url};

use super::client::{MAX_REDIRECTS, MAX_URL_BYTES};
use crate::effects::images::ImageError;

/// A failed call, by how far it got. That decides what the model is told about side effects.
pub enum Failure {
    Unsent(WebError),
    Unanswered(WebError),
    /// The server responded, but the response is unusable.
    Answered(WebError),
}

#[derive(Debug, thiserror::Error)]
pub enum WebError {
    #[error("the url is not an address such as https://example.com: {0}")]
    InvalidUrl(ParseError),
    #[error("search_url: {0}")]
    InvalidSearchUrl(ParseError),
    #[error("the query is empty")]
    EmptyQuery,
    #[error("the address is over {MAX_URL_BYTES} bytes long")]
    UrlTooLong,
    #[error("{0} is not an http or https address")]
    NotHttp(Box<Url>),
    #[error("{refusal}. {}", advice(.request).trim_end_matches('.'))]
    Forbidden { refusal: Refusal, request: BlockedRequest },
    /// The HTTP client could not be built, for the reason given.
    #[error("{0}")]
    NoClient(String),
    #[error("no answer from {origin}: {cause}")]
    Transport { origin: String, cause: String },
    #[error("it took over {}", humantime::format_duration(*.0))]
    Timeout(Duration),
    #[error("{url} redirects to a bad address: {error}")]
    InvalidRedirect { url: Box<Url>, error: ParseError },
    #[error("there were over {MAX_REDIRECTS} redirects")]
    TooManyRedirects,
    #[error("{url} came compressed with {encoding}; download it with a command")]
    Compressed { url: Box<Url>, encoding: String },
    #[error("{url} is not text (HTTP {status}, {content_type:?}); download it with a command")]
    NotText { url: Box<Url>, status: StatusCode, content_type: String },
    #[error("{0} is too complex to turn into text; download it with a command")]
    TooComplex(Box<Url>),
    #[error("{url} is not shown: {error}")]
    Image { url: Box<Url>, error: ImageError },
    #[error(
        "the environment's search_url answered HTTP {0} with no list of results; it must allow format=json"
    )]
    NoResultList(StatusCode),
}

impl WebError {
    pub fn transport(url: &Url, error: &reqwest::Error) -> Self {
        let cause = anyhow::Chain::new(error).last().map(ToString::to_string).unwrap_or_default();
        Self::Transport { origin: url.origin().ascii_serialization(), cause }
    }
}
