//! One connection to an MCP server, over either transport. Dropping it closes the connection.

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use rmcp::model::{
    ClientCapabilities, ClientConfig, ClientJsonRpcMessage, Implementation, JsonRpcMessage,
    ProtocolVersion, ServerJsonRpcMessage,
};
use rmcp::service::{ClientInitializeError, RunningService};
use rmcp::transport::Transport;
use rmcp::{Peer, RoleClient, ServiceError, ServiceExt};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Disconnect, SETUP_TIMEOUT, ServerError, http};

/// The most messages that a server may send between two of our requests.
pub const MAX_MESSAGES: usize = 100_000;
const MAX_QUOTED_BYTES: usize = 4 << 10;

pub struct Link {
    service: RunningService<RoleClient, ClientConfig>,
    cause: Cause,
    is_retired: AtomicBool,
    ended: DropGuard,
}

/// Why a transport ended, which the MCP client does not pass on.
pub type Cause = Arc<OnceLock<Disconnect>>;

impl Link {
    pub(super) async fn open(
        transport: impl Transport<RoleClient> + 'static,
        cause: Cause,
    ) -> Result<Self, ServerError> {
        let berth = Implementation::new("berth", env!("CARGO_PKG_VERSION"));
        let client = ClientConfig::new(ClientCapabilities::default(), berth)
            .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE);
        let metered = Metered { transport, cause: cause.clone(), received: 0 };
        let error = match timeout(SETUP_TIMEOUT, client.serve(metered)).await {
            Ok(Ok(service)) => {
                let ended = CancellationToken::new().drop_guard();
                return Ok(Self { service, cause, is_retired: false.into(), ended });
            }
            Ok(Err(ClientInitializeError::TransportError { error, .. })) => explain(&cause, &error),
            Ok(Err(error)) => explain(&cause, &error),
            Err(_) => ServerError::Timeout(SETUP_TIMEOUT),
        };
        Err(error)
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
