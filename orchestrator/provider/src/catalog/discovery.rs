//! Asks a provider about one of its models.
//!
//! Every request goes to the provider's own address. An unknown server is sent only GETs, until it
//! shows itself to be Ollama.

use std::time::Duration;

use reqwest::header::HeaderMap;
use reqwest::{Client, Method, Url};
use serde_json::{Value, json};

use super::Wait;
use super::answers::{self, Answer};
use crate::cloud::Cloud;
use crate::protocol::Protocol;

pub(super) const TIMEOUT: Duration = Duration::from_secs(3);
const LOAD_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_BODY_BYTES: usize = 8 << 20;

/// Each vendor, and how the names of its hosts end. Its built-in provider has the vendor's name.
const VENDORS: [(&str, &str); 12] = [
    ("anthropic", "api.anthropic.com"),
    ("azure", ".openai.azure.com"),
    ("bedrock", ".api.aws"),
    ("deepseek", "api.deepseek.com"),
    ("foundry", ".services.ai.azure.com"),
    ("gemini", "generativelanguage.googleapis.com"),
    ("groq", "api.groq.com"),
    ("mistral", "api.mistral.ai"),
    ("openai", "api.openai.com"),
    ("openrouter", "openrouter.ai"),
    ("vertex", "aiplatform.googleapis.com"),
    ("xai", "api.x.ai"),
];

/// All that the catalog uses of a provider.
pub(crate) struct Server<'a> {
    pub client: &'a Client,
    pub name: &'a str,
    pub protocol: Protocol,
    pub cloud: Option<Cloud>,
    /// Where its model calls go.
    pub url: &'a Url,
    /// `None` if it needs credentials that are not at hand.
    pub headers: Option<&'a HeaderMap>,
}

/// Why a server said nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Silence {
    /// It is down or starting, which is quick to find out again.
    Unavailable,
    TimedOut,
}

impl Server<'_> {
    /// The vendor at its address, or else its name, since it may be a gateway to that vendor.
    pub(super) fn vendor(&self) -> &str {
        self.cloud.map(Cloud::name).or(self.host_vendor()).unwrap_or(self.name)
    }

    fn host_vendor(&self) -> Option<&'static str> {
        let host = self.url.host_str()?;
        VENDORS.iter().find(|(_, end)| host.ends_with(end)).map(|(vendor, _)| *vendor)
    }

    pub(super) async fn ask(&self, model: &str, wait: Wait) -> Result<Answer, Silence> {
        match self.host_vendor() {
            Some("anthropic") => {
                Ok(answers::anthropic(&self.model(model).await?).unwrap_or_default())
            }
            Some("groq" | "mistral" | "openrouter") => {
                Ok(answers::listing(&self.listing().await?, model))
            }
            None if self.cloud.is_none() => self.ask_unknown(model, wait).await,
            // These say nothing that the table does not.
            _ => Ok(Answer::default()),
        }
    }

    async fn ask_unknown(&self, model: &str, wait: Wait) -> Result<Answer, Silence> {
        let mut props = self.at_root(&["props"]);
        // For a llama.cpp that has several models.
        props.query_pairs_mut().append_pair("model", model);
        let (props, running, described, listing) =
            tokio::join!(self.get(props), self.running(), self.model(model), self.listing());
        let silence = [&props, &running, &described, &listing]
            .into_iter()
            .find_map(|result| result.as_ref().err().copied());
        let [props, running, described, listing] =
            [props, running, described, listing].map(Result::unwrap_or_default);

        if let Some(answer) = answers::llama_cpp(&props).or(answers::anthropic(&described)) {
            return Ok(answer);
        }
        if answers::is_ollama(&running, &listing) {
            return self.ask_ollama(model, &running, wait).await;
        }
        let listed = answers::listing(&listing, model);
        match silence {
            Some(silence) if listed == Answer::default() => Err(silence),
            _ => Ok(listed),
        }
    }

    async fn ask_ollama(
        &self,
        model: &str,
        running: &Value,
        wait: Wait,
    ) -> Result<Answer, Silence> {
        let post = |action, timeout| {
            let body = json!({ "model": model, "stream": false });
            self.send(self.at_root(&["api", action]), Some(body), timeout)
        };
        let shown = post("show", TIMEOUT).await?;
        let answer = answers::ollama(model, &shown, running, false);
        if !answer.needs_loading || wait != Wait::ForLoading {
            return Ok(answer);
        }
        // With no prompt, this only loads the model.
        post("generate", LOAD_TIMEOUT).await?;
        Ok(answers::ollama(model, &shown, &self.running().await?, true))
    }

    async fn model(&self, model: &str) -> Result<Value, Silence> {
        if self.protocol != Protocol::Anthropic {
            return Ok(Value::Null);
        }
        self.get(extend(self.api(), &["models", model])).await
    }

    async fn listing(&self) -> Result<Value, Silence> {
        self.get(extend(self.api(), &["models"])).await
    }

    async fn running(&self) -> Result<Value, Silence> {
        self.get(self.at_root(&["api", "ps"])).await
    }

    /// The folder of the provider's API, which usually ends in `/v1`.
    fn api(&self) -> Url {
        let call = self.protocol.path().trim_start_matches("/v1");
        without(self.url.clone(), call)
    }

    /// A server's own routes are beside `/v1`.
    fn at_root(&self, path: &[&str]) -> Url {
        extend(without(self.api(), "/v1"), path)
    }

    async fn get(&self, url: Url) -> Result<Value, Silence> {
        self.send(url, None, TIMEOUT).await
    }

    /// Null if the server has no such route, or does not answer it with JSON.
    async fn send(
        &self,
        url: Url,
        body: Option<Value>,
        timeout: Duration,
    ) -> Result<Value, Silence> {
        let Some(headers) = self.headers else { return Ok(Value::Null) };
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let mut request =
            self.client.request(method, url).headers(headers.clone()).timeout(timeout);
        if let Some(body) = body {
            request = request.body(body.to_string());
        }
        let mut response = request.send().await?;
        match response.status().as_u16() {
            200 => {}
            429 | 502..=504 | 529 => return Err(Silence::Unavailable),
            _ => return Ok(Value::Null),
        }
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                return Ok(Value::Null);
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(serde_json::from_slice(&bytes).unwrap_or_default())
    }
}

impl From<reqwest::Error> for Silence {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() { Self::TimedOut } else { Self::Unavailable }
    }
}

fn without(mut url: Url, end: &str) -> Url {
    let path = url.path().strip_suffix(end).unwrap_or(url.path()).to_owned();
    url.set_path(&path);
    url
}

/// Each segment is escaped, so a model's name cannot lead to another route.
fn extend(mut url: Url, segments: &[&str]) -> Url {
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(segments);
    }
    url
}
