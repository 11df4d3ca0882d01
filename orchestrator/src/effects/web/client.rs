//! Makes one GET request. Every redirect is checked against the same policy as the first URL.

use std::sync::OnceLock;

use berth_api::sandbox::v1::{BlockedRequest, Network};
use berth_shared::egress::{AddressGuard, HostPolicy, Mirror, Refusal};
use berth_shared::spec::hosts::canonical;
use bytes::Bytes;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, LOCATION};
use reqwest::{Client, Response, StatusCode, redirect};
use url::Url;

use super::{Failure, WebError};
use crate::effects::images;

pub const MAX_BODY_BYTES: usize = 5 << 20;
pub const MAX_URL_BYTES: usize = 8 << 10;
pub const MAX_REDIRECTS: usize = 10;

pub struct Fetcher {
    guard: AddressGuard,
    mirrors: Vec<Mirror>,
    client: OnceLock<reqwest::Result<Client>>,
    /// It has no guard, since a mirror may have a private address.
    mirror_client: OnceLock<reqwest::Result<Client>>,
}

pub struct Fetched {
    /// After redirects.
    pub url: Url,
    pub status: StatusCode,
    /// In lower case.
    pub content_type: String,
    pub body: Bytes,
    pub is_truncated: bool,
}

impl Fetcher {
    pub fn new(guard: AddressGuard, mirrors: Vec<Mirror>) -> Self {
        Self { guard, mirrors, client: OnceLock::new(), mirror_client: OnceLock::new() }
    }

    pub async fn get(&self, network: &Network, mut url: Url) -> Result<Fetched, Failure> {
        let policy = HostPolicy::new(network, &self.mirrors);
        for hop in 0..=MAX_REDIRECTS {
            // After a redirect, the first server has already seen a request.
            let unsent = if hop == 0 { Failure::Unsent } else { Failure::Answered };
            let mirror = self.check(&policy, &url).map_err(unsent)?;
            let client = self.client(mirror.is_some()).map_err(unsent)?;
            let target = mirror.map_or_else(|| url.clone(), |mirror| mirror.locate(&url));
            let request = client.get(target).header(ACCEPT_ENCODING, "identity");
            let response = request.send().await.map_err(|error| {
                let failure = if error.is_connect() { unsent } else { Failure::Unanswered };
                failure(WebError::transport(&url, &error))
            })?;
            let location = match response.headers().get(LOCATION) {
                Some(location) if response.status().is_redirection() => location,
                _ => return read(url, response).await.map_err(Failure::Answered),
            };
            let next = url.join(&String::from_utf8_lossy(location.as_bytes()));
            url = next.map_err(|error| {
                Failure::Answered(WebError::InvalidRedirect { url: url.into(), error })
            })?;
        }
        Err(Failure::Answered(WebError::TooManyRedirects))
    }

    /// The checks that need no DNS lookup. [`Resolver`] checks the addresses of a name. Returns
    /// the mirror that the URL is on, if any.
    fn check<'a>(&self, policy: &'a HostPolicy, url: &Url) -> Result<Option<&'a Mirror>, WebError> {
        if url.as_str().len() > MAX_URL_BYTES {
            return Err(WebError::UrlTooLong);
        }
        let ("http" | "https", Some(host), Some(port)) =
            (url.scheme(), url.host_str().map(canonical), url.port_or_known_default())
        else {
            return Err(WebError::NotHttp(url.clone().into()));
        };
        let forbidden = |refusal: Refusal| {
            let request = BlockedRequest {
                host: url.host_str().unwrap_or_default().into(),
                port: port.into(),
                private: matches!(refusal, Refusal::Private(_)),
            };
            WebError::Forbidden { refusal, request }
        };
        let mirror = policy.check(&host, port).map_err(forbidden)?;
        if mirror.is_none() && host.parse().is_ok_and(|address| !self.guard.permits(address)) {
            return Err(forbidden(Refusal::Private(host)));
        }
        Ok(mirror)
    }

    fn client(&self, for_mirror: bool) -> Result<&Client, WebError> {
        let client = if for_mirror { &self.mirror_client } else { &self.client };
        let guard = if for_mirror { AddressGuard::allowing_all() } else { self.guard.clone() };
        let build = || {
            Client::builder()
                .user_agent(berth_shared::USER_AGENT)
                .redirect(redirect::Policy::none())
                .dns_resolver(Resolver(guard))
                // A proxy would resolve names itself, which bypasses the guard.
                .no_proxy()
                // Models choose the hosts, so a pool would have no bound.
                .pool_max_idle_per_host(0)
                .build()
        };
        client.get_or_init(build).as_ref().map_err(|error| WebError::NoClient(error.to_string()))
    }
}

