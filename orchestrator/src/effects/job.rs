//! What an effect knows about itself and its session. It holds no dependencies.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_api::sandbox::v1::Lease as SandboxLease;
use berth_machine::EffectId;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::Request;

use crate::fleet;
use crate::ids::SessionKey;
use crate::secrets::Secrets;

/// What a driver says about an effect that it starts.
pub struct Start {
    pub session: SessionKey,
    /// The epoch of the driver's lease.
    pub epoch: i64,
    pub id: EffectId,
    /// True if no earlier driver can have started this effect.
    pub is_first: bool,
    /// Asks the effect to end early. It still returns a result.
    pub cancel: CancellationToken,
}

/// A running effect: the fields of [`Start`], and the session's secrets.
pub struct Job {
    pub session: SessionKey,
    pub id: EffectId,
    pub is_first: bool,
    pub cancel: CancellationToken,
    pub secrets: Secrets,
    pub vault_ids: Vec<String>,
    /// The secrets that are tokens for the session's repositories.
    pub token_names: BTreeSet<String>,
    epoch: i64,
    shares_sandbox: bool,
}

impl Job {
    pub fn new(
        start: Start,
        secrets: Secrets,
        vault_ids: Vec<String>,
        token_names: BTreeSet<String>,
        shares_sandbox: bool,
    ) -> Self {
        let Start { session, epoch, id, is_first, cancel } = start;
        Self {
            session,
            id,
            is_first,
            cancel,
            secrets,
            vault_ids,
            token_names,
            epoch,
            shares_sandbox,
        }
    }

    /// A request to a sandbox service on behalf of the session's tenant.
    pub fn request<T>(&self, message: T) -> Request<T> {
        fleet::request(&self.session.tenant, message)
    }

    /// Lets the sandbox service reject this driver once it has seen a later epoch.
    pub fn lease(&self) -> Option<SandboxLease> {
        Some(SandboxLease { holder: self.session.id.to_string(), epoch: self.epoch })
    }

    /// The name of the session's shell and interpreter. Empty selects the sandbox's default ones.
    pub fn shell(&self) -> String {
        if self.shares_sandbox { self.session.id.to_string() } else { String::new() }
    }

    /// Completes `grace` after the effect is cancelled.
    pub async fn cancelled_for(&self, grace: Duration) {
        self.cancel.cancelled().await;
        sleep(grace).await;
    }
}
