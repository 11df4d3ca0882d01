//! The connection to an orchestrator. Calls and streams made through it outlast a restart.

use std::{cell::Cell, error::Error, path::PathBuf, time::Duration};

use anyhow::Result;
use berth_api::v1::{
    GetSessionRequest, InterruptRequest, Session, StreamEventsRequest,
    agent_service_client::AgentServiceClient, environment_service_client::EnvironmentServiceClient,
    session_service_client::SessionServiceClient, skill_service_client::SkillServiceClient,
    stream_events_response::Update, vault_service_client::VaultServiceClient,
    workspace_service_client::WorkspaceServiceClient,
};
use berth_shared::{
    MAX_MESSAGE_BYTES,
    client::{Channel, Connector, Credentials},
    id::ClientId,
};
use futures::stream::LocalBoxStream;
use tokio::time::Instant;
use tonic::{Code, Response, Status};

use crate::view;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub type Updates<'a> = LocalBoxStream<'a, Result<Update, CallError>>;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The orchestrator
    #[arg(long, global = true, value_name = "URL", default_value = "http://127.0.0.1:7420")]
    server: String,
    /// An API key. Prefer the variable, since other users can read a command's arguments
    #[arg(long, global = true, value_name = "KEY")]
    api_key: Option<String>,
    /// Who must have signed the server's certificate, in place of the system's roots
    #[arg(long, global = true, value_name = "PEM")]
    server_ca: Option<PathBuf>,
    /// A certificate to present, for mutual TLS
    #[arg(long, global = true, value_name = "PEM")]
    client_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, global = true, value_name = "PEM")]
    client_key: Option<PathBuf>,
    /// How long to wait for a server that went away in mid-command
    #[arg(long, global = true, value_name = "TIME", default_value = "2m")]
    reconnect_timeout: humantime::Duration,
}

impl Connection {
    pub fn open(self) -> Result<Client> {
        let credentials = Credentials {
            token: self.api_key,
            ca: self.server_ca,
            cert: self.client_cert,
            key: self.client_key,
        };
        Ok(Client {
            channel: Connector::new(&credentials)?.channel(&self.server)?,
            url: self.server,
            patience: *self.reconnect_timeout,
            reached: Cell::new(false),
        })
    }
}

/// A failed call, worded for a person.
#[derive(Debug, thiserror::Error)]
#[error("{explanation}")]
pub struct CallError {
    pub status: Status,
    explanation: String,
}

impl CallError {
    /// Whether the server answered no, so that the call is known to have changed nothing.
    pub fn is_refusal(&self) -> bool {
        !is_outage(&self.status)
    }
}

pub struct Client {
    channel: Channel,
    url: String,
    patience: Duration,
    /// A server that never answered is more likely misnamed than restarting, and is not awaited.
    reached: Cell<bool>,
}

