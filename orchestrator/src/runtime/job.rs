//! What an effect is given to do its work with.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_api::sandbox::v1::Lease as SandboxLease;
use berth_api::v1::Repository;
use berth_machine::EffectId;
use berth_shared::status;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::{Live, Runtime};
use crate::fleet::{self, CallError, Client, reason};
use crate::ids::SessionKey;
use crate::secrets::Secrets;

/// Between tries, for work that waits out a database that is away.
pub const DATABASE_PAUSE: Duration = Duration::from_millis(200);

/// A node with no idle sandbox may have one that is being deleted, or is finishing its checkpoint.
const CAPACITY_WAITS: u32 = 12;
const CAPACITY_PAUSE: Duration = Duration::from_millis(250);
const NONE_TO_PARK: &str = "None could be parked: each is busy, or its files cannot be saved; \
    `berth doctor` checks the snapshot store";

/// What every effect knows.
pub struct Job {
    pub runtime: Arc<Runtime>,
    pub session: SessionKey,
    pub id: EffectId,
    /// Whether no earlier driver can have dispatched this effect.
    pub is_first: bool,
    pub cancel: CancellationToken,
    pub repository: Option<Repository>,
    /// The name of the session's shell and interpreter: the default, unless it shares a sandbox.
    pub shell: String,
    /// Set before the work starts.
    pub(super) secrets: Arc<OnceLock<Secrets>>,
    pub(super) epoch: i64,
}

impl Job {
    pub fn request<T>(&self, message: T) -> Request<T> {
        fleet::request(&self.session.tenant, message)
    }

    /// Makes a call to a sandbox service that is safe to repeat, until it has an answer. If the
    /// service is at capacity, idle sandboxes are parked to make room.
    pub async fn call<M: Clone, T, F>(
        &self,
        node: &str,
        message: M,
        rpc: impl Fn(Client, Request<M>) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let attempt = |client| rpc(client, self.request(message.clone()));
        let mut waits = 0..CAPACITY_WAITS;
        loop {
            let full = match self.runtime.fleet.call(node, attempt).await {
                Err(CallError::Refused(refusal))
                    if status::remedy(&refusal).as_deref() == Some(reason::PARK_ANOTHER) =>
                {
                    refusal
                }
                answer => return answer.map(Response::into_inner),
            };
            if !self.runtime.make_room(node).await {
                if waits.next().is_none() {
                    let message = format!("{}. {NONE_TO_PARK}", full.message());
                    let details = full.details().to_vec().into();
                    let full = Status::with_details(full.code(), message, details);
                    return Err(CallError::Refused(full));
                }
                tokio::time::sleep(CAPACITY_PAUSE).await;
            }
        }
    }

    pub fn secrets(&self) -> &Secrets {
        self.secrets.get_or_init(|| Secrets::none(&self.runtime, &self.session.tenant))
    }

    /// Lets the sandbox service refuse this driver once a successor has been there.
    pub fn lease(&self) -> Option<SandboxLease> {
        Some(SandboxLease { holder: self.session.id.to_string(), epoch: self.epoch })
    }

    /// Publishes output under the event that started its call.
    pub fn live(&self, start_sequence: i64) -> Live {
        let (bus, mask) = (self.runtime.store.bus.clone(), self.secrets().mask.clone());
        Live::new(bus, self.session.id.clone(), EffectId(start_sequence), mask)
    }
}
