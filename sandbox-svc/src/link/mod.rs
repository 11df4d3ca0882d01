//! The service's end of the connection to one guest.
//!
//! A guest shares its container with the user's code, so nothing that it says is trusted. Whatever
//! it sends, or fails to send, ends at most its own link.

mod call;
mod error;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use berth_wire::message::{self, Boot};
pub use berth_wire::message::{Secrets, Settings};
use berth_wire::{Connection, Stream, greeting};
pub use berth_wire::{HOME, WORKSPACE};
use bytes::Bytes;
pub use call::Call;
pub use error::LinkError;
use tokio::io::{AsyncWrite, DuplexStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_util::io::StreamReader;

/// The guest, as a static executable.
pub static GUEST_BINARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));
/// What the guest needs to start and kill the user's processes, and to save and restore their files.
pub const CAPABILITIES: [&str; 6] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"];

/// How long a guest may take over anything that does not wait for the user's code.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_CALLS: usize = 256;
/// One that stalls holds about 1 MiB of the service's memory.
pub const MAX_PROXY_CONNECTIONS: usize = 256;
/// How many connections past that limit are being told so at once.
const MAX_PROXY_REFUSALS: usize = 128;
const TREE_BUFFER: usize = 256 << 10;
const PROXY_BUFFER: usize = 64 << 10;

/// Dropping the last clone ends the connection. The guest goes on.
#[derive(Clone)]
pub struct Link {
    shared: Arc<Shared>,
    boot_id: Arc<str>,
    takes_secrets: bool,
}

pub enum ProxyConnection {
    Admitted(DuplexStream),
    /// It is closed when this is dropped.
    OneTooMany(Call),
}

struct Shared {
    connection: Arc<Connection>,
    /// Why the link ended, once it has.
    ended: watch::Sender<Option<LinkError>>,
    calls: Arc<Semaphore>,
    proxy_connections: Arc<Semaphore>,
    proxy_refusals: Arc<Semaphore>,
    patience: Duration,
}

impl Link {
    /// Greets and configures the guest whose standard output and input these are.
    pub async fn connect(
        output: impl futures::Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
        input: impl AsyncWrite + Send + Unpin + 'static,
        settings: Settings,
    ) -> Result<Self, LinkError> {
        Self::connect_with_patience(output, input, settings, PATIENCE).await
    }

    async fn connect_with_patience(
        output: impl futures::Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
        mut to_guest: impl AsyncWrite + Send + Unpin + 'static,
        settings: Settings,
        patience: Duration,
    ) -> Result<Self, LinkError> {
        let mut from_guest = StreamReader::new(output);
        let greet = greeting::greet(&mut from_guest, &mut to_guest, uuid::Uuid::new_v4().as_u128());
        match timeout(patience, greet).await {
            Ok(Ok(greeting::VERSION)) => {}
            Ok(Ok(guest)) => return Err(LinkError::Version { guest }),
            Ok(Err(_)) => return Err(LinkError::Lost),
            Err(_) => return Err(LinkError::Silent),
        }

        let shared = Arc::new(Shared {
            connection: Connection::new(),
            ended: watch::Sender::new(None),
            calls: Arc::new(Semaphore::new(MAX_CALLS)),
            proxy_connections: Arc::new(Semaphore::new(MAX_PROXY_CONNECTIONS)),
            proxy_refusals: Arc::new(Semaphore::new(MAX_PROXY_REFUSALS)),
            patience,
        });
        let (connection, owner) = (shared.connection.clone(), Arc::downgrade(&shared));
        let mut ended = shared.ended.subscribe();
        tokio::spawn(async move {
            let reason = tokio::select! {
                broken = connection.run(&mut from_guest, &mut to_guest, None::<fn(Stream)>) => broken.into(),
                () = silence(&owner, patience) => LinkError::Silent,
                _ = ended.changed() => return,
            };
            if let Some(shared) = owner.upgrade() {
                shared.end(reason);
            }
        });

        let Boot { id: boot_id, takes_secrets } =
            shared.control(message::Call::Configure(settings)).await?;
        if berth_shared::id::ClientId::parse("boot_id", &boot_id).is_err() {
            return Err(LinkError::Misbehaved("a boot id that is not an id"));
        }
        Ok(Self { shared, boot_id: boot_id.into(), takes_secrets })
    }

