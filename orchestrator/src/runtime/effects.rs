//! Hands each kind of work to the code that does it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_api::sandbox::v1::Lease as SandboxLease;
use berth_api::v1::{HookAnswered, ModelCallFailed, ModelFailure, Repository};
use berth_machine::{CallEnd, EffectId, Outcome, SandboxFault, State, ToolOutput, Work};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use tonic::Request;
use tracing::{Instrument, Span};

use super::tasks::Assignment;
use super::{Live, Runtime, hooks, model_call, sandboxes};
use crate::ids::SessionKey;
use crate::secrets::{self, Secrets};
use crate::store::{self, Lease};
use crate::{fleet, tools};

const DATABASE_PAUSE: Duration = Duration::from_millis(200);

/// What every effect knows.
pub struct Job {
    pub runtime: Arc<Runtime>,
    pub session: SessionKey,
    pub id: EffectId,
    /// Whether no earlier driver can have dispatched this effect.
    pub is_first: bool,
    pub cancel: CancellationToken,
    pub repository: Option<Repository>,
    /// Set before the work starts.
    secrets: Arc<OnceLock<Secrets>>,
    epoch: i64,
}

impl Job {
    pub fn request<T>(&self, message: T) -> Request<T> {
        fleet::request(&self.session.tenant, message)
    }

    pub fn secrets(&self) -> &Secrets {
        self.secrets.get_or_init(Secrets::default)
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
            repository: state.created().repository.clone(),
            secrets: Arc::default(),
            epoch: lease.epoch,
        };
        let (runtime, session, slot) = (self.clone(), lease.session.clone(), job.secrets.clone());
        let (vault_ids, refuse) = (state.created().vault_ids.clone(), refusal(&work, is_first));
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
        let masked = async move {
            let secrets = match (runtime.open_secrets(&session, &vault_ids).await, refuse) {
                (Err(error), Some(refuse)) => return refuse(error.to_string()),
                (opened, _) => slot.get_or_init(|| opened.unwrap_or_default()),
            };
            secrets.mask_outcome(outcome.await)
        };
        masked.instrument(span).boxed()
    }

    /// Waits out a database that is away, as the outcome's commit would have to.
    async fn open_secrets(
        &self,
        session: &SessionKey,
        vault_ids: &[String],
    ) -> Result<Secrets, secrets::Error> {
        loop {
            match Secrets::load(self, &session.tenant, vault_ids, Some(&session.id)).await {
                Err(secrets::Error::Store(store::Error::Database(_))) => {
                    tokio::time::sleep(DATABASE_PAUSE).await
                }
                opened => return opened,
            }
        }
    }
}

/// How work fails when the session's secrets cannot be opened, and so could not be masked. Work
/// that cannot reveal one goes ahead.
fn refusal(work: &Work, is_first: bool) -> Option<fn(String) -> Outcome> {
    Some(match work {
        Work::CallModel => |error| {
            let failure = ModelFailure::Permanent.into();
            Outcome::ModelFailed(ModelCallFailed { failure, error, ..Default::default() })
        },
        Work::RunTool(_) | Work::CallMcp(_) if !is_first => {
            |_| Outcome::ToolEnded { end: CallEnd::Unknown, fault: None }
        }
        Work::RunTool(_) | Work::CallMcp(_) | Work::UseWeb { .. } => {
            |error| Outcome::ToolEnded { end: CallEnd::Ran(ToolOutput::error(error)), fault: None }
        }
        Work::ListMcpTools { .. } => |error| Outcome::McpListed(Err(error)),
        Work::Decide { .. } | Work::Observe { .. } => {
            |error| Outcome::HookAnswered(HookAnswered { error, ..Default::default() })
        }
        Work::CreateSandbox(_) => |error| Outcome::NotStarted(SandboxFault::Broken(error)),
        Work::StopCell { .. }
        | Work::PlaceSandbox { .. }
        | Work::WakeSandbox(_)
        | Work::ParkSandbox(_)
        | Work::Checkpoint { .. } => return None,
    })
}
