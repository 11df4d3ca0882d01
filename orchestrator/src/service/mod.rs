//! Every operation of the API, independent of the protocol that a client speaks.
//!
//! An operation is one public function, `async fn(&Service, Caller, Request) -> Result<Response>`.
//! Its first step is `caller.authorize(role)`, which is the only way to get the caller's tenant, so
//! no operation or edge can skip the role check. It then checks the request, and
//! either reads the store or puts a command in a session's inbox. Any replica can therefore answer
//! any call.
//!
//! Only operations are visible outside this module, and they return sessions and events only as
//! `client_view` shows them.

mod access;
mod checks;
mod client_view;
pub mod credentials;
mod definitions;
mod error;
pub mod files;
pub mod grants;
mod idempotency;
mod inbox;
pub mod keys;
pub mod memories;
pub mod memory_stores;
pub mod models;
mod page;
mod provider_keys;
mod reasons;
pub mod resources;
pub mod retries;
pub mod schedules;
pub mod sessions;
pub mod skills;
pub mod usage;
pub mod vaults;
pub mod webhooks;
pub mod workspace;

use std::sync::Arc;

use berth_provider::Providers;
use berth_shared::telemetry;
use futures::stream::BoxStream;

pub use self::access::{Access, Caller};
pub use self::definitions::{agents, environments};
pub use self::error::{Error, Invalid, Resource};
pub use self::reasons::ErrorKind;
use crate::fleet::Fleet;
use crate::ids::Tenant;
use crate::runtime::{Dependencies, Runtime};
use crate::secrets::{Keyring, SecretLoader};
use crate::store::{Role, Store, StoredSession};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The responses of a streaming operation.
pub type Updates<T> = BoxStream<'static, Result<T>>;

/// What operations work with. Its fields are private, so an edge can only pass it on.
#[derive(Clone)]
pub struct Service {
    runtime: Arc<Runtime>,
    store: Store,
    fleet: Arc<Fleet>,
    providers: Arc<Providers>,
    keyring: Arc<Keyring>,
    secrets: SecretLoader,
    default_model: DefaultModel,
    relays: workspace::Relays,
    port_holds: workspace::PortHolds,
}

/// The server's model, for turns whose request and agent name none.
#[derive(Clone)]
pub struct DefaultModel {
    pub name: Option<Arc<str>>,
    pub context_window: Option<i32>,
}

impl Service {
    pub fn new(
        runtime: Arc<Runtime>,
        dependencies: Dependencies,
        default_model: DefaultModel,
    ) -> Self {
        let Dependencies { store, fleet, providers, keyring } = dependencies;
        let secrets = runtime.secrets().clone();
        Self {
            runtime,
            store,
            fleet,
            providers,
            keyring,
            secrets,
            default_model,
            relays: Default::default(),
            port_holds: Default::default(),
        }
    }

    /// Looks up the session that a request's `session_id` names.
    async fn find_session(&self, tenant: &Tenant, session_id: &str) -> Result<StoredSession> {
        let name = checks::id("session_id", session_id)?;
        telemetry::record("session_id", &name);
        let session = self.store.sessions().find(tenant, &name).await?;
        session.ok_or_else(|| Error::not_found(Resource::Session, "session_id", name))
    }

    /// Waits for `future`, but fails once this replica has stopped, so that the client moves on to
    /// another.
    async fn while_serving<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            value = future => Ok(value),
            () = self.runtime.stopped().cancelled() => Err(Error::ShuttingDown),
        }
    }
}
