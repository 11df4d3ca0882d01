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
use super::{Live, Runtime, hooks, model_call, sandboxes};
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

    /// Publishes output under the event that started its call.
    pub fn live(&self, start_sequence: i64) -> Live {
        Live::new(self.runtime.store.bus.clone(), self.session.id.clone(), EffectId(start_sequence))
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
            Work::StopCell { boot, execution_id } => {
                tools::stop_cell(job, boot, execution_id).boxed()
            }
            Work::UseWeb { call_id, call, timeout } => {
                tools::web::run(job, call_id, call, timeout, state.environment().clone()).boxed()
            }
            Work::ListMcpTools { server, boot } => tools::mcp::list(job, server, boot).boxed(),
            Work::CallMcp(call) => tools::mcp::call(job, call).boxed(),
            Work::Decide { hook, request } => hooks::decide(job, hook, request).boxed(),
            Work::Observe { hook, request } => hooks::observe(job, hook, request).boxed(),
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
