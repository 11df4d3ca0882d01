//! Adds an endpoint's credentials to a request: its key, or what a cloud's chain gives.
//!
//! A *chain* is the list of places where a cloud's SDKs look for credentials. It can read files, run
//! programs and call a metadata service, so nothing touches it until a request needs it.

mod aws;
mod cache;
mod entra;
mod google;

use std::collections::VecDeque;
use std::error::Error;
use std::iter;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use berth_api::v1::ModelFailure::{Permanent, Transient, Unreachable};
use parking_lot::Mutex;
use reqwest::Request;
use reqwest::header::AUTHORIZATION;

use self::aws::Aws;
use self::entra::Entra;
use self::google::Google;
use crate::cloud::Identity;
use crate::config::Variables;
use crate::endpoint::{Endpoint, Key, secret_value};
use crate::error::CallError;

const FETCH_TIMEOUT: Duration = Duration::from_secs(30);
/// More than are issued while one call lasts.
const MAX_MASKED_TOKENS: usize = 16;
/// What the chains send to a token service, which may echo it.
const SECRET_VARIABLES: [&str; 5] = [
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_CLIENT_SECRET",
    "IDENTITY_HEADER",
];

impl Endpoint {
    /// Adds the headers and the credentials to a request for this endpoint's own server. A
    /// signature covers the whole request, so nothing may change afterwards.
    pub async fn authorize(&self, request: &mut Request) -> Result<(), CallError> {
        request.headers_mut().extend(self.headers.clone());
        match &self.key {
            Key::Missing(variable) => Err(CallError::MissingKey(variable.clone())),
            Key::Chain(chain) => chain.authorize(request).await,
            Key::Sent(_) | Key::Unset(_) | Key::Tenant => Ok(()),
        }
    }
}

pub(crate) struct Chain {
    source: Source,
    has_worked: AtomicBool,
    configured_secrets: Vec<String>,
    recent_tokens: Mutex<VecDeque<String>>,
}

enum Source {
    Aws(Aws),
    Google(Google),
    Entra(Entra),
}

impl Chain {
    pub fn new(identity: Identity, variables: Variables) -> Self {
        let source = match identity {
            Identity::Aws { region, profile } => Source::Aws(Aws::new(region, profile)),
            Identity::Google => Source::Google(Google::default()),
            Identity::Entra => Source::Entra(Entra::new(variables)),
        };
        Self {
            source,
            has_worked: AtomicBool::new(false),
            configured_secrets: SECRET_VARIABLES.into_iter().filter_map(variables).collect(),
            recent_tokens: Mutex::default(),
        }
    }

    pub fn name(&self) -> &'static str {
        match self.source {
            Source::Aws(_) => "AWS's credential chain",
            Source::Google(_) => "Google's application default credentials",
            Source::Entra(_) => "Azure's credential chain",
        }
    }

    /// The values to mask in errors.
    pub fn secrets(&self) -> Vec<String> {
        self.recent_tokens.lock().iter().chain(&self.configured_secrets).cloned().collect()
    }

    /// Has credentials that a server refused replaced, unless they already were after `time`.
    pub fn refused(&self, time: Instant) {
        match &self.source {
            Source::Aws(aws) => aws.cache.refused(time),
            Source::Google(google) => google.cache.refused(time),
            Source::Entra(entra) => entra.cache.refused(time),
        }
    }

    async fn authorize(&self, request: &mut Request) -> Result<(), CallError> {
        let (token, advice) = match &self.source {
            Source::Aws(aws) => (aws.sign(request).await, aws::ADVICE),
            Source::Google(google) => (set_bearer(request, google.token().await), google::ADVICE),
            Source::Entra(entra) => (set_bearer(request, entra.token().await), entra::ADVICE),
        };
        let token = token.map_err(|failure| self.explain(failure, advice))?;
        self.has_worked.store(true, Ordering::Relaxed);
        let mut recent = self.recent_tokens.lock();
        if !recent.contains(&token) {
            recent.push_front(token);
            recent.truncate(MAX_MASKED_TOKENS);
        }
        Ok(())
    }

    fn explain(&self, FetchError { kind, cause }: FetchError, advice: &'static str) -> CallError {
        let (kind, advice) = match kind {
            Kind::Refused => (Permanent, advice),
            // A session that has had replies before a restart takes this for an outage.
            Kind::NotFound if !self.has_worked.load(Ordering::Relaxed) => (Unreachable, advice),
            Kind::NotFound | Kind::Outage => (Transient, "Try again later."),
        };
        CallError::Credentials { kind, cause, advice }
    }
}

fn set_bearer(
    request: &mut Request,
    token: Result<String, FetchError>,
) -> Result<String, FetchError> {
    let token = token?;
    let value = secret_value(&format!("Bearer {token}"));
    let value = value.map_err(|problem| FetchError::refused(format!("the token {problem}")))?;
    request.headers_mut().insert(AUTHORIZATION, value);
    Ok(token)
}

/// Why a chain gave no credentials.
#[derive(Clone, Debug)]
struct FetchError {
    kind: Kind,
    cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// A token service answered that it is down or busy.
    Outage,
    /// The credentials or their settings are wrong.
    Refused,
    /// Nothing answered. That is an outage if the chain has worked before, and otherwise means that
    /// this machine has no credentials.
    NotFound,
}

impl Kind {
    fn of_status(status: u16) -> Self {
        if matches!(status, 408 | 429 | 500..) { Self::Outage } else { Self::Refused }
    }
}

impl FetchError {
    fn new(kind: Kind, error: &(dyn Error + 'static)) -> Self {
        let mut cause = String::new();
        for text in causes(error).map(ToString::to_string) {
            // Some errors repeat their source.
            if !cause.contains(text.trim()) {
                cause = if cause.is_empty() { text } else { format!("{cause}: {text}") };
            }
        }
        Self { kind, cause }
    }

    fn refused(cause: impl Into<String>) -> Self {
        Self { kind: Kind::Refused, cause: cause.into() }
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

async fn with_timeout<T>(
    fetch: impl Future<Output = Result<T, FetchError>>,
) -> Result<T, FetchError> {
    tokio::time::timeout(FETCH_TIMEOUT, fetch).await.unwrap_or_else(|_| {
        Err(FetchError { kind: Kind::NotFound, cause: format!("no answer in {FETCH_TIMEOUT:?}") })
    })
}
