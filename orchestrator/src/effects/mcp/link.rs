//! One connection to an MCP server, over either transport. Dropping it closes the connection.

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use rmcp::model::{
    ClientJsonRpcMessage, ClientRequest, JsonRpcMessage, ServerJsonRpcMessage, ServerResult,
};
use rmcp::service::{ClientInitializeError, ClientServiceExt, RunningService};
use rmcp::transport::Transport;
use rmcp::{Peer, RoleClient, ServiceError};
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::client::Client;
use super::handshake::Handshake;
use super::questions::Listener;
use super::{Disconnect, SETUP_TIMEOUT, ServerError, http};

/// The most messages that a server may send between two of our requests.
pub const MAX_MESSAGES: usize = 100_000;
const MAX_QUOTED_BYTES: usize = 4 << 10;

pub struct Link {
    service: RunningService<RoleClient, Client>,
    cause: Cause,
    is_retired: AtomicBool,
    is_listed: AtomicBool,
    ended: DropGuard,
}

/// Why a transport ended, which the MCP client does not pass on.
pub type Cause = Arc<OnceLock<Disconnect>>;

impl Link {
    pub(super) async fn open(
        transport: impl Transport<RoleClient> + 'static,
        cause: Cause,
        handshake: &Handshake,
    ) -> Result<Self, ServerError> {
        let client = Client { version: handshake.version.clone(), questions: Arc::default() };
        let metered = Metered { transport, cause: cause.clone(), received: 0 };
        let opening = client.serve_with_lifecycle(metered, handshake.mode());
        let opened = timeout(SETUP_TIMEOUT, opening).await;
        let error = match opened.map_err(|_| ServerError::Timeout(SETUP_TIMEOUT))? {
            Ok(service) => {
                let ended = CancellationToken::new().drop_guard();
                let (is_retired, is_listed) = (false.into(), false.into());
                return Ok(Self { service, cause, is_retired, is_listed, ended });
            }
            Err(ClientInitializeError::LegacyFallbackFailed { fallback, .. }) => *fallback,
            Err(error) => error,
        };
        let cause = match &error {
            ClientInitializeError::TransportError { error, .. } => explain(&cause, error),
            error => explain(&cause, error),
        };
        Err(match handshake.after(&error) {
            Some(next) => ServerError::TryAnother { cause: cause.into(), next },
            None => cause,
        })
    }

    /// Sends a request that changes nothing.
    pub async fn request(&self, request: ClientRequest) -> Result<Value, ServiceError> {
        let lists_tools = matches!(request, ClientRequest::ListToolsRequest(_));
        let result = self.peer().send_request(request).await?;
        self.is_listed.fetch_or(lists_tools, Ordering::Relaxed);
        Ok(json(result))
    }

    /// Whether the server has listed tools over this connection.
    pub fn is_listed(&self) -> bool {
        self.is_listed.load(Ordering::Relaxed)
    }

    pub fn listen(&self) -> Listener {
        self.service.service().questions.listen()
    }

    pub fn peer(&self) -> &Peer<RoleClient> {
        self.service.peer()
    }

    pub fn is_usable(&self) -> bool {
        !self.is_retired.load(Ordering::Relaxed)
            && self.cause.get().is_none()
            && !self.peer().is_transport_closed()
    }

    /// Makes the next call open a new connection. Calls in progress keep using this one.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    /// Cancelled when this is dropped.
    pub fn ended(&self) -> CancellationToken {
        self.ended.token().clone()
    }

    pub fn explain(&self, error: &ServiceError) -> ServerError {
        explain(&self.cause, error)
    }
}

/// A result as JSON. The MCP client's types are all or nothing, and one that does not fit them is
/// still of use.
pub fn json(result: ServerResult) -> Value {
    serde_json::to_value(result).unwrap_or_default()
}

fn explain(cause: &Cause, error: &(dyn Error + 'static)) -> ServerError {
    let innermost = || anyhow::Chain::new(error).last().unwrap_or(error).to_string();
    let text = cause
        .get()
        .map(ToString::to_string)
        .or_else(|| http::explain(error))
        .unwrap_or_else(innermost);
    ServerError::Connection(text[..text.floor_char_boundary(MAX_QUOTED_BYTES)].into())
}

/// Closes the connection if the server sends more than [`MAX_MESSAGES`].
struct Metered<T> {
    transport: T,
    cause: Cause,
    received: usize,
}

impl<T: Transport<RoleClient>> Transport<RoleClient> for Metered<T> {
    type Error = T::Error;

    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = Result<(), T::Error>> + Send + 'static {
        if matches!(message, JsonRpcMessage::Request(_)) {
            self.received = 0;
        }
        self.transport.send(message)
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        let message = self.transport.receive().await?;
        self.received += 1;
        if self.received > MAX_MESSAGES {
            self.cause.get_or_init(|| Disconnect::TooManyMessages);
            return None;
        }
        Some(message)
    }

    fn close(&mut self) -> impl Future<Output = Result<(), T::Error>> + Send {
        self.transport.close()
    }
}
