//! Makes the HTTP call to a model, with one attempt and no redirects.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::env;
use std::time::{Duration, Instant};

use berth_api::v1::{ModelFailure, ModelSettings, Usage};
use bytes::Bytes;
use reqwest::{Client, Response, StatusCode, Url, redirect};

use crate::catalog::{Catalog, Server};
use crate::config::{ConfigError, ConfigProblem};
use crate::draft::Draft;
use crate::endpoint::{self, Endpoint, Key};
use crate::error::CallError;
use crate::{
    Delta, Failure, InvalidSetting, ProviderConfig, Reply, Request, Setup, TenantKey, markup,
    media, reasoning, response, settings,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The providers that a server can call.
pub struct Providers {
    client: Client,
    endpoints: BTreeMap<String, Endpoint>,
    /// The built-in providers that are not set up far enough to have an address.
    unusable: BTreeMap<String, ConfigError>,
    idle_timeout: Duration,
    pub(crate) catalog: Catalog,
}

impl Providers {
    /// Adds the built-in providers to `named`, and reads the keys from the environment. It asks no
    /// cloud for credentials. A call fails when its reply does not grow for `idle_timeout`.
    pub fn new(
        named: BTreeMap<String, ProviderConfig>,
        idle_timeout: Duration,
    ) -> Result<Self, ConfigError> {
        let variables = |name: &str| {
            Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let endpoints = endpoint::all(named, &variables)?;
        let unusable = endpoint::unusable(&endpoints, &variables);
        berth_shared::install_crypto_provider();
        let client = Client::builder()
            .user_agent(berth_shared::USER_AGENT)
            // A redirect would carry the key to an address that the operator did not choose.
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(idle_timeout)
            .build()
            .map_err(|error| ConfigError {
                setting: "providers".to_owned(),
                problem: ConfigProblem::Https(error),
            })?;
        Ok(Self { client, endpoints, unusable, idle_timeout, catalog: Catalog::default() })
    }

    /// Checks the fields that are set.
    pub fn check(&self, settings: &ModelSettings) -> Result<(), InvalidSetting> {
        let names = self.endpoints.keys().chain(self.unusable.keys());
        settings::check(settings, &names.map(String::as_str).collect::<Vec<_>>())
    }

    /// Every provider by name, and how it is set up. Nothing is called to find that out.
    pub fn list(&self) -> BTreeMap<&str, Setup> {
        let usable = self.endpoints.iter().map(|(name, it)| (name.as_str(), Setup::from(it)));
        let unusable = self.unusable.iter().map(|(name, it)| (name.as_str(), Setup::from(it)));
        usable.chain(unusable).collect()
    }

    /// The endpoint of `PROVIDER/MODEL`, with the tenant's key if there is one.
    fn endpoint(&self, model: &str, key: Option<&TenantKey>) -> Result<Cow<'_, Endpoint>, String> {
        let provider = settings::split_name(model).0;
        if let Some(error) = self.unusable.get(provider) {
            return Err(format!("{model}: {error}. Fix that, and restart Berth."));
        }
        let endpoint = self
            .endpoints
            .get(provider)
            .ok_or("no model is set. Give --model to the server, or a model to the agent.")?;
        let Some(key) = key else { return Ok(Cow::Borrowed(endpoint)) };
        let endpoint = endpoint.with_tenant_key(key);
        endpoint.map(Cow::Owned).map_err(|problem| format!("{model}: the vault's key {problem}"))
    }

    /// The scheme, host and port that calls to `PROVIDER/MODEL` go to.
    pub fn origin(&self, model: &str) -> Option<String> {
        Some(self.endpoints.get(settings::split_name(model).0)?.url.origin().ascii_serialization())
    }

    /// The provider as the catalog sees it.
    pub(crate) fn server<'a>(&'a self, name: &'a str) -> Option<Server<'a>> {
        let Endpoint { protocol, cloud, url, headers, key, .. } = self.endpoints.get(name)?;
        let headers = (!matches!(key, Key::Missing(_))).then_some(headers);
        Some(Server {
            client: &self.client,
            name,
            protocol: *protocol,
            cloud: *cloud,
            url,
            headers,
        })
    }

    /// Makes one attempt. Dropping the future closes the stream.
    pub async fn call(
        &self,
        request: &Request,
        mut on_delta: impl FnMut(Delta<'_>) + Send,
    ) -> Result<Reply, Failure> {
        let permanent = |message| Failure {
            kind: ModelFailure::Permanent,
            message,
            retry_after: None,
            is_rate_limit: false,
            is_unsent: true,
            rejection: None,
            usage: Usage::default(),
        };
        // The settings were checked when they came in, but perhaps under another config file.
        self.check(&request.settings).map_err(|error| permanent(format!("model.{error}")))?;
        let name = &request.settings.name;
        let endpoint = &*self.endpoint(name, request.tenant_key.as_ref()).map_err(permanent)?;
        let url = endpoint.url_for(settings::split_name(name).1);
        let url = url.map_err(|error| permanent(format!("model.name: {error}")))?;
        let tools = &request.context.tools;
        media::check_limits(request, endpoint.protocol)?;
        let body = endpoint.protocol.encode(request, &endpoint.quirks);
        let body = body.and_then(|body| endpoint.adapt_body(body));
        let body =
            body.map_err(|error| permanent(format!("cannot encode the request: {error}")))?;

        let mut draft = Draft::new(&mut on_delta);
        let mut reply = self.stream(endpoint, url, body, &mut draft).await;
        if let Err(CallError::Api(error)) = &mut reply {
            error.rejection =
                error.examine(request, endpoint.protocol, &endpoint.quirks).map(Box::new);
        }
        let reply = reply.map(|reply| markup::calls::resolve(reply, tools));
        let reply = reply.map(|reply| reasoning::attribute(reply, name));
        reply.map_err(|error| error.explain(name, endpoint, draft.usage))
    }

    async fn stream(
        &self,
        endpoint: &Endpoint,
        url: Url,
        body: Vec<u8>,
        draft: &mut Draft<'_>,
    ) -> Result<Reply, CallError> {
        let response = self.post(endpoint, url, body.into()).await?;
        response::read(response, endpoint.protocol, self.idle_timeout, draft).await
    }

    async fn post(
        &self,
        endpoint: &Endpoint,
        url: Url,
        body: Bytes,
    ) -> Result<Response, CallError> {
        let transport = |error| CallError::from_transport(error, self.idle_timeout);
        let send = || async {
            let mut post =
                self.client.post(url.clone()).body(body.clone()).build().map_err(transport)?;
            endpoint.authorize(&mut post).await?;
            self.client.execute(post).await.map_err(transport)
        };
        let start = Instant::now();
        let response = send().await?;
        // A token can be revoked, or expire early by the server's clock. Try a new one, once.
        if let Key::Chain(chain) = &endpoint.key
            && matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
        {
            chain.refused(start);
            return send().await;
        }
        Ok(response)
    }
}
