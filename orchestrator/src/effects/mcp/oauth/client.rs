//! The HTTP client under an MCP connection. It adds the credentials to each request, and says what
//! to do when the server refuses them.
//!
//! It sends a request again only after a 401, which means that the server did not act on it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{Client, StatusCode};
use rmcp::model::{ClientJsonRpcMessage, ClientRequest, JsonRpcMessage, JsonRpcRequest};
use rmcp::transport::AuthError;
use rmcp::transport::common::client_side_sse::BoxedSseResponse;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClient, StreamableHttpPostResponse, StreamableHttpResponseLimits,
};

use super::redact::Redactor;
use super::refresh::OpenGrant;
use super::{Credentials, GrantError, Refresher, login_command};
use crate::effects::mcp::http::{HttpError, MAX_MESSAGE_BYTES};
use crate::effects::mcp::tool_pages::Pages;
use crate::store::GrantKey;

/// Allows for a token that another session has just replaced, and for a refresh after that.
const MAX_SENDS: usize = 3;

type Headers = HashMap<HeaderName, HeaderValue>;

#[derive(Clone)]
pub struct Authorized {
    http: Client,
    credentials: Credentials,
    refresher: Arc<Refresher>,
    redactor: Redactor,
    pages: Pages,
}

impl Authorized {
    pub fn new(http: Client, credentials: Credentials, refresher: Arc<Refresher>) -> Self {
        Self {
            http,
            credentials,
            refresher,
            redactor: Redactor::default(),
            pages: Pages::default(),
        }
    }

    /// `request` sends the request with the bearer token that it is given.
    async fn send<T, F>(
        &self,
        url: &str,
        request: impl Fn(Option<String>) -> F,
    ) -> Result<T, HttpError>
    where
        F: Future<Output = Result<T, HttpError>>,
    {
        match &self.credentials {
            Credentials::Grant { key, .. } => self.send_with_grant(key, request).await,
            Credentials::Token(token) => request(Some(token.clone())).await.map_err(|error| {
                if_refused(error, "it refused the credentials; check its token_secret".into())
            }),
            Credentials::None { vault } => request(None)
                .await
                .map_err(|error| if_refused(error, no_grant(url, vault.as_deref()))),
        }
    }

    async fn send_with_grant<T, F>(
        &self,
        key: &GrantKey,
        request: impl Fn(Option<String>) -> F,
    ) -> Result<T, HttpError>
    where
        F: Future<Output = Result<T, HttpError>>,
    {
        let unusable = |error: GrantError| not_sent(error.with_advice(key));
        let mut grant = self.refresher.read(key).await.map_err(unusable)?;
        let mut has_refreshed = false;
        for sends in 1..=MAX_SENDS {
            self.redactor.add(&grant.credentials);
            match request(Some(grant.credentials.access_token.clone())).await {
                Ok(response) => return Ok(response),
                Err(error) if grant.credentials.static_token => {
                    let vault = &key.vault;
                    let advice = format!(
                        "it refused the token that the vault {vault:?} has for it; update that credential"
                    );
                    return Err(self.explain(if_refused(error, advice), &grant));
                }
                Err(error) if !is_unauthorized(&error) => return Err(self.explain(error, &grant)),
                Err(_) => {}
            }
            let mut latest = self.refresher.read(key).await.map_err(unusable)?;
            if latest.stored.tokens.version == grant.stored.tokens.version {
                if has_refreshed || sends == MAX_SENDS || grant.credentials.refresh_token.is_empty()
                {
                    break;
                }
                self.refresher.refresh(&grant).await.map_err(unusable)?;
                has_refreshed = true;
                latest = self.refresher.read(key).await.map_err(unusable)?;
            }
            grant = latest;
        }
        Err(unusable(GrantError::Refused))
    }

    fn explain(&self, error: HttpError, grant: &OpenGrant) -> HttpError {
        let redact = |text: String| self.redactor.text(&text).unwrap_or(text);
        match error {
            HttpError::InsufficientScope(refusal) => {
                // A login replaces the grant, so it must ask for the old scopes too.
                let needed = refusal.required_scope.unwrap_or_default();
                let granted = grant.stored.scopes.iter().map(String::as_str);
                let mut scopes = Vec::from_iter(granted.chain(needed.split_whitespace()));
                scopes.sort_unstable();
                scopes.dedup();
                let GrantKey { vault, server_url, .. } = &grant.stored.key;
                let login = login_command(vault, server_url, &scopes);
                not_sent(redact(format!("its OAuth grant does not allow this; run `{login}`")))
            }
            HttpError::UnexpectedServerResponse(text) => {
                HttpError::UnexpectedServerResponse(redact(text.into()).into())
            }
            other => other,
        }
    }
}