impl Client {
    pub fn sessions(&self) -> SessionServiceClient<Channel> {
        SessionServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn workspace(&self) -> WorkspaceServiceClient<Channel> {
        WorkspaceServiceClient::new(self.channel.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn agents(&self) -> AgentServiceClient<Channel> {
        AgentServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn environments(&self) -> EnvironmentServiceClient<Channel> {
        EnvironmentServiceClient::new(self.channel.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn skills(&self) -> SkillServiceClient<Channel> {
        SkillServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn vaults(&self) -> VaultServiceClient<Channel> {
        VaultServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Makes a call that is safe to repeat, as often as an outage requires.
    pub async fn call<T>(
        &self,
        attempt: impl AsyncFn() -> Result<Response<T>, Status>,
    ) -> Result<T, CallError> {
        let mut outage = None;
        loop {
            match attempt().await {
                Ok(response) => {
                    self.reached.set(true);
                    return Ok(response.into_inner());
                }
                Err(status) => self.wait_out(status, &mut outage).await?,
            }
        }
    }

    pub async fn session(&self, session_id: &str) -> Result<Session, CallError> {
        let request = GetSessionRequest { session_id: session_id.into() };
        let response = self.call(async || self.sessions().get_session(request.clone()).await);
        Ok(response.await?.session.unwrap_or_default())
    }

    /// Returns once the turn has ended.
    pub async fn interrupt(&self, session_id: &str, turn: i32) -> Result<(), CallError> {
        let request_id = ClientId::mint().into();
        let request = InterruptRequest { session_id: session_id.into(), turn, request_id };
        self.call(async || self.sessions().interrupt(request.clone()).await).await.map(drop)
    }

    /// What happens in a session from the state given, each event once. Ends only with an error.
    /// It is open on return, so a message sent next misses none of its live text.
    pub async fn follow(&self, session: &Session) -> Result<Updates<'_>, CallError> {
        let mut request = StreamEventsRequest {
            session_id: session.session_id.clone(),
            after_sequence: session.last_sequence,
            skip_deltas: false,
        };
        let open = async |request: StreamEventsRequest| {
            self.call(async || self.sessions().stream_events(request.clone()).await).await
        };
        let mut responses = open(request.clone()).await?;
        Ok(Box::pin(async_stream::try_stream! {
            loop {
                let status = loop {
                    let update = match responses.message().await {
                        Ok(Some(response)) => response.update,
                        Ok(None) => break Status::unavailable("the server ended the stream"),
                        Err(status) => break status,
                    };
                    if let Some(Update::Event(event)) = &update {
                        request.after_sequence = event.sequence;
                    }
                    if let Some(update) = update {
                        yield update;
                    }
                };
                if !is_outage(&status) {
                    Err(self.explain(status))?;
                }
                tokio::time::sleep(FIRST_PAUSE).await;
                responses = open(request.clone()).await?;
            }
        }))
    }

    /// Pauses before another try, or gives up. `since` is when this outage began.
    pub async fn wait_out(
        &self,
        status: Status,
        since: &mut Option<Instant>,
    ) -> Result<(), CallError> {
        if status.source().is_none() {
            self.reached.set(true);
        }
        let waited = since.map_or(Duration::ZERO, |since| since.elapsed());
        if !is_outage(&status) || !self.reached.get() || waited >= self.patience {
            return Err(self.explain(status));
        }
        if since.is_none() {
            *since = Some(Instant::now());
            let patience = humantime::format_duration(self.patience);
            view::note(format!("[{}; trying again for up to {patience}]", cause(&status)));
        }
        tokio::time::sleep((waited / 2).clamp(FIRST_PAUSE, LONGEST_PAUSE)).await;
        Ok(())
    }

    pub fn explain(&self, status: Status) -> CallError {
        let (url, cause) = (&self.url, cause(&status));
        let explanation = match status.code() {
            _ if status.source().is_some() => format!(
                "no answer from {url}: {cause}. Check that `berth serve` is running there, that \
                 --server has the right scheme, and that --server-ca covers a private certificate"
            ),
            Code::Unauthenticated => format!("{cause} (the key is BERTH_API_KEY or --api-key)"),
            Code::Unimplemented => {
                format!("{url} does not offer this call; check that --server names an orchestrator")
            }
            _ => cause,
        };
        CallError { status, explanation }
    }
}

/// A status with a source was made on this side, from a broken connection.
fn is_outage(status: &Status) -> bool {
    status.code() == Code::Unavailable || status.source().is_some()
}

fn cause(status: &Status) -> String {
    let root = std::iter::successors(status.source(), |&error| error.source()).last();
    root.map_or_else(|| status.message().to_owned(), ToString::to_string)
}

/// Collects a listing, up to `limit` items. `page` maps a token to items and the next token.
pub async fn pages<T>(
    limit: usize,
    page: impl AsyncFn(String) -> Result<(Vec<T>, String), CallError>,
) -> Result<Vec<T>, CallError> {
    let (mut all, mut token) = page(String::new()).await?;
    while !token.is_empty() && all.len() < limit {
        let (items, next) = page(token).await?;
        all.extend(items);
        token = next;
    }
    all.truncate(limit);
    Ok(all)
}
