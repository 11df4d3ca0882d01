//! Runs the built-in tools in a session's sandbox, at most once each.
//!
//! A call with side effects carries an execution id and the id of the boot that it is meant for.
//! Sending it again re-attaches to the execution, and any other boot rejects it. That rejection
//! proves that the call never ran only if it had never been sent before.

mod errors;
mod execute;
mod files;
mod format;
mod jobs;
mod printed;
mod unread;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use berth_api::sandbox::v1::CancelExecutionRequest;
use berth_machine::driver::Attempt;
use berth_machine::tools::{Invocation, JobAction};
use berth_machine::{Boot, CallEnd, EffectResult, ToolOutput, ToolRun};
use tonic::Status;
use tracing::field;

use super::SandboxClient;
use crate::effects::{Images, Job, tool_calls};
use crate::fleet::{CallError, Client, reason};
use crate::store::Bus;

/// How long a cancelled call may take to confirm that it has stopped.
const CANCEL_GRACE: Duration = Duration::from_secs(10);

pub struct Tools {
    sandboxes: SandboxClient,
    images: Images,
    bus: Arc<Bus>,
}

/// One tool call in progress.
struct Call<'a> {
    tools: &'a Tools,
    job: &'a Job,
    run: ToolRun,
    /// How many times this effect has sent the call.
    sent: AtomicU32,
}

impl Tools {
    pub fn new(sandboxes: &SandboxClient, images: &Images, bus: &Arc<Bus>) -> Self {
        Self { sandboxes: sandboxes.clone(), images: images.clone(), bus: bus.clone() }
    }

    #[tracing::instrument(name = "execute_tool", skip_all, fields(
        otel.name = format!("execute_tool {}", run.invocation.tool().name()),
        otel.status_code = field::Empty,
        gen_ai.operation.name = "execute_tool",
        gen_ai.tool.name = run.invocation.tool().name(),
        gen_ai.tool.call.id = run.call_id,
    ))]
    pub async fn run(&self, job: &Job, run: ToolRun) -> EffectResult {
        let start = Instant::now();
        let tool = run.invocation.tool();
        let call = Call { tools: self, job, run, sent: AtomicU32::new(0) };
        let grace = if tool.is_read_only() { Duration::ZERO } else { CANCEL_GRACE };
        let (mut end, fault) = tokio::select! {
            ended = call.invoke() => match ended {
                Ok(end) => (end, None),
                Err(error) => {
                    let fault = || self.sandboxes.fault(&call.run.sandbox, &error);
                    call.attempt().failed(errors::classify(tool, &error, fault))
                }
            },
            () = job.cancelled_for(grace) => (call.attempt().cancelled(), None),
        };
        if let CallEnd::Ran(output) | CallEnd::Cancelled(output) | CallEnd::Yielded { output, .. } =
            &mut end
            && call.run.is_nested
        {
            tool_calls::seal_for_cell(&job.secrets, output);
        }
        tool_calls::record_metrics(tool.name(), start, &end);
        EffectResult::ToolEnded { end, fault }
    }

    /// Kills a cell or a job that is still running when its turn ends.
    pub async fn stop_execution(
        &self,
        job: &Job,
        boot: Boot,
        execution_id: String,
    ) -> EffectResult {
        let request = CancelExecutionRequest {
            sandbox_id: boot.sandbox.sandbox_id,
            execution_id,
            boot_id: boot.id,
            lease: job.lease(),
        };
        let killed = self.sandboxes.fleet().call(&boot.sandbox.node, |mut client| {
            let request = job.request(request.clone());
            async move { client.cancel_execution(request).await }
        });
        let confirmed = match tokio::time::timeout(CANCEL_GRACE, killed).await {
            Ok(Ok(_)) => true,
            Ok(Err(error)) => {
                error.has_reason(reason::BOOT_MISMATCH)
                    || error.has_reason(reason::SANDBOX_NOT_FOUND)
            }
            Err(_) => false,
        };
        EffectResult::CellStopped { confirmed }
    }
}

impl Call<'_> {
    async fn invoke(&self) -> Result<CallEnd, CallError> {
        match &self.run.invocation {
            Invocation::Bash(bash) => match &self.run.job {
                Some(job) => jobs::act_on(self, job, bash).await,
                None if bash.is_background() => jobs::start(self, bash).await,
                None => execute::bash(self, bash).await,
            },
            Invocation::Python { code, .. } => {
                execute::python(self, code.as_deref().unwrap_or_default()).await
            }
            Invocation::File(file_call) => files::run(self, file_call).await,
        }
    }

    /// The execution that the call follows: its job's, or else its own.
    fn execution_id(&self) -> &str {
        self.run.job.as_ref().map_or(&self.run.execution_id, |job| &job.execution_id)
    }

    fn stops_job(&self) -> bool {
        matches!(&self.run.invocation, Invocation::Bash(bash) if bash.action() == JobAction::Stop)
    }

    /// Replaces a result's text with `masked`, and seals the exact text if a cell made the call.
    fn set_masked_text(&self, output: &mut ToolOutput, masked: String) {
        let exact = std::mem::replace(&mut output.text, masked);
        if self.run.is_nested && exact != output.text {
            output.sealed = self.job.secrets.seal_result(exact);
        }
    }

    /// Sends a request until it has an answer. The request must carry the execution id or be
    /// read-only.
    async fn send<M: Clone, T, F>(
        &self,
        message: M,
        rpc: impl Fn(Client, tonic::Request<M>) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let attempt = |client| {
            self.sent.fetch_add(1, Ordering::Relaxed);
            rpc(client, self.job.request(message.clone()))
        };
        let fleet = self.tools.sandboxes.fleet();
        let node = &self.run.sandbox.node;
        match fleet.call(node, attempt).await {
            // If only the connection to the guest was lost, the execution is still there.
            Err(error) if error.has_reason(reason::OUTCOME_UNKNOWN) => {
                fleet.call(node, attempt).await
            }
            result => result,
        }
    }

    fn attempt(&self) -> Attempt {
        Attempt {
            is_first: self.job.is_first,
            is_read_only: self.run.invocation.tool().is_read_only(),
            sent: self.sent.load(Ordering::Relaxed),
        }
    }
}
