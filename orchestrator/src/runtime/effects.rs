//! Hands each kind of work to the code that does it.

use std::sync::Arc;

use berth_api::sandbox::v1::Lease as SandboxLease;
use berth_machine::{EffectId, Outcome, State, Work};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use tonic::Request;
use tracing::{Instrument, Span};

use super::tasks::Assignment;
use super::{Live, Runtime, model_call, sandboxes};
use crate::ids::SessionKey;
use crate::store::Lease;
use crate::{fleet, tools};

/// What every effect knows.
pub struct Job {
    pub runtime: Arc<Runtime>,
    pub session: SessionKey,
    pub id: EffectId,
    /// Whether no earlier driver can have dispatched this effect.
    pub is_first: bool,
    pub cancel: CancellationToken,
    epoch: i64,
}

impl Job {
    pub fn request<T>(&self, message: T) -> Request<T> {
        fleet::request(&self.session.tenant, message)
    }

    /// Lets the sandbox service refuse this driver once a successor has been there.
    pub fn lease(&self) -> Option<SandboxLease> {
        Some(SandboxLease { holder: self.session.id.to_string(), epoch: self.epoch })
    }

    pub fn live(&self) -> Live {
        Live::new(self.runtime.store.bus.clone(), self.session.id.clone(), self.id)
    }
}

impl Runtime {
    pub(super) fn perform(
        self: &Arc<Self>,
        lease: &Lease,
        state: &State,
        assignment: Assignment,
        span: Span,
    ) -> BoxFuture<'static, Outcome> {
        let Assignment { id, work, is_first, cancel } = assignment;
        let job = Job {
            runtime: self.clone(),
            session: lease.session.clone(),
            id,
            is_first,
            cancel,
            epoch: lease.epoch,
        };
        let outcome = match work {
            Work::CallModel => model_call::run(job, state.prompt()).boxed(),
            Work::RunTool(call) => tools::run(job, call).boxed(),
            Work::PlaceSandbox { checkpoint } => sandboxes::place(job, checkpoint).boxed(),
            Work::CreateSandbox(placed) => {
                sandboxes::create(job, placed, state.environment().clone()).boxed()
            }
            Work::WakeSandbox(sandbox) => sandboxes::wake(job, sandbox).boxed(),
            Work::ParkSandbox(sandbox) => sandboxes::park(job, sandbox).boxed(),
            Work::Checkpoint { sandbox, snapshot_id } => {
                sandboxes::checkpoint(job, sandbox, snapshot_id).boxed()
            }
        };
        outcome.instrument(span).boxed()
    }
}
