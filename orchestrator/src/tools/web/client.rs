//! One GET, with every redirect held to the same policy as the first address.

use std::sync::OnceLock;

use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_shared::egress::{AddressGuard, AllowedHosts, Refusal};
use berth_shared::spec::hosts::canonical;
use bytes::Bytes;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, LOCATION};
use reqwest::{Client, Response, StatusCode, redirect};
use url::Url;

use super::Failure;

pub const MAX_BODY_BYTES: usize = 5 << 20;
const MAX_URL_BYTES: usize = 8 << 10;
const MAX_REDIRECTS: usize = 10;

pub struct Web {
    guard: AddressGuard,
    client: OnceLock<reqwest::Result<Client>>,
}

pub struct Fetched {
    /// After redirects.
    pub url: Url,
    pub status: StatusCode,
    /// In lower case.
    pub content_type: String,
    pub body: Bytes,
    pub is_cut: bool,
}

impl Web {
    pub fn new(guard: AddressGuard) -> Self {
        Self { guard, client: OnceLock::new() }
    }

    pub(super) async fn get(&self, network: &Network, mut url: Url) -> Result<Fetched, Failure> {
        for hop in 0..=MAX_REDIRECTS {
            let unsent = if hop == 0 { Failure::Unsent } else { Failure::Answered };
            self.check(network, &url).map_err(unsent)?;
            let request =
                self.client().map_err(unsent)?.get(url.clone()).header(ACCEPT_ENCODING, "identity");
            let response = request.send().await.map_err(|error| {
                let failure = if error.is_connect() { unsent } else { Failure::Unanswered };
                failure(explain(&url, &error))
            })?;
            let location = response.headers().get(LOCATION);
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(read(url, response).await?);
            };
            url = url
                .join(&String::from_utf8_lossy(location.as_bytes()))
                .map_err(|error| format!("{url} redirects to a bad address: {error}"))?;
        }
        Err(format!("there were over {MAX_REDIRECTS} redirects").into())
    }

    /// All that can be decided with no look-up. [`Resolver`] does the rest.
    fn check(&self, network: &Network, url: &Url) -> Result<(), String> {
        if url.as_str().len() > MAX_URL_BYTES {
            return Err(format!("the address is over {MAX_URL_BYTES} bytes long"));
        }
        let target = url.host_str().map(canonical).zip(url.port_or_known_default());
        let (host, port) = target
            .filter(|_| ["http", "https"].contains(&url.scheme()))
            .ok_or_else(|| format!("{url} is not an http or https address"))?;
        if network.mode() != NetworkMode::Open {
            let listed = AllowedHosts::new(&network.allowed_hosts).check(&host, port);
            listed.map_err(|refusal| refusal.to_string())?;
        }
        if host.parse().is_ok_and(|address| !self.guard.permits(address)) {
            return Err(Refusal::Private(host).to_string());
        }
        Ok(())
    }

    fn client(&self) -> Result<&Client, String> {
        let build = || {
            Client::builder()
                .user_agent(berth_shared::USER_AGENT)
                .redirect(redirect::Policy::none())
                .dns_resolver(Resolver(self.guard.clone()))
                // A proxy would look names up itself, out of the guard's sight.
                .no_proxy()
                // Models choose the hosts, so a pool would have no bound.
                .pool_max_idle_per_host(0)
                .build()
        };
        self.client.get_or_init(build).as_ref().map_err(ToString::to_string)
    }
}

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

async fn read(url: Url, mut response: Response) -> Result<Fetched, String> {
    let header = |name| {
        let value = response.headers().get(name).and_then(|value| value.to_str().ok());
        value.unwrap_or_default().to_ascii_lowercase()
    };
    let (content_type, encoding) = (header(CONTENT_TYPE), header(CONTENT_ENCODING));
    if ["gzip", "deflate", "br", "zstd"].contains(&encoding.as_str()) {
        return Err(format!("{url} came compressed with {encoding}; download it with a command"));
    }
    let mut body = Vec::new();
    while body.len() <= MAX_BODY_BYTES
        && let Some(piece) = response.chunk().await.map_err(|error| explain(&url, &error))?
    {
        body.extend_from_slice(&piece);
    }
    let is_cut = body.len() > MAX_BODY_BYTES;
    body.truncate(MAX_BODY_BYTES);
    Ok(Fetched { url, status: response.status(), content_type, body: body.into(), is_cut })
}

fn explain(url: &Url, error: &reqwest::Error) -> String {
    let cause = anyhow::Chain::new(error).last().map(ToString::to_string).unwrap_or_default();
    format!("no answer from {}: {cause}", url.origin().ascii_serialization())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(mode: NetworkMode, hosts: &[&str], url: &str) -> Result<(), String> {
        let allowed_hosts = hosts.iter().map(ToString::to_string).collect();
        let network = Network { mode: mode.into(), allowed_hosts };
        Web::new(AddressGuard::allowing(Vec::new())).check(&network, &url.parse().unwrap())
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
