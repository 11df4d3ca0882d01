//! The HTTP server, and the test's handle on it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Context, ensure};
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::serve::ListenerExt;
use axum::{Json, Router, routing};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::reply::Refusal;
use super::rules::Reader;
use super::stream::{self, Writer};
use super::{Message, Protocol, Reply, Request, anthropic, chat, responses};
use crate::Launch;

const MAX_REQUEST_BYTES: usize = 32_000_000;

/// A running scripted model. Dropping it fails the test if it rejected a request, unless the test
/// took the rejections.
pub struct Model {
    address: SocketAddr,
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

struct Shared {
    script: Box<dyn Fn(&Request) -> Reply + Send + Sync>,
    hasher: RandomState,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    requests: Vec<Arc<Request>>,
    rejections: Vec<String>,
    /// Keyed by the hash of the body.
    attempts: HashMap<u64, usize>,
    forgetful: bool,
}

impl Model {
    /// The only key that the server accepts. It echoes any other, as careless servers do.
    pub const KEY: &str = "sk-scripted-5f1c9e7a3b";

    /// Gives reply number `n` to a conversation that already has `n` replies. An empty reply is
    /// never sent back, so it does not count.
    pub async fn replies(replies: impl IntoIterator<Item = Reply>) -> Self {
        let replies = Vec::from_iter(replies);
        Self::start(move |request| {
            let reply = replies.get(request.step()).cloned();
            reply.unwrap_or_else(|| {
                panic!("the script has no reply to {:?}", request.new_messages())
            })
        })
        .await
    }

    pub async fn start(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::start_at((Ipv4Addr::LOCALHOST, 0).into(), script).await
    }

