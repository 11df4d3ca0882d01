//! The service's end of the connection to one guest.
//!
//! A guest shares its container with the user's code, so nothing that it sends is trusted. Whatever
//! it sends or fails to send, the worst result is that its own link is closed. The link works over
//! any pair of byte streams, and knows nothing of containers.

mod attached;
mod blocked;
mod call;
mod error;
#[cfg(test)]
pub mod fake_guest;
mod layout;
#[cfg(test)]
mod tests;
pub mod tree;

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use berth_wire::message::{self, Boot, Execute, Job};
pub use berth_wire::message::{HostAndPort, Interception, Layout, Secrets, Settings, Start};
use berth_wire::{Connection, Stream, greeting};
pub use blocked::Blocked;
use bytes::Bytes;
pub use call::Call;
pub use error::LinkError;
pub use layout::{absolute, default_layout};
use tokio::io::{AsyncWrite, DuplexStream};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::io::StreamReader;

/// The guest, as a static executable.
pub static GUEST_BINARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));
/// The capabilities that the guest needs to start and kill the user's processes and to save and
/// restore their files, and that root needs to install packages. The guest keeps `SETPCAP` to itself.
pub const CAPABILITIES: [&str; 12] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

/// The timeout for any call that does not wait for the user's code.
const CONTROL_TIMEOUT: Duration = Duration::from_secs(30);
/// How many such timeouts a guest has to prepare its container. It may have to give a large work
/// folder to its user, and answers no ping meanwhile.
const PREPARE_TIMEOUTS: u32 = 10;
const MAX_CALLS: usize = 256;
const MAX_LAYOUT_BYTES: usize = 64 << 10;
/// The limit for one guest. Each stalled connection holds about 1 MiB of the service's memory.
pub const MAX_PROXY_CONNECTIONS: usize = 256;
/// How many connections over that limit may be waiting for their error response at once.
const MAX_PROXY_REFUSALS: usize = 128;
const TREE_BUFFER: usize = 256 << 10;
const PROXY_BUFFER: usize = 64 << 10;

/// A handle to the connection. Dropping the last clone closes it, and the guest keeps running.
#[derive(Clone)]
pub struct Link {
    shared: Arc<Shared>,
    boot_id: Arc<str>,
    takes_secrets: bool,
    takes_cwd: bool,
    takes_tty: bool,
    has_layer: bool,
    layout: Arc<Layout>,
}

pub enum ProxyConnection {
    Admitted(DuplexStream),
    /// The guest already has too many connections. Dropping the call closes this one.
    OverLimit(Call),
}

struct Shared {
    connection: Arc<Connection>,
    /// Why the link ended, once it has.
    ended: watch::Sender<Option<LinkError>>,
    calls: Arc<Semaphore>,
    attached: attached::Limits,
    blocked: Arc<Blocked>,
    proxy_connections: Arc<Semaphore>,
    proxy_refusals: Arc<Semaphore>,
    control_timeout: Duration,
}

impl Link {
    /// Does the handshake with a guest over its `output` and `input`, and sends it `settings`.
    pub async fn connect(
        output: impl futures::Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
        input: impl AsyncWrite + Send + Unpin + 'static,
        settings: Settings,
    ) -> Result<Self, LinkError> {
        Self::connect_with_timeout(output, input, settings, CONTROL_TIMEOUT).await
    }

    async fn connect_with_timeout(
        output: impl futures::Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
        mut to_guest: impl AsyncWrite + Send + Unpin + 'static,
        settings: Settings,
        control_timeout: Duration,
    ) -> Result<Self, LinkError> {
        let mut from_guest = StreamReader::new(output);
        let greet = greeting::greet(&mut from_guest, &mut to_guest, uuid::Uuid::new_v4().as_u128());
        match timeout(control_timeout, greet).await {
            Ok(Ok(greeting::VERSION)) => {}
            Ok(Ok(guest)) => return Err(LinkError::Version { guest }),
            Ok(Err(_)) => return Err(LinkError::Lost),
            Err(_) => return Err(LinkError::Silent),
        }

        let shared = Arc::new(Shared {
            connection: Connection::new(),
            ended: watch::Sender::new(None),
            calls: Arc::new(Semaphore::new(MAX_CALLS)),
            attached: Default::default(),
            blocked: Arc::default(),
            proxy_connections: Arc::new(Semaphore::new(MAX_PROXY_CONNECTIONS)),
            proxy_refusals: Arc::new(Semaphore::new(MAX_PROXY_REFUSALS)),
            control_timeout,
        });
        let connection = shared.connection.clone();
        let owner = Arc::downgrade(&shared);
        let mut ended = shared.ended.subscribe();
        let (preparing, prepared) = oneshot::channel::<()>();
        tokio::spawn(async move {
            let unresponsive = async {
                drop(prepared.await);
                until_unresponsive(&owner, control_timeout).await;
            };
            let reason = tokio::select! {
                broken = connection.run(&mut from_guest, &mut to_guest, None::<fn(Stream)>) => broken.into(),
                () = unresponsive => LinkError::Silent,
                _ = ended.changed() => return,
            };
            if let Some(shared) = owner.upgrade() {
                shared.end(reason);
            }
        });

        let Boot { id: boot_id, takes_secrets, takes_cwd, takes_tty, layout } = shared
            .ask(message::Call::Configure(settings), PREPARE_TIMEOUTS * control_timeout)
            .await?;
        drop(preparing);
        if berth_shared::id::ClientId::parse("boot_id", &boot_id).is_err() {
            return Err(LinkError::Misbehaved("a boot id that is not an id"));
        }
        let has_layer = layout.is_some();
        let layout = Arc::new(layout.unwrap_or_else(default_layout));
        let is_absolute = layout.workdir.starts_with('/') && layout.home.starts_with('/');
        if !is_absolute || prost::Message::encoded_len(&*layout) > MAX_LAYOUT_BYTES {
            return Err(LinkError::Misbehaved("folders that are not paths"));
        }
        Ok(Self {
            shared,
            boot_id: boot_id.into(),
            takes_secrets,
            takes_cwd,
            takes_tty,
            has_layer,
            layout,
        })
    }

