//! The steps of MCP's authorization flow: discovery, registration, and the exchange of the code.
//!
//! `rmcp` performs them. This adds the checks that the specification requires and `rmcp` leaves
//! out, and collects what the orchestrator needs to refresh the tokens.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berth_api::v1::GrantCredentials;
use berth_shared::oauth;
use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use rmcp::transport::auth::{
    AuthorizationCallback, AuthorizationManager, AuthorizationMetadata, OAuthClientConfig,
};
use serde_json::json;
use url::Url;

use super::redirect::parameter;

const PROBE_TIMEOUT: Duration = Duration::from_secs(30);
/// The API's limit. A token that claims to last longer is simply refreshed then.
const MAX_LIFETIME: Duration = Duration::from_secs(3_650 * 86_400);
/// Some authorization servers give a refresh token only with this scope.
const OFFLINE_ACCESS: &str = "offline_access";

#[derive(clap::Args)]
pub struct ClientArgs {
    /// An OAuth client that is already registered. Without one, Berth registers itself
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// That client's secret. Prefer the variable, since other users can read a command's arguments
    #[arg(long, value_name = "SECRET", requires = "client_id")]
    client_secret: Option<String>,
}

/// An MCP server whose authorization server has been found, and is fit to use.
pub struct Discovered {
    manager: AuthorizationManager,
    metadata: AuthorizationMetadata,
}

/// A login that waits for the user.
pub struct Authorization {
    discovered: Discovered,
    client: OAuthClientConfig,
    url: Url,
}

impl Discovered {
    pub async fn at(server: &Url) -> Result<Self> {
        let challenge = challenge(server).await?;
        // A company's authorization server is often on its private network.
        let mut manager =
            AuthorizationManager::new_allowing_private_addresses(server.clone()).await?;
        let found = manager.resolve_metadata_from_challenge(challenge.as_deref()).await?;
        ensure!(
            found.source.is_discovered(),
            "it publishes no OAuth metadata; check the URL, or give the server a token_secret"
        );
        check(&found.metadata)?;
        manager.set_metadata(found.metadata.clone());
        Ok(Self { manager, metadata: found.metadata })
    }

    pub async fn start(
        mut self,
        client: ClientArgs,
        scopes: &[String],
        redirect: &Url,
    ) -> Result<Authorization> {
        let scopes = self.choose_scopes(scopes).await;
        let scopes = Vec::from_iter(scopes.iter().map(String::as_str));
        let client = match client.client_id {
            Some(client_id) => {
                let mut config = OAuthClientConfig::new(client_id, redirect.as_str());
                config.client_secret = client.client_secret;
                self.manager.configure_client(config.clone())?;
                config
            }
            None => self.manager.register_client("Berth", redirect.as_str(), &scopes).await.context(
                "cannot register with the authorization server; register a client there yourself, \
                 and give its --client-id and --redirect-url",
            )?,
        };
        let url = self.manager.get_authorization_url(&scopes).await?.parse()?;
        Ok(Authorization { discovered: self, client, url })
    }

    async fn choose_scopes(&self, given: &[String]) -> Vec<String> {
        let mut scopes =
            Vec::from_iter(given.iter().flat_map(|it| it.split_whitespace()).map(String::from));
        if scopes.is_empty() {
            return self.manager.select_initial_scopes(&[]).await;
        }
        let is_offered =
            self.metadata.scopes_supported.iter().flatten().any(|it| it == OFFLINE_ACCESS);
        if is_offered && !scopes.iter().any(|it| it == OFFLINE_ACCESS) {
            scopes.push(OFFLINE_ACCESS.into());
        }
        scopes
    }
}

impl Authorization {
    /// Where the user signs in.
    pub fn url(&self) -> &Url {
        &self.url
    }

    pub fn state(&self) -> String {
        parameter(&self.url, "state").unwrap_or_default()
    }

    /// Exchanges the code in `answer`, and returns the credentials and the scopes that they have.
    pub async fn finish(self, answer: &Url) -> Result<(GrantCredentials, Vec<String>)> {
        let Discovered { manager, metadata } = self.discovered;
        check_for_refusal(answer, &metadata)?;
        let AuthorizationCallback { code, csrf_token, issuer, .. } =
            AuthorizationCallback::from_redirect_url(answer.as_str())?;
        let tokens =
            manager.exchange_code_for_token_with_issuer(&code, &csrf_token, issuer.as_deref());
        let tokens = serde_json::to_value(tokens.await?)?;
        let text = |name: &str| tokens[name].as_str().unwrap_or_default().to_owned();
        let lifetime = tokens["expires_in"].as_u64().map(Duration::from_secs);
        let credentials = GrantCredentials {
            access_token: text("access_token"),
            expires_in: lifetime.map(|it| berth_shared::duration::to_proto(it.min(MAX_LIFETIME))),
            refresh_token: text("refresh_token"),
            client_secret_in_body: takes_secret_only_in_body(&metadata),
            token_url: metadata.token_endpoint,
            client_id: self.client.client_id,
            client_secret: self.client.client_secret.unwrap_or_default(),
            resource: parameter(&self.url, "resource").unwrap_or_default(),
            ..Default::default()
        };
        let mut scopes = manager.get_current_scopes().await;
        scopes.retain(|scope| !scope.is_empty());
        Ok((credentials, scopes))
    }
}

