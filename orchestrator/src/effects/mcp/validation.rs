//! Tries a grant on its server, to tell a client whether it works and why not.
//!
//! The verdict is that of the client that sessions use. That client keeps no HTTP response, so after
//! a failure the first requests are repeated by hand to capture the refusal.

use std::time::Duration;

use berth_api::v1::{
    CredentialValidity, FailedResponse, GrantCredentials, McpServer, RefreshResult,
    ValidateCredentialResponse,
};
use berth_shared::egress::AddressGuard;
use reqwest::header::ACCEPT;
use rmcp::model::ProtocolVersion;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::oauth::{Credentials, GrantError, OpenGrant, RefreshError, capture};
use super::{Handshake, Mcp, ServerError, list};
use crate::clock;

/// For the client to connect and list the tools, and again for the repeated requests.
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_SHOWN_BYTES: usize = 4 << 10;
const SESSION_HEADER: &str = "mcp-session-id";

struct Failure {
    method: &'static str,
    error: String,
    response: Option<FailedResponse>,
}

impl Mcp {
    pub async fn validate(&self, grant: OpenGrant) -> ValidateCredentialResponse {
        let mut report = ValidateCredentialResponse {
            validate_time: Some(clock::now().into()),
            has_refresh_token: !grant.credentials.refresh_token.is_empty(),
            ..Default::default()
        };
        let mut used = vec![grant.credentials.clone()];
        let mut failure = self.probe(&grant).await.err();
        let status = |failure: &Option<Failure>| Some(failure.as_ref()?.response.as_ref()?.status);
        let mut refresh_error = None;
        if status(&failure) == Some(401) && !report.has_refresh_token {
            report.set_refresh_result(RefreshResult::NoRefreshToken);
        } else if status(&failure) == Some(401) {
            match self.http.refresher().refresh_and_read(&grant).await {
                Ok(fresh) => {
                    report.set_refresh_result(RefreshResult::Succeeded);
                    failure = self.probe(&fresh).await.err();
                    used.push(fresh.credentials);
                }
                Err(error) => refresh_error = Some(error),
            }
        }

        report.set_validity(match status(&failure) {
            _ if failure.is_none() => CredentialValidity::Valid,
            Some(401 | 403) => CredentialValidity::Invalid,
            _ => CredentialValidity::Unknown,
        });
        if let Some(Failure { method, error, response }) = failure {
            report.failed_method = method.into();
            report.error = error;
            report.server_response = response;
        }
        if grant.stored.is_revoked && report.validity() == CredentialValidity::Valid {
            // Sessions do not use it, even while its access token lasts.
            report.set_validity(CredentialValidity::Invalid);
            report.error = GrantError::Revoked.to_string();
        }
        if let Some(error) = refresh_error {
            add_refresh_error(&mut report, error);
        }
        self.scrub(&mut report, &grant, &used);
        report
    }

    async fn probe(&self, grant: &OpenGrant) -> Result<(), Failure> {
        let (url, token) = (&grant.stored.key.server_url, &grant.credentials.access_token);
        let guard = self.addresses.active_guard().await;
        let mut method = "initialize";
        let attempt = async {
            let connect = async |handshake: Handshake| {
                self.http.connect(url, Credentials::Token(token.clone()), guard, &handshake).await
            };
            let link = match connect(Handshake::first(&McpServer::default(), "")).await {
                Err(ServerError::TryAnother { next, .. }) => connect(next).await?,
                opened => opened?,
            };
            method = "tools/list";
            list(&link).await.map(drop)
        };
        let result = timeout(TIMEOUT, Box::pin(attempt)).await;
        let Err(error) = result.unwrap_or(Err(ServerError::Timeout(TIMEOUT))) else {
            return Ok(());
        };
        if !matches!(error, ServerError::Timeout(_))
            && let Ok(Some((method, response))) =
                timeout(TIMEOUT, self.refusal(url, token, guard)).await
        {
            let error = format!("the MCP server answered {method} with HTTP {}", response.status);
            return Err(Failure { method, error, response: Some(response) });
        }
        Err(Failure { method, error: format!("the MCP server failed: {error}"), response: None })
    }

    /// The first of a connection's requests that gets an HTTP error, with that error.
    async fn refusal(
        &self,
        url: &str,
        token: &str,
        guard: Option<&AddressGuard>,
    ) -> Option<(&'static str, FailedResponse)> {
        let client = self.http.client(url, guard).ok()?;
        let initialize = json!({
            "protocolVersion": ProtocolVersion::LATEST_WITH_INITIALIZE.as_str(),
            "capabilities": {},
            "clientInfo": { "name": "berth", "version": env!("CARGO_PKG_VERSION") },
        });
        let mut session = None;
        for (method, mut message) in [
            ("initialize", json!({ "id": 1, "params": initialize })),
            ("notifications/initialized", json!({})),
            ("tools/list", json!({ "id": 2 })),
        ] {
            message["jsonrpc"] = "2.0".into();
            message["method"] = Value::from(method);
            let mut request = client.post(url).bearer_auth(token).json(&message);
            if let Some(session) = &session {
                request = request.header(SESSION_HEADER, session);
            }
            let request = request.header(ACCEPT, "application/json, text/event-stream");
            let response = request.send().await.ok()?;
            if !response.status().is_success() {
                return Some((method, capture(response).await.ok()?));
            }
            session = session.or_else(|| response.headers().get(SESSION_HEADER).cloned());
        }
        None
    }

    /// Masks before it truncates, so that no part of a token is left.
    fn scrub(
        &self,
        report: &mut ValidateCredentialResponse,
        grant: &OpenGrant,
        used: &[GrantCredentials],
    ) {
        let mask = self.secrets.mask_of_grant(&grant.stored.key.tenant, used);
        let scrub = |text: &mut String| {
            mask.text(text);
            let is_long = text.len() > MAX_SHOWN_BYTES;
            text.truncate(text.floor_char_boundary(MAX_SHOWN_BYTES));
            is_long
        };
        scrub(&mut report.error);
        for response in report.server_response.iter_mut().chain(&mut report.refresh_response) {
            scrub(&mut response.content_type);
            response.body_truncated |= scrub(&mut response.body);
        }
    }
}

fn add_refresh_error(report: &mut ValidateCredentialResponse, error: RefreshError) {
    let RefreshError { error, response } = error;
    let is_revoked = error == GrantError::Revoked;
    let is_refused =
        response.as_ref().is_some_and(|it| matches!(it.status, 400..500) && it.status != 429);
    if !is_revoked && !is_refused {
        report.set_validity(CredentialValidity::Unknown);
    }
    let has_answered = is_revoked || response.is_some();
    report.set_refresh_result(if has_answered {
        RefreshResult::Failed
    } else {
        RefreshResult::Unreachable
    });
    report.error = format!("{}, and {error}", report.error);
    report.refresh_response = response;
}
