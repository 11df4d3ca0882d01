//! Runs sessions on this replica: one driver for each session that has work, the loops that find
//! that work, the sweeper, and the broker of secrets for sandboxes' requests.
//!
//! [`Runtime::submit`] stores a command before it returns. From then on some replica will act on
//! it, even if this one crashes.

mod broker;
mod claims;
mod driver;
pub mod models;
mod observe;
mod parking;
mod pool;
mod removals;
mod screening;
mod step;
mod sweeper;
mod tasks;
mod unclaimed;
mod webhooks;

use std::sync::{Arc, Weak};
use std::time::Duration;

use berth_api::v1::{GrantCredentials, ValidateCredentialResponse};
use berth_machine::features::guardrails::inbound::Blocked;
use berth_machine::{Command, EffectResult, State};
use berth_provider::Providers;
use berth_shared::egress::{AddressGuard, Mirror};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span};

use self::pool::Pool;
pub use self::pool::Slot;
use self::screening::Screening;
use self::tasks::Assignment;
use crate::effects::webhooks::Poster;
use crate::effects::{AddressPolicy, Callbacks, Effects, Start};
use crate::fleet::Fleet;
use crate::ids::{self, ReplicaId, SessionId, SessionKey};
use crate::secrets::{self, Keyring, SecretLoader};
use crate::store::{self, Lease, Store, StoredGrant, Ticket};

/// What the runtime shares with the rest of the process.
#[derive(Clone)]
pub struct Dependencies {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub providers: Arc<Providers>,
    pub keyring: Arc<Keyring>,
}

/// The flags of `berth serve` that the runtime uses, which are documented there.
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
    pub package_mirrors: Vec<Mirror>,
    pub require_keys: bool,
}

pub struct Runtime {
    store: Store,
    fleet: Arc<Fleet>,
    keyring: Arc<Keyring>,
    secrets: SecretLoader,
    providers: Arc<Providers>,
    effects: Arc<Effects>,
    screening: Screening,
    poster: Poster,
    settings: Settings,
    deployment: String,
    replica: ReplicaId,
    pool: Pool,
    drivers: TaskTracker,
    /// Cancelled when shutdown begins.
    stopping: CancellationToken,
    stopped: CancellationToken,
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
    /// Registers a new replica in the store. Nothing runs until [`Self::run`].
    pub async fn new(
        Dependencies { store, fleet, providers, keyring }: Dependencies,
        settings: Settings,
        stopping: CancellationToken,
    ) -> store::Result<Arc<Self>> {
        let replica = ReplicaId::from(ids::generate());
        store.leases().heartbeat(&replica, settings.lease).await?;
        let deployment = store.database().deployment_id().await?;
        let secrets = SecretLoader::new(keyring.clone(), &store, &deployment);
        let guard = settings.address_guard.clone();
        let mirrors = settings.package_mirrors.clone();
        let addresses = AddressPolicy::new(guard, mirrors, store.api_keys(), settings.require_keys);
        Ok(Arc::new_cyclic(|runtime| Self {
            poster: Poster::new(addresses.clone(), keyring.clone()),
            effects: Arc::new(Effects::new(
                &store,
                fleet.clone(),
                providers.clone(),
                secrets.clone(),
                addresses,
                deployment.clone(),
                callbacks(runtime),
            )),
            screening: Screening::new(&store, secrets.clone()),
            secrets,
            pool: Pool::new(settings.max_live_sessions),
            drivers: TaskTracker::new(),
            stopped: CancellationToken::new(),
            store,
            fleet,
            keyring,
            providers,
            settings,
            deployment,
            replica,
            stopping,
        }))
    }