fn no_grant(url: &str, vault: Option<&str>) -> String {
    let login = login_command(vault.unwrap_or("VAULT"), url, &[]);
    let then = if vault.is_some() { "" } else { " and start a session with that vault" };
    format!("it needs credentials; run `{login}`{then}, or give it a token_secret")
}

/// Replaces the server's refusal of the credentials with `advice`.
fn if_refused(error: HttpError, advice: String) -> HttpError {
    if is_unauthorized(&error) || matches!(error, HttpError::InsufficientScope(_)) {
        return not_sent(advice);
    }
    error
}

/// The error for a request that the server certainly did not act on.
fn not_sent(explanation: String) -> HttpError {
    HttpError::Auth(AuthError::AuthorizationFailed(explanation))
}

fn is_unauthorized(error: &HttpError) -> bool {
    match error {
        HttpError::AuthRequired(_) => true,
        // The MCP client reports a 401 that has no `WWW-Authenticate` in these two ways.
        HttpError::Client(error) => error.status() == Some(StatusCode::UNAUTHORIZED),
        HttpError::UnexpectedServerResponse(text) => text.starts_with("HTTP 401 "),
        _ => false,
    }
}

impl StreamableHttpClient for Authorized {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        url: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _token: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, HttpError> {
        let limits = StreamableHttpResponseLimits::default();
        self.post_message_with_response_limits(url, message, session, None, headers, limits).await
    }

    async fn post_message_with_response_limits(
        &self,
        url: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _token: Option<String>,
        headers: Headers,
        limits: StreamableHttpResponseLimits,
    ) -> Result<StreamableHttpPostResponse, HttpError> {
        let post = |token| {
            let (url, message, session) = (url.clone(), message.clone(), session.clone());
            let headers = headers.clone();
            self.http
                .post_message_with_response_limits(url, message, session, token, headers, limits)
        };
        let response = match self.send(&url, post).await? {
            StreamableHttpPostResponse::Json(mut message, session) => {
                self.redactor.message(&mut message)?;
                StreamableHttpPostResponse::Json(message, session)
            }
            StreamableHttpPostResponse::Sse(events, session) => {
                StreamableHttpPostResponse::Sse(self.redactor.events(events), session)
            }
            other => other,
        };
        match &message {
            JsonRpcMessage::Request(JsonRpcRequest {
                request: ClientRequest::ListToolsRequest(list),
                ..
            }) => {
                let is_first = list.params.as_ref().is_none_or(|params| params.cursor.is_none());
                Ok(self.pages.protect(response, is_first)?)
            }
            _ => Ok(response),
        }
    }

    async fn delete_session(
        &self,
        url: Arc<str>,
        session: Arc<str>,
        _token: Option<String>,
        headers: Headers,
    ) -> Result<(), HttpError> {
        let delete =
            |token| self.http.delete_session(url.clone(), session.clone(), token, headers.clone());
        self.send(&url, delete).await
    }

    async fn get_stream(
        &self,
        url: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _token: Option<String>,
        headers: Headers,
    ) -> Result<BoxedSseResponse, HttpError> {
        let max = MAX_MESSAGE_BYTES;
        self.get_stream_with_max_sse_event_size(url, session, last_event, None, headers, max).await
    }

    async fn get_stream_with_max_sse_event_size(
        &self,
        url: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _token: Option<String>,
        headers: Headers,
        max: usize,
    ) -> Result<BoxedSseResponse, HttpError> {
        let get = |token| {
            let (url, session, last_event) = (url.clone(), session.clone(), last_event.clone());
            let headers = headers.clone();
            self.http
                .get_stream_with_max_sse_event_size(url, session, last_event, token, headers, max)
        };
        match self.send(&url, get).await {
            Ok(events) => Ok(self.redactor.events(events)),
            // This may be resuming the answer to a call that ran, which must not count as not sent.
            Err(HttpError::Auth(error)) => Err(io::Error::other(error.to_string()).into()),
            Err(error) => Err(error),
        }
    }
}
