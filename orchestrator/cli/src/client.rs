//! The connection to an orchestrator. Calls and event streams made through it survive a server
//! restart: they are retried with back-off for up to `--reconnect-timeout`.

use std::{cell::Cell, error::Error, path::PathBuf, time::Duration};

use anyhow::Result;
use backon::{ExponentialBuilder, Retryable};
use berth_api::v1::schedule_service_client::ScheduleServiceClient;
use berth_api::v1::{
    GetSessionRequest, InterruptRequest, Session, StreamEventsRequest,
    agent_service_client::AgentServiceClient, environment_service_client::EnvironmentServiceClient,
    key_service_client::KeyServiceClient, model_service_client::ModelServiceClient,
    session_service_client::SessionServiceClient, skill_service_client::SkillServiceClient,
    stream_events_response::Update, usage_service_client::UsageServiceClient,
    vault_service_client::VaultServiceClient, webhook_service_client::WebhookServiceClient,
    workspace_service_client::WorkspaceServiceClient,
};
use berth_shared::{
    MAX_MESSAGE_BYTES,
    client::{Channel, Connector, Credentials, Dialer},
    id::ClientId,
};
use futures::stream::LocalBoxStream;
use tokio::time::Instant;
use tokio_util::sync::DropGuard;
use tonic::{Code, Response, Status};

use crate::view;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);
/// Has no limit on attempts, because `--reconnect-timeout` limits the total time.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(MIN_RETRY_DELAY)
    .with_factor(1.5)
    .with_max_delay(Duration::from_secs(1))
    .without_max_times();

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
        let connector = Connector::new(&credentials)?;
        Ok(Client {
            channel: connector.channel(&self.server)?,
            dialer: connector.dialer(&self.server, None)?,
            url: self.server,
            reconnect_timeout: *self.reconnect_timeout,
            reached: Cell::new(false),
        })
    }
}

/// A failed call, with an explanation for the user.
#[derive(Debug, thiserror::Error)]
#[error("{explanation}")]
pub struct CallError {
    pub status: Status,
    explanation: String,
}

impl CallError {
    /// Whether the server rejected the call, which is then known to have changed nothing.
    pub fn is_rejection(&self) -> bool {
        !is_outage(&self.status)
    }
}

pub struct Client {
    channel: Channel,
    dialer: Dialer,
    url: String,
    reconnect_timeout: Duration,
    /// Whether the server has ever answered. If not, its address is more likely wrong than it is
    /// restarting, so calls are not retried.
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

    /// For a call that streams both ways. Dropping the guard cancels it.
    pub fn workspace_alone(&self) -> (WorkspaceServiceClient<Channel>, DropGuard) {
        let (channel, connection) = self.dialer.dial();
        (WorkspaceServiceClient::new(channel), connection)
    }

    pub fn reconnect_timeout(&self) -> Duration {
        self.reconnect_timeout
    }

    pub fn agents(&self) -> AgentServiceClient<Channel> {
        AgentServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn environments(&self) -> EnvironmentServiceClient<Channel> {
        EnvironmentServiceClient::new(self.channel.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn keys(&self) -> KeyServiceClient<Channel> {
        KeyServiceClient::new(self.channel.clone())
    }

    pub fn models(&self) -> ModelServiceClient<Channel> {
        ModelServiceClient::new(self.channel.clone())
    }

    pub fn schedules(&self) -> ScheduleServiceClient<Channel> {
        ScheduleServiceClient::new(self.channel.clone())
    }

    pub fn skills(&self) -> SkillServiceClient<Channel> {
        SkillServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn usage(&self) -> UsageServiceClient<Channel> {
        UsageServiceClient::new(self.channel.clone())
    }

    pub fn vaults(&self) -> VaultServiceClient<Channel> {
        VaultServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn webhooks(&self) -> WebhookServiceClient<Channel> {
        WebhookServiceClient::new(self.channel.clone())
    }

    /// Makes a call, retrying it during an outage. The call must be safe to repeat.
    pub async fn call<T>(
        &self,
        attempt: impl AsyncFn() -> Result<Response<T>, Status>,
    ) -> Result<T, CallError> {
        self.retry(attempt).await.map(Response::into_inner)
    }

    /// Like [`Self::call`], for an attempt that returns something other than a gRPC response.
    pub async fn retry<T>(
        &self,
        attempt: impl AsyncFn() -> Result<T, Status>,
    ) -> Result<T, CallError> {
        let mut outage_start = None;
        let result = (|| attempt())
            .retry(BACKOFF)
            .when(|status| self.should_retry(status, &mut outage_start))
            .await;
        let value = result.map_err(|status| self.explain(status))?;
        self.reached.set(true);
        Ok(value)
    }

    pub async fn session(&self, session_id: &str) -> Result<Session, CallError> {
        let request = GetSessionRequest { session_id: session_id.into(), ..Default::default() };
        let response = self.call(async || self.sessions().get_session(request.clone()).await);
        Ok(response.await?.session.unwrap_or_default())
    }

    /// Returns once the turn has ended.
    pub async fn interrupt(&self, session_id: &str, turn: i32) -> Result<(), CallError> {
        let request_id = ClientId::generate().into();
        let request = InterruptRequest { session_id: session_id.into(), turn, request_id };
        self.call(async || self.sessions().interrupt(request.clone()).await).await.map(drop)
    }

    /// Streams the session's updates after `session.last_sequence`, with each event exactly once.
    /// The stream ends only with an error. It is already open on return, so it has all the live
    /// text of a message that is sent next.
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
                tokio::time::sleep(MIN_RETRY_DELAY).await;
                responses = open(request.clone()).await?;
            }
        }))
    }

    /// Whether to retry after `status`. Tells the user when an outage starts.
    fn should_retry(&self, status: &Status, outage_start: &mut Option<Instant>) -> bool {
        if status.source().is_none() {
            self.reached.set(true);
        }
        let waited = outage_start.map_or(Duration::ZERO, |start| start.elapsed());
        if !is_outage(status) || !self.reached.get() || waited >= self.reconnect_timeout {
            return false;
        }
        if outage_start.is_none() {
            *outage_start = Some(Instant::now());
            let timeout = humantime::format_duration(self.reconnect_timeout);
            let (url, cause) = (&self.url, cause(status));
            view::note(format!("[Berth at {url}: {cause}; trying again for up to {timeout}]"));
        }
        true
    }

    pub fn explain(&self, status: Status) -> CallError {
        let (url, cause) = (&self.url, cause(&status));
        let explanation = match status.code() {
            _ if status.source().is_some() => format!(
                "no answer from {url}: {cause}. Check that `berth up` or `berth serve` is running \
                 there, that --server has the right scheme, and that --server-ca covers a private \
                 certificate"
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

/// Whether the server is unavailable. A status with a source was created locally, from a broken
/// connection.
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