    /// Drives sessions until shutdown, then releases their leases for other replicas to claim.
    pub async fn run(self: &Arc<Self>) {
        let work = async {
            let loops = async {
                tokio::join!(claims::run(self), sweeper::run(self), unclaimed::run(self));
            };
            self.stopping.run_until_cancelled(loops).await;
            self.drivers.close();
            // A driver that has not finished its step by then is dropped, as in a crash.
            let finished = self.drivers.wait().then(|()| self.effects.finish());
            drop(timeout(self.settings.shutdown_timeout * 3 / 4, finished).await);
        };
        tokio::select! {
            () = work => {}
            () = claims::heartbeat(self) => {}
            () = broker::run(self) => {}
            () = webhooks::run(self) => {}
        }
        self.stopped.cancel();
        if let Err(error) = self.store.leases().resign(&self.replica).await {
            tracing::warn!(%error, "could not give up the leases; they will run out instead");
        }
    }

    pub fn secrets(&self) -> &SecretLoader {
        &self.secrets
    }

    pub fn poster(&self) -> &Poster {
        &self.poster
    }

    /// Tries a grant on its MCP server, and refreshes it if needed.
    pub async fn validate_grant(
        &self,
        stored: StoredGrant,
        tokens: GrantCredentials,
    ) -> ValidateCredentialResponse {
        self.effects.validate_grant(stored, tokens).await
    }

    /// Cancelled once this replica has stopped driving sessions, at the end of a shutdown.
    pub fn stopped(&self) -> &CancellationToken {
        &self.stopped
    }

    /// Stores a command in the session's inbox and wakes its driver, on whichever replica that is.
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
        // Only new work is rejected: a replica at its limit must still be able to interrupt.
        if slot.is_none()
            && matches!(command, Command::Send(_) | Command::OpenWorkspace(_))
            && self.store.inbox().receipt(&ticket).await?.is_none()
        {
            return Err(self.full());
        }
        self.store.inbox().enqueue(&ticket, &command).await?;
        self.wake(&ticket.session.id, slot);
        Ok(())
    }

    /// Masks secrets in a client's command and applies the session's input guardrails to it.
    /// [`Self::submit`] does this too. Call it first for a message with attachments, so that a
    /// blocked message's files are never stored.
    pub async fn mask_and_screen(
        &self,
        session: &SessionKey,
        command: &mut Command,
        attachment_names: Vec<&mut String>,
    ) -> Result<(), SubmitError> {
        self.screening.apply(session, command, attachment_names).await
    }

    /// Reserves a slot before a session is created, so that nothing is written if there is none.
    pub fn reserve(&self) -> Result<Slot, SubmitError> {
        self.pool.reserve_new().ok_or_else(|| self.full())
    }

    fn full(&self) -> SubmitError {
        metrics::counter!("berth_pool_refusals_total").increment(1);
        SubmitError::Full(self.settings.max_live_sessions)
    }

    /// Wakes the session's driver, or spawns one if under the session limit.
    fn wake(self: &Arc<Self>, id: &SessionId, slot: Option<Slot>) {
        if let Some(start) = self.pool.wake(id, slot) {
            let driver = driver::run(self.clone(), id.clone(), start);
            self.drivers.spawn(self.stopped.clone().run_until_cancelled_owned(driver));
        }
    }

    fn perform(
        &self,
        lease: &Lease,
        state: &State,
        Assignment { id, work, is_first, cancel }: Assignment,
        span: Span,
    ) -> BoxFuture<'static, EffectResult> {
        let session = lease.session.clone();
        let start = Start { session, epoch: lease.epoch, id, is_first, cancel };
        self.effects.perform(start, work, state).instrument(span).boxed()
    }
}

/// The references are weak because the runtime owns the effects that hold them.
fn callbacks(runtime: &Weak<Runtime>) -> Callbacks {
    let [to_wake, to_park, to_remove] = std::array::from_fn(|_| runtime.clone());
    Callbacks {
        wake_driver: Box::new(move |id| {
            if let Some(runtime) = to_wake.upgrade() {
                runtime.wake(id, None);
            }
        }),
        free_capacity: Arc::new(move |node| match to_park.upgrade() {
            Some(runtime) => async move { parking::free_capacity(&runtime, node).await }.boxed(),
            None => std::future::ready(false).boxed(),
        }),
        remove_sandbox: Arc::new(move |removal| {
            if let Some(runtime) = to_remove.upgrade() {
                runtime.remove_in_background(vec![removal]);
            }
        }),
    }
}