    /// Changes how the guest starts programs from now on.
    pub async fn configure(&self, settings: Settings) -> Result<(), LinkError> {
        self.shared.control::<Boot>(message::Call::Configure(settings)).await.map(drop)
    }

    pub fn takes_secrets(&self) -> bool {
        self.takes_secrets
    }

    pub fn takes_cwd(&self) -> bool {
        self.takes_cwd
    }

    pub fn takes_tty(&self) -> bool {
        self.takes_tty
    }

    /// Whether the guest can save and restore files outside its volumes, and run one-shot commands.
    pub fn has_layer(&self) -> bool {
        self.has_layer
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Identifies this run of the guest. It changes whenever the guest restarts.
    pub fn boot_id(&self) -> &str {
        &self.boot_id
    }

    pub fn blocked(&self) -> &Arc<Blocked> {
        &self.shared.blocked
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

    /// Returns once the execution has ended or can never start. This is exempt from the limit on
    /// calls, since cancelling is how a caller gets back under it.
    pub async fn cancel(&self, execution_id: &str) -> Result<(), LinkError> {
        self.shared.control(message::Call::Cancel(execution_id.to_owned())).await
    }

    /// Kills all of the user's processes, and returns once they are gone.
    pub async fn kill_all(&self) -> Result<(), LinkError> {
        self.shared.control(message::Call::KillAll(())).await
    }

    /// Kills the commands that have written most since the last call, or all if none stands out.
    pub async fn stop_writers(&self) -> Result<(), LinkError> {
        self.shared.control(message::Call::StopWriters(())).await
    }

    /// Opens a pipe to `berth_tree::serve` in the guest.
    async fn open_tree(&self) -> Result<DuplexStream, LinkError> {
        Ok(Call::start(&self.shared, message::Call::OpenTree(()), None)
            .await?
            .into_pipe(TREE_BUFFER, None))
    }

    /// The next connection that a program makes to the guest's proxy port.
    pub async fn accept_proxy_connection(&self) -> Result<ProxyConnection, LinkError> {
        let permit = self.shared.proxy_refusals.clone().acquire_owned().await;
        let permit = permit.map_err(|_| self.shared.reason())?;
        let accept = message::Call::AcceptProxyConnection(());
        let mut call = Call::start(&self.shared, accept, Some(permit)).await?;
        call.receive::<()>().await?;
        Ok(match self.shared.proxy_connections.clone().try_acquire_owned() {
            Ok(permit) => ProxyConnection::Admitted(call.into_pipe(PROXY_BUFFER, Some(permit))),
            Err(_) => ProxyConnection::OverLimit(call),
        })
    }

    /// Starts a call on behalf of a client.
    pub async fn call(&self, request: message::Call) -> Result<Call, LinkError> {
        let permit = self.shared.calls.clone().try_acquire_owned().map_err(|_| LinkError::Busy)?;
        if let message::Call::Execute(Execute { id, job, .. }) = &request
            && matches!(
                job,
                None | Some(Job::Command(_) | Job::Cell(_) | Job::Process(_) | Job::OneShot(_))
            )
        {
            self.shared.blocked.begin(id);
        }
        Call::start(&self.shared, request, Some(permit)).await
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
        self.ask(request, self.control_timeout).await
    }

    async fn ask<M: prost::Message + Default>(
        self: &Arc<Self>,
        request: message::Call,
        limit: Duration,
    ) -> Result<M, LinkError> {
        let ask = async { Call::start(self, request, None).await?.receive().await };
        timeout(limit, ask).await.unwrap_or(Err(LinkError::Silent))
    }

    /// Closes the link. Only the first reason is kept.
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
async fn until_unresponsive(link: &Weak<Shared>, control_timeout: Duration) {
    // Count missed pings rather than elapsed time, so that a service which was itself suspended
    // does not blame the guest.
    const MAX_MISSED_PINGS: u32 = 3;
    let mut missed = 0;
    while missed < MAX_MISSED_PINGS {
        if missed == 0 {
            sleep(control_timeout / MAX_MISSED_PINGS).await;
        }
        let Some(link) = link.upgrade() else { return };
        let ping = timeout(
            control_timeout / MAX_MISSED_PINGS,
            link.control::<()>(message::Call::Ping(())),
        );
        missed = if matches!(ping.await, Ok(Ok(()))) { 0 } else { missed + 1 };
    }
}
