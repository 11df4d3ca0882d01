//! The streamable HTTP transport. Requests go only to the origin that the agent names, and only to
//! addresses that the guard permits, if it applies.

use std::error::Error;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_shared::egress::{AddressGuard, Refusal};
use reqwest::{Client, ClientBuilder, StatusCode, redirect};
use rmcp::transport::common::client_side_sse::ExponentialBackoff;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClientTransportConfig, StreamableHttpError,
};
use rmcp::transport::{AuthError, StreamableHttpClientTransport};
use url::{Host, Url};

use super::ServerError;
use super::handshake::Handshake;
use super::link::{Cause, Link};
use super::oauth::{Authorized, Credentials, GrantError, Refresher};
use crate::effects::web::Resolver;
use crate::effects::{AddressPolicy, Job};
use crate::secrets::SecretLoader;
use crate::store::GrantKey;

pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
const MAX_REDIRECTS: usize = 3;
const MAX_RESUMPTIONS: usize = 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Common servers close an idle connection after 5 s. A call sent at that moment would be lost.
const POOL_IDLE: Duration = Duration::from_secs(3);

pub type HttpError = StreamableHttpError<reqwest::Error>;

pub struct Dialer {
    clients: Arc<Clients>,
    refresher: Arc<Refresher>,
}

impl Dialer {
    pub fn new(secrets: &SecretLoader, addresses: &AddressPolicy) -> Self {
        let clients = Arc::new(Clients::default());
        let (grants, keyring) = secrets.grants();
        let refresher = Refresher::new(grants, keyring, clients.clone(), addresses.clone());
        Self { clients, refresher: Arc::new(refresher) }
    }

    /// The secret that `token_secret` names, or else the grant for `url` in the last of the
    /// session's vaults that has one. The grant is refreshed if that is due.
    pub(super) async fn credentials(
        &self,
        job: &Job,
        url: &str,
        token_secret: &str,
    ) -> Result<Credentials, ServerError> {
        if !token_secret.is_empty() {
            return Ok(Credentials::Token(job.secrets.value(token_secret)?.into()));
        }
        let server_url = berth_shared::oauth::server_url(url)?;
        for vault in job.vault_ids.iter().rev() {
            let key = GrantKey {
                tenant: job.session.tenant.clone(),
                vault: vault.clone(),
                server_url: server_url.to_string(),
            };
            let unusable = |error: GrantError| ServerError::Connection(error.with_advice(&key));
            let grant = match self.refresher.read(&key).await {
                Err(GrantError::Removed) => continue,
                read => read.map_err(unusable)?,
            };
            self.refresher.refresh_if_due(&grant).await.map_err(unusable)?;
            return Ok(Credentials::Grant { key, create_time: grant.stored.create_time });
        }
        Ok(Credentials::None { vault: job.vault_ids.last().cloned() })
    }

    pub(super) async fn connect(
        &self,
        url: &str,
        credentials: Credentials,
        guard: Option<&AddressGuard>,
        handshake: &Handshake,
    ) -> Result<Link, ServerError> {
        let client = self.clients.get(url, guard)?.clone();
        let client = Authorized::new(client, credentials, self.refresher.clone());
        let mut config = StreamableHttpClientTransportConfig::with_uri(url)
            .max_sse_event_size(MAX_MESSAGE_BYTES)
            .max_json_response_size(MAX_MESSAGE_BYTES);
        let mut resumption = ExponentialBackoff::default();
        resumption.max_times = Some(MAX_RESUMPTIONS);
        config.retry_config = Arc::new(resumption);
        let transport = StreamableHttpClientTransport::with_client(client, config);
        Link::open(transport, Cause::default(), handshake).await
    }

    pub(super) fn client(
        &self,
        url: &str,
        guard: Option<&AddressGuard>,
    ) -> Result<&Client, ServerError> {
        self.clients.get(url, guard)
    }

    pub(super) fn refresher(&self) -> &Arc<Refresher> {
        &self.refresher
    }

    /// Waits until the refreshes in progress have stored their tokens.
    pub async fn finish(&self) {
        self.refresher.finish().await;
    }
}

/// The clients for MCP servers and for their token endpoints.
#[derive(Default)]
pub struct Clients {
    unguarded: OnceLock<reqwest::Result<Client>>,
    guarded: OnceLock<reqwest::Result<Client>>,
}

impl Clients {
    pub fn get(&self, url: &str, guard: Option<&AddressGuard>) -> Result<&Client, ServerError> {
        let client = match guard {
            None => self.unguarded.get_or_init(|| builder().build()),
            Some(guard) => {
                check_literal(guard, url)?;
                // A proxy would resolve names itself, which bypasses the guard.
                let build = || builder().dns_resolver(Resolver(guard.clone())).no_proxy().build();
                self.guarded.get_or_init(build)
            }
        };
        client.as_ref().map_err(|error| ServerError::Connection(error.to_string()))
    }
}

/// Checks an IP literal, which the resolver never sees. Redirects stay on the same origin, so they
/// need no further check.
fn check_literal(guard: &AddressGuard, url: &str) -> Result<(), ServerError> {
    let address: IpAddr = match Url::parse(url)?.host() {
        Some(Host::Ipv4(address)) => address.into(),
        Some(Host::Ipv6(address)) => address.into(),
        Some(Host::Domain(_)) | None => return Ok(()),
    };
    if guard.permits(address) { Ok(()) } else { Err(Refusal::Private(address.to_string()).into()) }
}

fn builder() -> ClientBuilder {
    // The token and the arguments go only to the server that the agent names.
    let same_origin = redirect::Policy::custom(|hop| {
        let earlier = hop.previous();
        let stays = earlier.iter().all(|url| url.origin() == hop.url().origin());
        // Other redirects turn a POST into a GET, whose 401 would not show that no call ran.
        let keeps_method =
            matches!(hop.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
        if stays && keeps_method && earlier.len() <= MAX_REDIRECTS {
            hop.follow()
        } else {
            hop.stop()
        }
    });
    Client::builder()
        .user_agent(berth_shared::USER_AGENT)
        .redirect(same_origin)
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(POOL_IDLE)
}

/// Whether the request certainly did not reach a tool.
pub fn was_never_delivered(error: &(dyn Error + 'static)) -> bool {
    match find(error) {
        Some(HttpError::Client(error)) => error.is_connect() || error.is_builder(),
        Some(HttpError::Auth(_)) => true,
        _ => false,
    }
}

pub fn explain(error: &(dyn Error + 'static)) -> Option<String> {
    // The MCP client returns the same error for both causes.
    if let Some(rmcp::ServiceError::TransportClosed) = error.downcast_ref() {
        let limit = MAX_MESSAGE_BYTES >> 20;
        return Some(format!("it hung up, or sent a message of over {limit} MiB"));
    }
    Some(match find(error)? {
        HttpError::Client(error) => anyhow::Chain::new(error).last()?.to_string(),
        HttpError::Auth(AuthError::AuthorizationFailed(explanation)) => explanation.clone(),
        other => other.to_string(),
    })
}

fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a HttpError> {
    anyhow::Chain::new(error).find_map(|cause| cause.downcast_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_address_is_refused_however_it_is_written() {
        let check =
            |host| check_literal(&AddressGuard::allowing(Vec::new()), &format!("http://{host}/"));
        for host in ["127.1", "0x7f000001", "2130706433", "[::1]", "[::ffff:a00:1]", "169.254.1.1"]
        {
            assert!(
                check(host).is_err_and(|refusal| refusal.to_string().contains("private")),
                "{host}"
            );
        }
        assert!(check("1.2.3.4").is_ok());
    }
}