    pub async fn start_at(
        address: SocketAddr,
        script: impl Fn(&Request) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let (hasher, history) = Default::default();
        let shared = Arc::new(Shared { script: Box::new(script), hasher, history });
        let route = |protocol| {
            let shared = shared.clone();
            routing::post(move |headers, body| answer(shared, protocol, headers, body))
        };
        let router = Router::new()
            .route("/v1/messages", route(Protocol::Anthropic))
            .route("/v1/responses", route(Protocol::Responses))
            .route("/v1/chat/completions", route(Protocol::Chat))
            .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES));
        let listener = TcpListener::bind(address).await.expect("the model's port is free");
        let address = listener.local_addr().expect("it is bound");
        let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
        let serve = async { axum::serve(listener, router).await.expect("serving never ends") };
        Self { address, shared, task: tokio::spawn(serve) }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The variables that point all three built-in providers here.
    pub fn env(&self) -> [(&'static str, String); 4] {
        Self::env_for(self.address)
    }

    /// Like [`Model::env`], for a server that is not running yet.
    pub fn env_for(address: SocketAddr) -> [(&'static str, String); 4] {
        [
            ("ANTHROPIC_BASE_URL", format!("http://{address}")),
            ("ANTHROPIC_API_KEY", Self::KEY.to_owned()),
            ("OPENAI_BASE_URL", format!("http://{address}/v1")),
            ("OPENAI_API_KEY", Self::KEY.to_owned()),
        ]
    }

    /// The valid requests so far, retries included.
    pub fn requests(&self) -> Vec<Arc<Request>> {
        self.shared.history.lock().requests.clone()
    }

    pub fn last_request(&self) -> Arc<Request> {
        self.shared.history.lock().requests.last().expect("the model was called").clone()
    }

    /// Stops keeping requests, whose total size is quadratic in a long run.
    pub fn stop_recording(&self) {
        self.shared.history.lock().forgetful = true;
    }

    /// Why requests were refused as invalid, since the last call of this method.
    pub fn take_rejections(&self) -> Vec<String> {
        std::mem::take(&mut self.shared.history.lock().rejections)
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.task.abort();
        let rejections = self.take_rejections();
        assert!(rejections.is_empty() || std::thread::panicking(), "rejected: {rejections:#?}");
    }
}

impl Launch {
    /// Points the orchestrator at `model`, through Anthropic's protocol.
    pub fn model(self, model: &Model) -> Self {
        self.model_by(Protocol::Anthropic, model)
    }

    pub fn model_by(self, protocol: Protocol, model: &Model) -> Self {
        self.envs(model.env()).flag("model", protocol.model())
    }
}

async fn answer(
    shared: Arc<Shared>,
    protocol: Protocol,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let sent = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let own_header = sent("x-api-key").filter(|_| protocol == Protocol::Anthropic);
    let key = own_header.or_else(|| sent("authorization")?.strip_prefix("Bearer "));
    if key != Some(Model::KEY) {
        let message = format!("Incorrect API key provided: {}", key.unwrap_or("none"));
        return refuse(protocol, Refusal::Status(401, message));
    }
    let (request, prefix, reply) = match shared.choose(protocol, headers, &body) {
        Ok(chosen) => chosen,
        Err(error) => {
            let reason = format!("{error:#}");
            eprintln!("the scripted model rejected a request: {reason}");
            shared.history.lock().rejections.push(reason.clone());
            return refuse(protocol, Refusal::Status(400, reason));
        }
    };

    if let Some(barrier) = &reply.hold {
        barrier.pass().await;
    }
    let extra_headers = AppendHeaders(reply.headers.clone());
    if let Some(refusal) = reply.refusal {
        return (extra_headers, refuse(protocol, refusal)).into_response();
    }
    let wants_usage = request.json["stream_options"]["include_usage"] == true;
    let phase = if reply.has_calls() { "commentary" } else { "final_answer" };
    let writer: &mut dyn Writer = match protocol {
        Protocol::Anthropic => &mut anthropic::Events,
        Protocol::Responses => &mut responses::Events { prefix, phase, output: Vec::new() },
        Protocol::Chat => &mut chat::Events { wants_usage, calls: 0 },
    };
    let events = stream::play(reply, writer, prefix, body.len());
    ([(header::CONTENT_TYPE, "text/event-stream")], extra_headers, events).into_response()
}

impl Shared {
    /// The request, the hash of its conversation, and the script's reply.
    fn choose(
        &self,
        protocol: Protocol,
        headers: HeaderMap,
        body: &[u8],
    ) -> anyhow::Result<(Arc<Request>, u64, Reply)> {
        let json: Value = serde_json::from_slice(body).context("the body is not JSON")?;
        ensure!(json["model"].as_str().is_some_and(|name| !name.is_empty()), "model is required");
        ensure!(json["stream"] == true, "this server only streams");
        let mut reader = Reader::default();
        reader.bind(&json["model"]);
        match protocol {
            Protocol::Anthropic => {
                ensure!(headers.contains_key("anthropic-version"), "anthropic-version is required");
                anthropic::read(&json, &mut reader)?;
            }
            Protocol::Responses => responses::read(&json, &mut reader)?,
            Protocol::Chat => chat::read(&json, &mut reader)?,
        }
        reader.finish()?;

        let (prefix, hash) = (reader.prefix(), self.hasher.hash_one(body));
        let Reader { system, tools, mut messages, .. } = reader;
        let mut sandbox = String::new();
        messages.retain(|message| match message {
            Message::User(text) if text.starts_with("[Your sandbox, as") => {
                sandbox.clone_from(text);
                false
            }
            // Otherwise a script would answer this notice in a test that runs past midnight.
            Message::User(text) => !text.starts_with("[The date is now"),
            _ => true,
        });
        let mut history = self.history.lock();
        let attempt = *history.attempts.entry(hash).and_modify(|count| *count += 1).or_insert(1);
        let request =
            Request { protocol, system, tools, messages, sandbox, attempt, json, headers };
        let request = Arc::new(request);
        if !history.forgetful {
            history.requests.push(request.clone());
        }
        drop(history);

        let reply = catch_unwind(AssertUnwindSafe(|| (self.script)(&request)));
        let reply = reply.ok().context("the script panicked")?;
        let reply = reply.earlier_attempts.get(attempt - 1).cloned().unwrap_or(reply);
        Ok((request, prefix, reply))
    }
}

fn refuse(protocol: Protocol, refusal: Refusal) -> Response {
    let (status, body) = match (protocol, refusal) {
        (Protocol::Anthropic, Refusal::Overflow) => {
            (400, anthropic::error(400, "prompt is too long"))
        }
        (Protocol::Anthropic, Refusal::Status(status, message)) => {
            (status, anthropic::error(status, &message))
        }
        (_, Refusal::Overflow) => {
            (400, chat::error(400, Some("context_length_exceeded"), "The input is too long."))
        }
        (_, Refusal::Status(status, message)) => (status, chat::error(status, None, &message)),
    };
    (StatusCode::from_u16(status).expect("the script gives a status"), Json(body)).into_response()
}
