//! Makes the HTTP call to a model, with one attempt and no redirects.

use std::collections::BTreeMap;
use std::env;
use std::time::Duration;

use berth_api::v1::{ModelFailure, ModelSettings, Provider, Usage};
use reqwest::{Client, redirect};

use crate::catalog::{Catalog, Server};
use crate::draft::Draft;
use crate::endpoint::{self, ConfigError, ConfigProblem, Endpoint, Key};
use crate::error::CallError;
use crate::{Delta, Failure, InvalidSetting, ProviderConfig, Reply, Request, response, settings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The providers that a server can call.
pub struct Providers {
    client: Client,
    endpoints: BTreeMap<String, Endpoint>,
    idle_timeout: Duration,
    pub(crate) catalog: Catalog,
}

impl Providers {
    /// Adds `anthropic`, `openai` and `openai-chat` to `named`, and reads the keys from the
    /// environment. A call fails when its reply does not grow for `idle_timeout`.
    pub fn new(
        named: BTreeMap<String, ProviderConfig>,
        idle_timeout: Duration,
    ) -> Result<Self, ConfigError> {
        let variables = |name: &str| {
            Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let endpoints = endpoint::all(named, &variables)?;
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
        Ok(Self { client, endpoints, idle_timeout, catalog: Catalog::default() })
    }

    /// Checks the fields that are set.
    pub fn check(&self, settings: &ModelSettings) -> Result<(), InvalidSetting> {
        settings::check(settings, &self.endpoints.keys().map(String::as_str).collect::<Vec<_>>())
    }

    /// The variable that should hold the key for `PROVIDER/MODEL`, if it needs one and has none.
    pub fn missing_key(&self, model: &str) -> Option<&str> {
        match &self.endpoints.get(settings::split_name(model).0)?.key {
            Key::Missing(variable) => Some(variable),
            Key::Sent(_) | Key::Unset(_) => None,
        }
    }

    /// The scheme, host and port that calls to `PROVIDER/MODEL` go to.
    pub fn origin(&self, model: &str) -> Option<String> {
        Some(self.endpoints.get(settings::split_name(model).0)?.url.origin().ascii_serialization())
    }

    /// Every provider, in order of name.
    pub fn summaries(&self) -> impl Iterator<Item = Provider> {
        self.endpoints.iter().map(|(name, endpoint)| Provider {
            name: name.clone(),
            protocol: endpoint.protocol.name().into(),
            address: endpoint.address(),
            missing_variable: self.missing_key(&format!("{name}/")).unwrap_or_default().into(),
        })
    }

    /// The provider as the catalog sees it.
    pub(crate) fn server<'a>(&'a self, name: &'a str) -> Option<Server<'a>> {
        let Endpoint { protocol, url, headers, key, .. } = self.endpoints.get(name)?;
        let headers = (!matches!(key, Key::Missing(_))).then_some(headers);
        Some(Server { client: &self.client, name, protocol: *protocol, url, headers })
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
            rejection: None,
            usage: Usage::default(),
        };
        // The settings were checked when they came in, but perhaps under another config file.
        self.check(&request.settings).map_err(|error| permanent(format!("model.{error}")))?;
        let name = &request.settings.name;
        let endpoint = self.endpoints.get(settings::split_name(name).0).ok_or_else(|| {
            permanent(
                "no model is set. Give --model to the server, or a model to the agent.".into(),
            )
        })?;
        crate::media::check_limits(request, endpoint.protocol)?;
        let body = endpoint.protocol.encode(request, &endpoint.quirks);
        let body =
            body.map_err(|error| permanent(format!("cannot encode the request: {error}")))?;

        let mut draft = Draft::new(&mut on_delta);
        let mut reply = self.stream(endpoint, body, &mut draft).await;
        if let Err(CallError::Api(error)) = &mut reply {
            error.rejection =
                error.examine(request, endpoint.protocol, &endpoint.quirks).map(Box::new);
        }
        let reply = reply.map(|reply| crate::markup::calls::resolve(reply, &request.context.tools));
        let reply = reply.map(|reply| crate::reasoning::attribute(reply, name));
        reply.map_err(|error| error.explain(name, endpoint, draft.usage))
    }

    async fn stream(
        &self,
        endpoint: &Endpoint,
        body: Vec<u8>,
        draft: &mut Draft<'_>,
    ) -> Result<Reply, CallError> {
        if let Key::Missing(variable) = &endpoint.key {
            return Err(CallError::MissingKey(variable.clone()));
        }
        let transport = |error| CallError::from_transport(error, self.idle_timeout);
        let post = self.client.post(endpoint.url.clone()).headers(endpoint.headers.clone());
        let response = post.body(body).send().await.map_err(transport)?;
        response::read(response, endpoint.protocol, self.idle_timeout, draft).await
    }
}
