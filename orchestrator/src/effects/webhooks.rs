//! Makes one attempt at a webhook's delivery: a signed POST, which follows no redirect. Only the
//! reply's status is read.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_shared::egress::{AddressGuard, Refusal};
use berth_shared::spec::hosts::canonical;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, StatusCode, redirect};
use url::Url;

use super::AddressPolicy;
use super::web::Resolver;
use crate::clock;
use crate::secrets::{Keyring, SigningSecret};
use crate::store::webhooks::{Claim, StoredWebhook};

pub const TIMEOUT: Duration = Duration::from_secs(15);
/// Common servers close an idle connection after 5 s, which would fail an attempt made just then.
const POOL_IDLE: Duration = Duration::from_secs(3);

pub struct Poster {
    addresses: AddressPolicy,
    keyring: Arc<Keyring>,
    /// Two clients, so that an unguarded connection is not reused once the guard applies.
    guarded: OnceLock<reqwest::Result<Client>>,
    unguarded: OnceLock<reqwest::Result<Client>>,
}

/// No variant quotes the reply's body or the URL's path, either of which may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum PostError {
    #[error("no vault key of this server opens the signing secret; add that key, or rotate it")]
    UnreadableSecret,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the request failed: {0}")]
    Transport(String),
    #[error("the receiver did not answer within {TIMEOUT:?}")]
    Timeout,
    #[error("the receiver answered {0}, and redirects are not followed")]
    Redirect(StatusCode),
    #[error("the receiver answered {0}")]
    Status(StatusCode),
}

impl Poster {
    pub fn new(addresses: AddressPolicy, keyring: Arc<Keyring>) -> Self {
        Self { addresses, keyring, guarded: OnceLock::new(), unguarded: OnceLock::new() }
    }

    /// Fails if the guard refuses the URL's host now. A name that does not resolve yet passes.
    pub async fn check(&self, url: &str) -> Result<(), Refusal> {
        let Some(guard) = self.addresses.active_guard().await else { return Ok(()) };
        match guard.resolve(&host(url), 0).await {
            Ok(_) | Err(Refusal::Unreachable(_)) => Ok(()),
            Err(refusal) => Err(refusal),
        }
    }

    pub async fn post(&self, webhook: &StoredWebhook, delivery: &Claim) -> Result<(), PostError> {
        let status = tokio::time::timeout(TIMEOUT, self.send(webhook, delivery)).await;
        match status.map_err(|_| PostError::Timeout)?? {
            status if status.is_success() => Ok(()),
            status if status.is_redirection() => Err(PostError::Redirect(status)),
            status => Err(PostError::Status(status)),
        }
    }

    async fn send(
        &self,
        webhook: &StoredWebhook,
        Claim { id, body, .. }: &Claim,
    ) -> Result<StatusCode, PostError> {
        let client = self.client(&webhook.url, self.addresses.active_guard().await)?;
        let now = clock::now();
        let timestamp = prost_types::Timestamp::from(now).seconds;
        let sign = |sealed| {
            let secret = SigningSecret::open(&self.keyring, &webhook.id, sealed)?;
            Some(secret.sign(id, timestamp, body))
        };
        let mut signatures = vec![sign(&webhook.secret).ok_or(PostError::UnreadableSecret)?];
        if now < webhook.previous_secret_until {
            signatures.extend(sign(&webhook.previous_secret));
        }
        let request = client
            .post(&webhook.url)
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", signatures.join(" "))
            .body(body.clone());
        Ok(request.send().await.map_err(|error| transport(&error.without_url()))?.status())
    }

    fn client(&self, url: &str, guard: Option<&AddressGuard>) -> Result<&Client, PostError> {
        let builder = || {
            Client::builder()
                .user_agent(berth_shared::USER_AGENT)
                .redirect(redirect::Policy::none())
                .pool_idle_timeout(POOL_IDLE)
                // A proxy would resolve names itself, which bypasses the guard.
                .no_proxy()
        };
        let client = match guard {
            None => self.unguarded.get_or_init(|| builder().build()),
            Some(guard) => {
                // The resolver never sees an IP literal.
                let host = host(url);
                if host.parse().is_ok_and(|address| !guard.permits(address)) {
                    return Err(Refusal::Private(host).into());
                }
                self.guarded.get_or_init(|| builder().dns_resolver(Resolver(guard.clone())).build())
            }
        };
        client.as_ref().map_err(transport)
    }
}

fn host(url: &str) -> String {
    Url::parse(url).ok().and_then(|url| url.host_str().map(canonical)).unwrap_or_default()
}

fn transport(error: &reqwest::Error) -> PostError {
    let cause = anyhow::Chain::new(error).last().map(ToString::to_string).unwrap_or_default();
    // A receiver's certificate can put any text here, and PostgreSQL stores no NUL.
    PostError::Transport(cause.chars().filter(|it| !it.is_control()).take(500).collect())
}
