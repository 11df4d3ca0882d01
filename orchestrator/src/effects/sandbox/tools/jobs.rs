//! Starts a `bash` command in the background, and acts on a job.
//!
//! Every request can be repeated after a crash. A start and a write carry the call's execution id,
//! so the guest does each once, and a read starts from the offsets in the log.

use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::{ExecutionName, StartProcessRequest, WriteProcessInputRequest};
use berth_machine::tools::{BashCall, JobAction};
use berth_machine::{CallEnd, JobPlan, ToolOutput};
use berth_shared::duration;
use tonic::Code;

use super::Call;
use super::execute::{execute, kill};
use super::format::CANCELLED;
use crate::fleet::{CallError, reason};

pub async fn start(call: &Call<'_>, bash: &BashCall) -> Result<CallEnd, CallError> {
    let request = StartProcessRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
        timeout: call.run.timeout.map(duration::to_proto),
        command: bash.command().into(),
        cwd: bash.workdir().into(),
        shell: call.job.shell(),
        open_stdin: true,
        tty: bash.has_tty(),
    };
    let started = call
        .send(request, |mut client, request| async move { client.start_process(request).await });
    tokio::select! {
        biased;
        () = call.job.cancel.cancelled() => {
            kill(call).await?;
            Ok(CallEnd::Cancelled(ToolOutput::error(format!("[{CANCELLED}]"))))
        }
        started = started => {
            started?;
            attach(call).await
        }
    }
}

pub async fn act_on(call: &Call<'_>, job: &JobPlan, bash: &BashCall) -> Result<CallEnd, CallError> {
    match bash.action() {
        JobAction::Wait => attach(call).await,
        JobAction::Type | JobAction::CloseInput => write(call, job, bash).await,
        JobAction::Stop => stop(call, job).await,
    }
}

async fn write(call: &Call<'_>, job: &JobPlan, bash: &BashCall) -> Result<CallEnd, CallError> {
    if call.job.cancel.is_cancelled() && call.attempt().is_harmless() {
        return Ok(CallEnd::Undelivered);
    }
    let request = WriteProcessInputRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: job.execution_id.clone(),
        write_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
        data: bash.input().into(),
        close: bash.action() == JobAction::CloseInput,
    };
    let written = call.send(request, |mut client, request| async move {
        client.write_process_input(request).await
    });
    let Err(error) = written.await else { return attach(call).await };
    // The job's own refusal has no reason, and the guest gives the same one to every retry.
    match &error {
        CallError::Refused(status)
            if status.code() == Code::FailedPrecondition && error.reason().is_none() =>
        {
            let number = job.number;
            let why = status.message().replace(&job.execution_id, &number.to_string());
            Ok(CallEnd::not_run(format!("{why}. Wait for job {number} to see its output.")))
        }
        _ => Err(error),
    }
}

async fn stop(call: &Call<'_>, job: &JobPlan) -> Result<CallEnd, CallError> {
    kill(call).await?;
    match attach(call).await {
        Err(error) if error.has_reason(reason::OUTCOME_UNKNOWN) => {
            let text = format!("[Job {} has ended. Its output is no longer kept.]", job.number);
            Ok(CallEnd::Ran(ToolOutput::ok(text)))
        }
        ended => ended,
    }
}

async fn attach(call: &Call<'_>) -> Result<CallEnd, CallError> {
    let name = ExecutionName {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.execution_id().into(),
        boot_id: call.run.boot_id.clone(),
    };
    execute(call, Execution::Attach(name)).await
}
