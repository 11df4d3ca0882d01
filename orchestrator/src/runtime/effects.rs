//! Hands each kind of work to the code that does it.

use std::sync::Arc;

use berth_api::v1::{HookAnswered, ModelCallFailed, ModelFailure};
use berth_machine::{CallEnd, Outcome, SandboxFault, State, Work};
use futures::FutureExt;
use futures::future::BoxFuture;
use tracing::{Instrument, Span};

use super::tasks::Assignment;
use super::{
    DATABASE_PAUSE, Job, Runtime, checkpoints, deliveries, hooks, inspection, mail, model_call,
    parking, sandboxes,
};
use crate::ids::SessionKey;
use crate::secrets::{self, HookSubject, Secrets};
use crate::store::{self, Lease};
use crate::{memory, skills, tools};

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
            shell: if state.shares_sandbox() {
                lease.session.id.to_string()
            } else {
                String::new()
            },
            secrets: Arc::default(),
            epoch: lease.epoch,
        };
        let (runtime, session, slot) = (self.clone(), lease.session.clone(), job.secrets.clone());
        let vault_ids = state.created().vault_ids.clone();
        let unopened = (!vault_ids.is_empty()).then(|| work.clone());
        let mut subject = HookSubject::Other;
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
            Work::Decide { hook, mut request } => {
                subject = HookSubject::take(&mut request);
                hooks::decide(job, hook, request).boxed()
            }
            Work::Observe { hook, request } => hooks::observe(job, hook, request).boxed(),
            Work::PlaceSandbox { checkpoint } => sandboxes::place(job, checkpoint).boxed(),
            Work::CreateSandbox(placed) => {
                sandboxes::create(job, placed, state.environment().clone()).boxed()
            }
            Work::WakeSandbox(sandbox) => sandboxes::wake(job, sandbox).boxed(),
            Work::ParkSandbox(sandbox) => parking::park(job, sandbox).boxed(),
            Work::Checkpoint { sandbox, snapshot_id, previous, purpose } => {
                checkpoints::save(job, sandbox, snapshot_id, previous, purpose).boxed()
            }
            Work::LeaveSandbox(sandbox) => sandboxes::leave(job, sandbox).boxed(),
            Work::AskAside(purpose) => model_call::run(job, state.side_prompt(purpose)).boxed(),
            Work::Deliver { sandbox, files } => deliveries::run(job, sandbox, files).boxed(),
            Work::Post { to, mail } => mail::post(job, to, mail).boxed(),
            Work::Inspect(inspect) => {
                inspection::run(job, inspect, state.environment().clone()).boxed()
            }
            Work::Recall(recall) => memory::recall(job, recall).boxed(),
            Work::Remember { scope, memory_id, text } => {
                memory::remember(job, scope, memory_id, text).boxed()
            }
            Work::UseMemory { scope, execution_id, call } => {
                memory::use_tool(job, scope, execution_id, call).boxed()
            }
            Work::LoadSkill { skill, folder } => skills::load(job, skill, folder).boxed(),
            Work::ProposeSkill { candidate_id, reply } => {
                skills::propose(job, candidate_id, reply).boxed()
            }
        };
        let masked = async move {
            let opened = runtime.open_secrets(&session, &vault_ids).await;
            let failure = opened.as_ref().err().zip(unopened);
            if let Some(refused) =
                failure.and_then(|(error, work)| refusal(&work, is_first, error.to_string()))
            {
                return refused;
            }
            let secrets = opened.unwrap_or_else(|_| Secrets::none(&runtime, &session.tenant));
            slot.get_or_init(|| secrets).mask_outcome(outcome.await, subject)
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
fn refusal(work: &Work, is_first: bool, error: String) -> Option<Outcome> {
    Some(match work {
        Work::CallModel => {
            let failure = ModelFailure::Permanent.into();
            Outcome::ModelFailed(ModelCallFailed { failure, error, ..Default::default() })
        }
        Work::RunTool(_) | Work::CallMcp(_) | Work::UseWeb { .. } | Work::UseMemory { .. }
            if !is_first =>
        {
            Outcome::ToolEnded { end: CallEnd::Unknown, fault: None }
        }
        Work::RunTool(_)
        | Work::CallMcp(_)
        | Work::UseWeb { .. }
        | Work::UseMemory { .. }
        | Work::LoadSkill { .. } => {
            Outcome::ToolEnded { end: CallEnd::not_run(error), fault: None }
        }
        Work::ListMcpTools { .. } => Outcome::McpListed(Err(error)),
        Work::Decide { .. } | Work::Observe { .. } => {
            Outcome::HookAnswered(HookAnswered { error, ..Default::default() })
        }
        Work::CreateSandbox(_) => Outcome::NotStarted(SandboxFault::Broken(error)),
        Work::Checkpoint { .. } => return None,
        _ => return work.failure(error),
    })
}
