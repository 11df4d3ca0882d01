//! Runs the built-in tools in a session's sandbox, at most once each.
//!
//! A call with effects names its execution and the boot that it is meant for. Sending it again
//! re-attaches; on any other boot it starts nothing. That refusal proves that the call never ran
//! only if this is the first time that anyone has sent it.

mod execute;
mod files;
mod images;
pub mod mcp;
mod read;
mod stand_ins;
pub mod web;
mod wording;

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use berth_machine::tools::{Builtin, Invocation};
use berth_machine::{CallEnd, Outcome, SandboxFault, ToolOutput, ToolRun};
use tonic::{Code, Status};
use tracing::{Span, field};

pub use self::execute::stop_cell;
use crate::fleet::{CallError, Client, reason};
use crate::runtime::Job;

/// How long a cancelled call may take to confirm that it has stopped.
const CANCEL_GRACE: Duration = Duration::from_secs(10);

struct Call {
    job: Job,
    run: ToolRun,
    /// How often this task has sent the call.
    sent: AtomicU32,
}

#[tracing::instrument(name = "execute_tool", skip_all, fields(
    otel.name = format!("execute_tool {}", run.invocation.tool().name()), otel.status_code = field::Empty,
    gen_ai.operation.name = "execute_tool", gen_ai.tool.name = run.invocation.tool().name(), gen_ai.tool.call.id = run.call_id,
))]
pub async fn run(job: Job, run: ToolRun) -> Outcome {
    let (start, tool) = (Instant::now(), run.invocation.tool());
    let call = Call { job, run, sent: AtomicU32::new(0) };
    let grace = if tool.is_read_only() { Duration::ZERO } else { CANCEL_GRACE };
    let (mut end, fault) = tokio::select! {
        ended = call.invoke() => ended.map_or_else(|error| call.failed(&error), |end| (end, None)),
        () = call.job.cancelled_for(grace) => (if call.is_harmless(0) { CallEnd::Undelivered } else { CallEnd::CancelUnconfirmed }, None),
    };
    if let CallEnd::Ran(output) | CallEnd::Cancelled(output) = &mut end
        && call.run.is_nested
    {
        keep_exact(&call.job, output);
    }
    measure(tool.name(), start, &end);
    Outcome::ToolEnded { end, fault }
}

/// Seals a result for the cell that asked for it, which is to get it as the sandbox gave it.
fn keep_exact(job: &Job, output: &mut ToolOutput) {
    if !output.sealed.is_empty() {
        return;
    }
    let exact = output.text.clone();
    job.secrets().mask.text(&mut output.text);
    if exact != output.text {
        output.sealed = job.secrets().seal_result(exact);
    }
}

/// `tool` is one of a fixed few: clients choose other names, and could mint series without end.
fn measure(tool: &'static str, start: Instant, end: &CallEnd) {
    let result = match end {
        CallEnd::Ran(output) if !output.is_error => "ok",
        CallEnd::Asked { .. } | CallEnd::Yielded { .. } => "ok",
        CallEnd::Ran(_) => "error",
        CallEnd::Cancelled(_) | CallEnd::CancelUnconfirmed => "cancelled",
        CallEnd::Undelivered => "undelivered",
        CallEnd::NotRun(_) => "not_run",
        CallEnd::Unknown | CallEnd::Unanswered(_) => "unknown",
    };
    if result != "ok" {
        Span::current().record("otel.status_code", "error");
    }
    metrics::histogram!("berth_tool_call_seconds", "tool" => tool, "result" => result)
        .record(start.elapsed());
}

impl Call {
    async fn invoke(&self) -> Result<CallEnd, CallError> {
        let output = match &self.run.invocation {
            Invocation::Bash { command, restart, .. } => {
                return execute::bash(
                    self,
                    command.as_deref().unwrap_or_default(),
                    restart.unwrap_or(false),
                )
                .await;
            }
            Invocation::Python { code, .. } => {
                return execute::python(self, code.as_deref().unwrap_or_default()).await;
            }
            Invocation::Read { file_path, view_range } => {
                read::file(self, file_path, *view_range).await
            }
            Invocation::Write { file_path, content } => {
                return files::write(self, file_path, content).await;
            }
            Invocation::Edit { file_path, old_string, new_string, replace_all } => {
                let replace_all = replace_all.unwrap_or(false);
                return files::edit(self, file_path, old_string, new_string, replace_all).await;
            }
            Invocation::Glob { pattern, path } => {
                files::glob(self, pattern, path.clone().unwrap_or_default()).await
            }
            Invocation::Grep { pattern, path } => {
                files::grep(self, pattern, path.clone().unwrap_or_default()).await
            }
        };
        output.map(CallEnd::Ran)
    }