    /// Changes how the guest starts programs from now on.
    pub async fn configure(&self, settings: Settings) -> Result<(), LinkError> {
        self.shared.control::<Boot>(message::Call::Configure(settings)).await.map(drop)
    }

    pub fn takes_secrets(&self) -> bool {
        self.takes_secrets
    }

    /// Names this start of the guest.
    pub fn boot_id(&self) -> &str {
        &self.boot_id
    }

    pub fn is_closed(&self) -> bool {
        self.shared.ended.borrow().is_some()
    }

    /// Resolves when the link has ended, with the reason.
    pub async fn closed(&self) -> LinkError {
        let _ = self.shared.ended.subscribe().wait_for(Option::is_some).await;
        self.shared.reason()
    }

    /// Ends the link for every clone.
    pub fn close(&self) {
        self.shared.end(LinkError::Lost);
    }

    /// Returns when the execution has ended or can never start. It is never refused as one call too
    /// many, since it is how a caller makes room.
    pub async fn cancel(&self, execution_id: &str) -> Result<(), LinkError> {
        self.shared.control(message::Call::Cancel(execution_id.to_owned())).await
    }

    /// Returns when every process of the user's is gone.
    pub async fn kill_all(&self) -> Result<(), LinkError> {
        self.shared.control(message::Call::KillAll(())).await
    }

    /// Kills the commands that have written most since the last call, or all if none stands out.
    pub async fn stop_writers(&self) -> Result<(), LinkError> {
        self.shared.control(message::Call::StopWriters(())).await
    }

    /// A pipe to `berth_tree::serve`.
    pub async fn open_tree(&self) -> Result<DuplexStream, LinkError> {
        Ok(Call::start(&self.shared, message::Call::OpenTree(()), None)
            .await?
            .into_pipe(TREE_BUFFER, None))
    }

    /// The next connection that a program makes to the guest's proxy port.
    pub async fn accept_proxy_connection(&self) -> Result<ProxyConnection, LinkError> {
        let room = self.shared.proxy_refusals.clone().acquire_owned().await;
        let room = room.map_err(|_| self.shared.reason())?;
        let accept = message::Call::AcceptProxyConnection(());
        let mut call = Call::start(&self.shared, accept, Some(room)).await?;
        call.receive::<()>().await?;
        Ok(match self.shared.proxy_connections.clone().try_acquire_owned() {
            Ok(room) => ProxyConnection::Admitted(call.into_pipe(PROXY_BUFFER, Some(room))),
            Err(_) => ProxyConnection::OneTooMany(call),
        })
    }

    /// Starts a call on behalf of a client.
    pub async fn call(&self, request: message::Call) -> Result<Call, LinkError> {
        let room = self.shared.calls.clone().try_acquire_owned().map_err(|_| LinkError::Busy)?;
        Call::start(&self.shared, request, Some(room)).await
    }

    /// Makes a call that has one answer.
    pub async fn ask<M: prost::Message + Default>(
        &self,
        request: message::Call,
    ) -> Result<M, LinkError> {
        self.call(request).await?.receive().await
    }
}

impl Shared {
    async fn control<M: prost::Message + Default>(
        self: &Arc<Self>,
        request: message::Call,
    ) -> Result<M, LinkError> {
        let ask = async { Call::start(self, request, None).await?.receive().await };
        timeout(self.patience, ask).await.unwrap_or(Err(LinkError::Silent))
    }

    /// The first reason stands.
    fn end(&self, reason: LinkError) {
        self.ended.send_if_modified(|ended| ended.is_none() && ended.replace(reason).is_none());
        self.connection.close();
        self.proxy_refusals.close();
    }

    fn reason(&self) -> LinkError {
        self.ended.borrow().clone().unwrap_or(LinkError::Lost)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.connection.close();
    }
}

/// Resolves when the guest has stopped answering.
async fn silence(link: &Weak<Shared>, patience: Duration) {
    // Counting misses, and not time, keeps a service that was itself frozen from blaming the guest.
    const MISSES: u32 = 3;
    let mut missed = 0;
    while missed < MISSES {
        if missed == 0 {
            sleep(patience / MISSES).await;
        }
        let Some(link) = link.upgrade() else { return };
        let ping = timeout(patience / MISSES, link.control::<()>(message::Call::Ping(())));
        missed = if matches!(ping.await, Ok(Ok(()))) { 0 } else { missed + 1 };
    }
}
