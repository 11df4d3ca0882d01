//! The streamable HTTP transport.

use std::error::Error;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_shared::egress::{AddressGuard, Refusal};
use reqwest::{Client, ClientBuilder, redirect};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::common::client_side_sse::ExponentialBackoff;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClientTransportConfig, StreamableHttpError,
};
use url::{Host, Url};

use super::Unavailable;
use super::link::{Cause, Link};
use crate::tools::web::Resolver;

const MAX_MESSAGE_BYTES: usize = 16 << 20;
const MAX_REDIRECTS: usize = 3;
const MAX_RESUMPTIONS: usize = 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Common servers close an idle connection at 5 s, and a call that crossed that would be lost.
const POOL_IDLE: Duration = Duration::from_secs(3);

type HttpError = StreamableHttpError<reqwest::Error>;

#[derive(Default)]
pub struct Dialer {
    unguarded: OnceLock<reqwest::Result<Client>>,
    guarded: OnceLock<reqwest::Result<Client>>,
}

impl Dialer {
    pub(super) async fn connect(
        &self,
        url: &str,
        token: Option<String>,
        guard: Option<&AddressGuard>,
    ) -> Result<Link, Unavailable> {
        let client = match guard {
            None => self.unguarded.get_or_init(|| builder().build()),
            Some(guard) => {
                check_literal(guard, url).map_err(Unavailable::Server)?;
                // A proxy would look names up itself, out of the guard's sight.
                let build = || builder().dns_resolver(Resolver(guard.clone())).no_proxy().build();
                self.guarded.get_or_init(build)
            }
        };
        let client = client.as_ref().map_err(|error| Unavailable::Server(error.to_string()))?;
        let mut config = StreamableHttpClientTransportConfig::with_uri(url)
            .max_sse_event_size(MAX_MESSAGE_BYTES)
            .max_json_response_size(MAX_MESSAGE_BYTES);
        config.auth_header = token;
        let mut resumption = ExponentialBackoff::default();
        resumption.max_times = Some(MAX_RESUMPTIONS);
        config.retry_config = Arc::new(resumption);
        let transport = StreamableHttpClientTransport::with_client(client.clone(), config);
        Link::open(transport, Cause::default()).await
    }
}

/// An address that is written out is never looked up. Redirects keep to the origin, and so to it.
fn check_literal(guard: &AddressGuard, url: &str) -> Result<(), String> {
    let address: IpAddr = match Url::parse(url).map_err(|error| error.to_string())?.host() {
        Some(Host::Ipv4(address)) => address.into(),
        Some(Host::Ipv6(address)) => address.into(),
        Some(Host::Domain(_)) | None => return Ok(()),
    };
    if guard.permits(address) {
        Ok(())
    } else {
        Err(Refusal::Private(address.to_string()).to_string())
    }
}

fn builder() -> ClientBuilder {
    // The token and the arguments go only to the server that the agent names.
    let same_origin = redirect::Policy::custom(|hop| {
        let earlier = hop.previous();
        let stays = earlier.iter().all(|url| url.origin() == hop.url().origin());
        if stays && earlier.len() <= MAX_REDIRECTS { hop.follow() } else { hop.stop() }
    });
    Client::builder()
        .user_agent(berth_shared::USER_AGENT)
        .redirect(same_origin)
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(POOL_IDLE)
}

/// Whether the request certainly did not reach a tool.
pub fn was_turned_away(error: &(dyn Error + 'static)) -> bool {
    match find(error) {
        Some(HttpError::Client(error)) => error.is_connect(),
        Some(HttpError::AuthRequired(_) | HttpError::InsufficientScope(_)) => true,
        _ => false,
    }
}

pub fn explain(error: &(dyn Error + 'static)) -> Option<String> {
    // The MCP client reports both causes alike.
    if let Some(rmcp::ServiceError::TransportClosed) = error.downcast_ref() {
        let limit = MAX_MESSAGE_BYTES >> 20;
        return Some(format!("it hung up, or sent a message of over {limit} MiB"));
    }
    Some(match find(error)? {
        HttpError::Client(error) => anyhow::Chain::new(error).last()?.to_string(),
        HttpError::AuthRequired(_) | HttpError::InsufficientScope(_) => {
            "it refused the credentials; check its token_secret".into()
        }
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
            assert!(check(host).is_err_and(|refusal| refusal.contains("private")), "{host}");
        }
        assert_eq!(check("1.2.3.4"), Ok(()));
    }
}