    /// Puts `masked` in place of a result's exact text.
    fn show(&self, output: &mut ToolOutput, masked: String) {
        let exact = std::mem::replace(&mut output.text, masked);
        if self.run.is_nested && exact != output.text {
            output.sealed = self.job.secrets().seal_result(exact);
        }
    }

    /// Sends a request that names the execution or changes nothing, until it has an answer.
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
        let (fleet, node) = (&self.job.runtime.fleet, &self.run.sandbox.node);
        match fleet.call(node, attempt).await {
            // Only the connection to the guest may have been lost, and then the execution is still there.
            Err(error) if error.reason().as_deref() == Some(reason::OUTCOME_UNKNOWN) => {
                fleet.call(node, attempt).await
            }
            result => result,
        }
    }

    /// Whether the call can have had no effect, given that `refused` of its sendings started nothing.
    fn is_harmless(&self, refused: u32) -> bool {
        self.run.invocation.tool().is_read_only()
            || (self.job.is_first && self.sent.load(Ordering::Relaxed) <= refused)
    }

    fn failed(&self, error: &CallError) -> (CallEnd, Option<SandboxFault>) {
        let unsettled = |refused| {
            if self.is_harmless(refused) { CallEnd::Undelivered } else { CallEnd::Unknown }
        };
        let fault = || Some(self.job.fault(&self.run.sandbox, error));
        let CallError::Refused(status) = error else { return (unsettled(0), fault()) };
        match (error.reason().as_deref(), status.code()) {
            (Some(reason::BOOT_MISMATCH), _) => (unsettled(1), Some(SandboxFault::Reset)),

            (Some(reason::OUTCOME_UNKNOWN | reason::STALE_LEASE), _) => (unsettled(0), None),
            (Some(reason::SANDBOX_NOT_FOUND | reason::ENGINE_UNAVAILABLE), _)
            | (_, Code::Unauthenticated) => (unsettled(1), fault()),
            (
                _,
                Code::Internal
                | Code::Unknown
                | Code::DataLoss
                | Code::Unavailable
                | Code::DeadlineExceeded,
            ) => (unsettled(0), fault()),
            _ => (refused(self.run.invocation.tool(), status, self.is_harmless(1)), None),
        }
    }
}

/// What it means that a working sandbox service answered a call with an error.
fn refused(tool: Builtin, status: &Status, is_only_sending: bool) -> CallEnd {
    let message = status.message().to_owned();
    // A command that starts gives a result. A file tool's own failures have no reason.
    let is_command = matches!(tool, Builtin::Bash | Builtin::Python);
    let is_from_tool = !is_command && berth_shared::status::reason(status).is_none();
    match status.code() {
        Code::Cancelled => CallEnd::Unknown,
        Code::InvalidArgument
        | Code::NotFound
        | Code::AlreadyExists
        | Code::PermissionDenied
        | Code::FailedPrecondition
            if is_from_tool =>
        {
            CallEnd::Ran(ToolOutput::error(message))
        }
        // Any earlier sending was the same, and so was refused too.
        Code::InvalidArgument => CallEnd::not_run(message),
        _ if is_only_sending => CallEnd::not_run(message),
        _ => CallEnd::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use berth_shared::status::with_reason;

    use super::*;

    #[test]
    fn only_a_file_tools_own_failure_counts_as_having_run() {
        let missing = Status::not_found("no such file");
        assert_eq!(
            refused(Builtin::Edit, &missing, true),
            CallEnd::Ran(ToolOutput::error("no such file"))
        );
        let unwoken = with_reason(Code::FailedPrecondition, "ENGINE_REFUSED", "no");
        for status in [unwoken, Status::resource_exhausted("no")] {
            for tool in [Builtin::Bash, Builtin::Write] {
                assert_eq!(refused(tool, &status, true), CallEnd::not_run("no"));
                assert_eq!(refused(tool, &status, false), CallEnd::Unknown);
            }
        }
    }
}
