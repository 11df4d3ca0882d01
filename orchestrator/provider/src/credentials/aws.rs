//! Signs requests to Bedrock with Signature Version 4, with credentials from AWS's chain.

use std::env;
use std::time::{Duration, SystemTime};

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_sigv4::http_request::{self, SignableBody, SignableRequest, SigningSettings};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::{self, rustls_provider::CryptoMode};
use aws_smithy_http_client::{Builder, Connector};
use reqwest::{Body, Request};

use super::cache::Cache;
use super::{FetchError, Kind, causes};
use crate::endpoint::secret_value;

pub(super) const ADVICE: &str = "Set AWS_BEARER_TOKEN_BEDROCK, or give Berth AWS credentials: \
    AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile (`aws sso login`), or a role.";
const SERVICE: &str = "bedrock-mantle";
/// For credentials that name no expiry, since tools rewrite `~/.aws/credentials` with new ones.
const ASSUMED_LIFE: Duration = Duration::from_secs(900);

pub(super) struct Aws {
    region: String,
    profile: Option<String>,
    pub cache: Cache<Credentials>,
}

impl Aws {
    pub fn new(region: String, profile: Option<String>) -> Self {
        Self { region, profile, cache: Cache::default() }
    }

    /// Returns the secret that it put in the request: the session token, if there is one.
    pub async fn sign(&self, request: &mut Request) -> Result<String, FetchError> {
        let credentials = self.cache.get(Box::pin(self.fetch())).await?;
        let token = credentials.session_token().unwrap_or_default().to_owned();
        let signed = sign(request, credentials, &self.region);
        signed.map_err(|error| FetchError::new(Kind::Refused, &*error))?;
        Ok(token)
    }

    /// Builds the chain each time, because a chain reads its files only once.
    async fn fetch(&self) -> Result<(Credentials, Option<SystemTime>), FetchError> {
        let region = Region::new(self.region.clone());
        let config = chain_config().with_region(Some(region.clone()));
        let credentials = match &self.profile {
            // The whole chain would prefer the variables to the profile.
            Some(profile) => {
                let provider = ProfileFileCredentialsProvider::builder().configure(&config);
                provider.profile_name(profile).build().provide_credentials().await
            }
            None => {
                let chain = DefaultCredentialsChain::builder().configure(config).region(region);
                chain.build().await.provide_credentials().await
            }
        };
        let credentials = credentials.map_err(|error| FetchError::new(kind(&error), &error))?;
        let expiry = credentials.expiry().unwrap_or_else(|| SystemTime::now() + ASSUMED_LIFE);
        Ok((credentials, Some(expiry)))
    }
}

/// Uses ring, as Berth's other connections do.
fn chain_config() -> ProviderConfig {
    let client = Builder::new().build_with_connector_fn(|settings, components| {
        let mut connector = Connector::builder().proxy_config(https_proxy());
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
        connector.tls_provider(tls::Provider::Rustls(CryptoMode::Ring)).build()
    });
    ProviderConfig::without_region()
        .with_behavior_version(Some(BehaviorVersion::latest()))
        .with_http_client(client)
}

/// Only HTTPS is proxied. The endpoints of a container's or an instance's role are plain HTTP, so a
/// proxy would see their credentials.
fn https_proxy() -> ProxyConfig {
    let first = |names: &[&str]| {
        names.iter().find_map(|name| env::var(name).ok().filter(|it| !it.is_empty()))
    };
    let url = first(&["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"]);
    match url.and_then(|url| ProxyConfig::https(url).ok()) {
        Some(proxy) => proxy.no_proxy(first(&["NO_PROXY", "no_proxy"]).unwrap_or_default()),
        None => ProxyConfig::disabled(),
    }
}

fn sign(
    request: &mut Request,
    credentials: Credentials,
    region: &str,
) -> Result<(), Box<dyn std::error::Error>> {
    let identity = credentials.into();
    let parameters = SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name(SERVICE)
        .time(SystemTime::now())
        .settings(SigningSettings::default())
        .build()?;
    let headers = request.headers().iter();
    let headers = headers.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    let body = SignableBody::Bytes(request.body().and_then(Body::as_bytes).unwrap_or_default());
    let signable =
        SignableRequest::new(request.method().as_str(), request.url().as_str(), headers, body)?;
    let (instructions, _) = http_request::sign(signable, &parameters.into())?.into_parts();
    for header in instructions.into_parts().0 {
        request.headers_mut().insert(header.name(), secret_value(header.value())?);
    }
    Ok(())
}

fn kind(error: &CredentialsError) -> Kind {
    use CredentialsError::{InvalidConfiguration, NonRecoverable, SourceExpired};
    let mut errors = causes(error).filter_map(|error| error.downcast_ref::<CredentialsError>());
    if errors.any(|it| matches!(it, InvalidConfiguration(_) | NonRecoverable(_) | SourceExpired(_)))
    {
        return Kind::Refused;
    }
    if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
        return Kind::NotFound;
    }
    // The crate gives a token service's answer only in this text. STS throttles with a 400.
    let details = format!("{error:?}");
    if details.contains("Throttling") || details.contains("IDPCommunicationError") {
        return Kind::Outage;
    }
    let status =
        details.split_once("StatusCode(").and_then(|(_, rest)| rest.get(..3)?.parse().ok());
    status.map_or(Kind::NotFound, Kind::of_status)
}