/// The server's `WWW-Authenticate` header, which may say where its metadata is and which scopes it
/// wants. The request is a POST, since a server need not serve anything else.
async fn challenge(server: &Url) -> Result<Option<String>> {
    let client = reqwest::Client::builder().user_agent(berth_shared::USER_AGENT).build()?;
    let request = client.post(server.clone()).timeout(PROBE_TIMEOUT);
    let request = request.header(ACCEPT, "application/json, text/event-stream");
    let ping = json!({ "jsonrpc": "2.0", "id": 0, "method": "ping" });
    let response = request.json(&ping).send().await?;
    let header = response.headers().get(WWW_AUTHENTICATE);
    Ok(header.and_then(|header| header.to_str().ok()).map(String::from))
}

fn check(metadata: &AuthorizationMetadata) -> Result<()> {
    let endpoints = [&metadata.authorization_endpoint, &metadata.token_endpoint];
    for endpoint in endpoints.into_iter().chain(&metadata.registration_endpoint) {
        ensure!(
            endpoint.parse().is_ok_and(|url| oauth::is_secure(&url)),
            "its authorization server's endpoint {endpoint:?} is not an https:// URL"
        );
    }
    ensure!(
        metadata.code_challenge_methods_supported.iter().flatten().any(|method| method == "S256"),
        "its authorization server does not list S256 in code_challenge_methods_supported, and MCP \
         requires PKCE"
    );
    Ok(())
}

/// The text of a refusal is shown only if no other issuer sent it (RFC 9207).
fn check_for_refusal(answer: &Url, metadata: &AuthorizationMetadata) -> Result<()> {
    let Some(error) = parameter(answer, "error") else { return Ok(()) };
    let issuer = parameter(answer, "iss");
    if issuer.is_some() && issuer != metadata.issuer {
        bail!("the answer came from a different issuer than the server's authorization server");
    }
    match parameter(answer, "error_description") {
        Some(description) => bail!("the authorization server refused: {error}: {description}"),
        None => bail!("the authorization server refused: {error}"),
    }
}

/// The choice that `rmcp` makes when it exchanges the code, so that a refresh makes the same one.
fn takes_secret_only_in_body(metadata: &AuthorizationMetadata) -> bool {
    let methods = metadata.additional_fields.get("token_endpoint_auth_methods_supported");
    let methods = methods.and_then(|it| it.as_array()).map_or(&[][..], Vec::as_slice);
    let has = |method: &str| methods.iter().any(|it| it == method);
    has("client_secret_post") && !has("client_secret_basic")
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn metadata(name: &str, value: Value) -> AuthorizationMetadata {
        let mut metadata = json!({
            "issuer": "https://login.test",
            "authorization_endpoint": "https://login.test/authorize",
            "token_endpoint": "https://login.test/token",
            "code_challenge_methods_supported": ["plain", "S256"],
        });
        metadata[name] = value;
        serde_json::from_value(metadata).unwrap()
    }

    #[test]
    fn an_authorization_server_needs_https_and_pkce() {
        check(&metadata("registration_endpoint", json!("http://localhost:1/register"))).unwrap();
        for (name, value, cause) in [
            ("authorization_endpoint", json!("file:///bin/sh"), "https://"),
            ("token_endpoint", json!("http://login.test/token"), "https://"),
            ("registration_endpoint", json!("register"), "https://"),
            ("code_challenge_methods_supported", json!(["plain"]), "PKCE"),
            ("code_challenge_methods_supported", Value::Null, "PKCE"),
        ] {
            let error = check(&metadata(name, value)).unwrap_err().to_string();
            assert!(error.contains(cause), "{name}: {error}");
        }
    }

    #[test]
    fn another_issuers_refusal_is_not_shown() {
        let shown = |issuer: &str| {
            let answer = format!("http://localhost/?error=no&error_description=Call+us{issuer}");
            let error =
                check_for_refusal(&answer.parse().unwrap(), &metadata("jwks_uri", Value::Null));
            error.unwrap_err().to_string().contains("Call us")
        };
        assert!(shown("") && shown("&iss=https://login.test") && !shown("&iss=https://other.test"));
    }

    #[test]
    fn a_secret_goes_in_the_body_only_if_basic_is_not_offered() {
        let in_body = |methods| {
            takes_secret_only_in_body(&metadata("token_endpoint_auth_methods_supported", methods))
        };
        assert!(in_body(json!(["none", "client_secret_post"])));
        assert!(!in_body(json!(["client_secret_post", "client_secret_basic"])));
        assert!(!in_body(Value::Null));
    }
}