/// Resolves a name to only the addresses that the guard permits.
pub struct Resolver(pub AddressGuard);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.0.clone();
        Box::pin(async move {
            let addresses = guard.resolve(name.as_str(), 0).await?;
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

async fn read(url: Url, mut response: Response) -> Result<Fetched, WebError> {
    let header = |name| {
        let value = response.headers().get(name).and_then(|value| value.to_str().ok());
        value.unwrap_or_default().to_ascii_lowercase()
    };
    let (content_type, encoding) = (header(CONTENT_TYPE), header(CONTENT_ENCODING));
    if ["gzip", "deflate", "br", "zstd"].contains(&encoding.as_str()) {
        return Err(WebError::Compressed { url: url.into(), encoding });
    }
    let mut body = Vec::new();
    while body.len() <= max_bytes(&body)
        && let Some(piece) =
            response.chunk().await.map_err(|error| WebError::transport(&url, &error))?
    {
        body.extend_from_slice(&piece);
    }
    let is_truncated = body.len() > MAX_BODY_BYTES;
    if !images::is_image(&body) {
        body.truncate(MAX_BODY_BYTES);
    }
    Ok(Fetched { url, status: response.status(), content_type, body: body.into(), is_truncated })
}

/// Part of an image is of no use, so one is read up to the size that can be scaled.
fn max_bytes(body: &[u8]) -> usize {
    if images::is_image(body) { images::MAX_FILE_BYTES } else { MAX_BODY_BYTES }
}

#[cfg(test)]
mod tests {
    use berth_api::sandbox::v1::NetworkMode;

    use super::*;

    fn check(mode: NetworkMode, hosts: &[&str], url: &str) -> Result<(), String> {
        let allowed_hosts = hosts.iter().map(ToString::to_string).collect();
        let network = Network { mode: mode.into(), allowed_hosts, ..Default::default() };
        Fetcher::new(AddressGuard::allowing(Vec::new()), Vec::new())
            .check(&HostPolicy::new(&network, &[]), &url.parse().unwrap())
            .map(drop)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_private_address_is_refused_however_it_is_written() {
        for host in ["127.0.0.1", "127.1", "0x7f000001", "2130706433", "[::1]", "[::ffff:a00:1]"] {
            let refusal = check(NetworkMode::Open, &[], &format!("http://{host}/")).unwrap_err();
            assert!(refusal.contains("private"), "{host}: {refusal}");
        }
        assert!(check(NetworkMode::Limited, &["10.0.0.1"], "http://10.0.0.1/").is_err());
        assert_eq!(check(NetworkMode::Open, &[], "http://1.2.3.4/"), Ok(()));
    }

    #[tokio::test]
    async fn a_name_resolves_only_to_permitted_addresses() {
        let resolve = |allowed| {
            Resolver(AddressGuard::allowing(allowed)).resolve("localhost".parse().unwrap())
        };
        assert!(
            resolve(Vec::new()).await.is_err_and(|error| error.to_string().contains("private"))
        );
        let mut found = resolve(vec!["127.0.0.1/32".parse().unwrap()]).await.unwrap();
        assert_eq!(found.next(), "127.0.0.1:0".parse().ok());
    }

    #[test]
    fn only_a_listed_host_and_port_pass() {
        let limited = |url| check(NetworkMode::Limited, &["a.test:443"], url).is_ok();
        assert!(limited("https://A.test./page"));
        for url in ["http://a.test", "https://a.test@b.test", "https://b.test#@a.test"] {
            assert!(!limited(url), "{url}");
        }
        assert!(check(NetworkMode::None, &[], "https://a.test").is_err());
        assert!(check(NetworkMode::Open, &[], "ftp://a.test").is_err());
    }
}
