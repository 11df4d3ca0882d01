//! Runs sessions: one driver for each session with work, and the loops that find that work.

mod blobs;
mod checkpoints;
mod claims;
mod deliveries;
mod driver;
mod effects;
mod hooks;
mod inspection;
mod job;
mod live;
mod mail;
mod model_call;
mod observe;
mod parking;
mod pool;
mod reach;
mod removals;
mod sandboxes;
mod screening;
mod sweeper;
mod tasks;
mod unclaimed;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use berth_machine::Command;
use berth_machine::inbound::Blocked;
use berth_provider::Providers;
use berth_shared::egress::AddressGuard;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::job::{DATABASE_PAUSE, Job};
pub use self::live::{Live, Stream};
use self::pool::Pool;
pub use self::pool::Slot;
use crate::fleet::Fleet;
use crate::ids::{ReplicaId, SessionId};
use crate::secrets::{self, Keyring};
use crate::store::{self, Store, Ticket};
use crate::tools::{mcp, web};

#[derive(Clone, Debug)]
pub struct Settings {
    pub lease: Duration,
    pub sweep_interval: Duration,
    pub sweep_batch: usize,
    pub idle_timeout: Duration,
    pub idle_ttl: Duration,
    pub max_live_sessions: usize,
    pub checkpoints_kept: u32,
    pub shutdown_timeout: Duration,
    pub address_guard: AddressGuard,
    pub require_keys: bool,
}

pub struct Runtime {
    pub store: Store,
    pub fleet: Fleet,
    pub providers: Providers,
    pub keyring: Keyring,
    pub mcp: mcp::Connections,
    pub web: web::Web,
    /// Cancelled when this replica has handed its sessions over, after which nothing happens here.
    pub stopped: CancellationToken,
    stopping: CancellationToken,
    settings: Settings,
    deployment: String,
    replica: ReplicaId,
    pool: Pool,
    hooks: hooks::Connections,
    /// Once true, stays true.
    requires_keys: AtomicBool,
    drivers: TaskTracker,
}

#[derive(Debug, thiserror::Error)]
pub enum SubmitError {
    #[error("this orchestrator is shutting down")]
    Stopping,
    #[error("this orchestrator is running its limit of {0} sessions; try again shortly")]
    Full(usize),
    #[error("POLICY_VIOLATION: {0}")]
    Blocked(Blocked),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Secrets(#[from] secrets::Error),
}

impl Runtime {
    pub async fn new(
        store: Store,
        fleet: Fleet,
        providers: Providers,
        keyring: Keyring,
        settings: Settings,
        stopping: CancellationToken,
    ) -> store::Result<Arc<Self>> {
        let replica = ReplicaId::from(crate::ids::mint());
        store.heartbeat(&replica, settings.lease).await?;
        Ok(Arc::new(Self {
            deployment: store.deployment_id().await?,
            pool: Pool::new(settings.max_live_sessions),
            stopped: CancellationToken::new(),
            hooks: hooks::Connections::default(),
            requires_keys: settings.require_keys.into(),
            mcp: mcp::Connections::default(),
            web: web::Web::new(settings.address_guard.clone()),
            drivers: TaskTracker::new(),
            store,
            fleet,
            providers,
            keyring,
            stopping,
            settings,
            replica,
        }))
    }

    /// Drives sessions until a shutdown, then hands them over.
    pub async fn run(self: &Arc<Self>) {
        let work = async {
            self.stopping
                .run_until_cancelled(async { tokio::join!(claims::run(self), sweeper::run(self)) })
                .await;
            self.drivers.close();
            // Whatever has not reached a boundary by now is left mid-step.
            drop(
                tokio::time::timeout(self.settings.shutdown_timeout * 3 / 4, self.drivers.wait())
                    .await,
            );
        };
        tokio::select! {
            () = work => {}
            () = claims::heartbeat(self) => {}
        }
        self.stopped.cancel();
        if let Err(error) = self.store.resign(&self.replica).await {
            tracing::warn!(%error, "could not give up the leases; they will run out instead");
        }
    }

    /// Stores a command and sees that the session's holder, here or elsewhere, gets to it.
    pub async fn submit(
        self: &Arc<Self>,
        ticket: Ticket,
        mut command: Command,
        slot: Option<Slot>,
    ) -> Result<(), SubmitError> {
        if self.stopping.is_cancelled() {
            return Err(SubmitError::Stopping);
        }
        self.mask_and_screen(&ticket.session, &mut command, Vec::new()).await?;
        let slot = slot.or_else(|| self.pool.reserve(&ticket.session.id));
        // Only new work is refused: a full replica must still be able to interrupt.
        if slot.is_none()
            && matches!(command, Command::Send(_) | Command::OpenWorkspace(_))
            && self.store.receipt(&ticket).await?.is_none()
        {
            return Err(self.full());
        }
        self.store.enqueue(&ticket, &command).await?;
        self.wake(&ticket.session.id, slot);
        Ok(())
    }

    /// Room for a session that is yet to be created, so that a refusal writes nothing.
    pub fn reserve(&self) -> Result<Slot, SubmitError> {
        self.pool.reserve_new().ok_or_else(|| self.full())
    }

    fn full(&self) -> SubmitError {
        metrics::counter!("berth_pool_refusals_total").increment(1);
        SubmitError::Full(self.settings.max_live_sessions)
    }

    fn wake(self: &Arc<Self>, id: &SessionId, slot: Option<Slot>) {
        if let Some(seat) = self.pool.wake(id, slot) {
            self.drivers.spawn(self.stopped.clone().run_until_cancelled_owned(driver::run(
                self.clone(),
                id.clone(),
                seat,
            )));
        }
    }
}
