//! The `bash` and `python` tools. Output is streamed to watchers, and a cancel kills the execution.
//! A cell that calls a tool, and a cell or command that runs for a long time, is followed by several
//! effects in sequence, called legs.

use std::sync::atomic::Ordering;
use std::time::Duration;

use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::stream_execution_response::Update;
use berth_api::sandbox::v1::{
    CancelExecutionRequest, ExecRequest, ExecResponse, RunPythonRequest, RunPythonResponse,
    StreamExecutionRequest, ToolAnswer, ToolRequest,
};
use berth_api::v1::OutputMark;
use berth_machine::tools::BashCall;
use berth_machine::{CallEnd, CellAnswer, EffectId, ToolRun};
use berth_shared::duration;
use tokio::time::sleep;
use tonic::{Request, Status};

use super::Call;
use super::format::{describe_cell, describe_command, describe_progress};
use super::printed::{render_cell, render_command, render_progress};
use super::unread::Unread;
use crate::clock;
use crate::effects::live::{Live, Stream};
use crate::fleet::{CallError, Client};

/// Watchers get only this much of each stream. After that, only the result is awaited.
const MAX_LIVE_BYTES: i64 = 1 << 20;
/// An offset past the end of any stream, which turns live output off.
const SKIP: i64 = i64::MAX;
/// The least time that a cell's leg runs before it yields, so that a cell that keeps calling tools
/// never does.
const MIN_LEG: Duration = Duration::from_secs(1);
/// The longest timeout that the sandbox service takes. It applies its own default to none.
const NO_LIMIT: Duration = Duration::from_secs(30 * 24 * 60 * 60);

pub async fn bash(call: &Call<'_>, bash: &BashCall) -> Result<CallEnd, CallError> {
    let request = ExecRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
        timeout: Some(duration::to_proto(call.run.timeout.unwrap_or(NO_LIMIT))),
        command: bash.command().into(),
        cwd: bash.workdir().into(),
        shell: call.job.shell(),
        restart: bash.restarts(),
        // A command that has yielded may still have the shell.
        take_over: true,
        ..Default::default()
    };
    execute(call, Execution::Exec(request)).await
}

pub async fn python(call: &Call<'_>, code: &str) -> Result<CallEnd, CallError> {
    let request = RunPythonRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
        timeout: Some(duration::to_proto(call.run.timeout.unwrap_or(NO_LIMIT))),
        code: code.into(),
        interpreter: call.job.shell(),
        ..Default::default()
    };
    execute(call, Execution::Python(request)).await
}

/// Follows the execution until it ends, calls a tool or yields.
pub async fn execute(call: &Call<'_>, execution: Execution) -> Result<CallEnd, CallError> {
    let tools = call.run.cell.tools.clone();
    let attach = StreamExecutionRequest { execution: Some(execution), tools, ..Default::default() };
    let ended = tokio::select! {
        biased;
        () = call.job.cancel.cancelled() => {
            // Only the wait for a background job is cancelled. A kill also applies to an execution
            // that has not started, so the peek starts nothing.
            if !call.run.job.as_ref().is_some_and(|job| job.is_background) {
                kill(call).await?;
            }
            peek(call, attach).await?
        }
        ended = wait(call, attach.clone()) => ended?,
    };
    let (cancelled, output) = match ended {
        Ended::Command(mut result) => {
            render_command(call, &mut result).await;
            (result.cancelled && !call.stops_job(), describe_command(call, result))
        }
        Ended::Cell(mut result) => {
            render_cell(call, &mut result).await;
            (result.cancelled, describe_cell(call, result).await)
        }
        Ended::Yielded(mut printed, mut shown) => {
            let blocked = render_progress(call, &mut printed, &mut shown).await;
            return Ok(CallEnd::Yielded { output: describe_progress(printed, &blocked), shown });
        }
        Ended::Asked(ToolRequest { index, name, arguments_json }, streamed) => {
            return Ok(CallEnd::Asked {
                index,
                name,
                arguments_json,
                sealed: Default::default(),
                streamed,
            });
        }
    };
    Ok(if cancelled { CallEnd::Cancelled(output) } else { CallEnd::Ran(output) })
}

async fn wait(call: &Call<'_>, mut request: StreamExecutionRequest) -> Result<Ended, CallError> {
    let ToolRun { cell, shown, yield_at, .. } = &call.run;
    request.answer = cell.answer.clone().map(|answer| unmasked(call, answer));
    request.stdout_offset = cell.streamed.stdout.max(shown.stdout);
    request.stderr_offset = cell.streamed.stderr.max(shown.stderr);
    let min_leg = if cell.has_begun { MIN_LEG } else { Duration::ZERO };
    let yield_after = yield_at.map(|time| time.since(clock::now()).max(min_leg));
    tokio::select! {
        biased;
        ended = call.send(request.clone(), |client, request| follow(call, client, request)) => {
            let ended = ended?;
            // A result has all of the output, including what earlier calls have returned.
            if *shown == OutputMark::default() || matches!(ended, Ended::Asked(..)) {
                return Ok(ended);
            }
        }
        () = sleep(yield_after.unwrap_or_default()), if yield_after.is_some() => {}
    }
    peek(call, request).await
}

fn unmasked(
    call: &Call<'_>,
    CellAnswer { index, text, sealed, is_error }: CellAnswer,
) -> ToolAnswer {
    if sealed.is_empty() {
        return ToolAnswer { index, text, is_error };
    }
    match call.job.secrets.open(&sealed) {
        Some(text) => ToolAnswer { index, text, is_error },
        None => {
            let text =
                "The call ran, but its result is encrypted under a key that this server lacks.";
            ToolAnswer { index, text: text.into(), is_error: true }
        }
    }
}

enum Ended {
    Command(ExecResponse),
    Cell(RunPythonResponse),
    Asked(ToolRequest, OutputMark),
    /// With its new output and error output, and where they end.
    Yielded([String; 2], OutputMark),
}

async fn follow(
    call: &Call<'_>,
    mut client: Client,
    request: Request<StreamExecutionRequest>,
) -> Result<Ended, Status> {
    let live = Live::new(&call.tools.bus, call.job, EffectId(call.run.start_sequence));
    let mut request = request.into_inner();
    if !call.run.is_live {
        request.stdout_offset = SKIP;
        request.stderr_offset = SKIP;
    }
    let mut updates =
        client.stream_execution(call.job.request(request.clone())).await?.into_inner();
    loop {
        let response = updates
            .message()
            .await?
            .ok_or_else(|| Status::unavailable("the stream ended with no result"))?;
        let (stream, offset, output) = match response.update {
            Some(Update::Exec(result)) => return Ok(Ended::Command(result)),
            Some(Update::Python(result)) => return Ok(Ended::Cell(result)),
            Some(Update::ToolRequest(asked)) => {
                // The next leg rereads any bytes that may start a secret, so that it can mask all
                // of it.
                let mark = |offset, stream| {
                    if offset == SKIP { SKIP } else { offset - live.discard_held(stream) }
                };
                let stdout = mark(request.stdout_offset, Stream::Stdout);
                let stderr = mark(request.stderr_offset, Stream::Stderr);
                return Ok(Ended::Asked(asked, OutputMark { stdout, stderr }));
            }
            Some(Update::Stdout(output)) => (Stream::Stdout, &mut request.stdout_offset, output),
            Some(Update::Stderr(output)) => (Stream::Stderr, &mut request.stderr_offset, output),
            None => continue,
        };
        if output.offset < MAX_LIVE_BYTES {
            *offset = output.offset + output.data.len() as i64;
            live.output(stream, output.offset, &output.data);
        } else {
            *offset = SKIP;
            call.sent.fetch_add(1, Ordering::Relaxed);
            updates =
                client.stream_execution(call.job.request(request.clone())).await?.into_inner();
        }
    }
}

/// Reads the output that no call has returned yet, and the result if there is one.
async fn peek(call: &Call<'_>, request: StreamExecutionRequest) -> Result<Ended, CallError> {
    let OutputMark { stdout: stdout_offset, stderr: stderr_offset } = call.run.shown;
    let request = StreamExecutionRequest { stdout_offset, stderr_offset, peek: true, ..request };
    call.send(request, |mut client, request| async move {
        let [mut stdout, mut stderr] = [stdout_offset, stderr_offset].map(Unread::starting_at);
        let mut updates = client.stream_execution(request).await?.into_inner();
        while let Some(response) = updates.message().await? {
            match response.update {
                Some(Update::Stdout(output)) => stdout.push(output.offset, &output.data),
                Some(Update::Stderr(output)) => stderr.push(output.offset, &output.data),
                Some(Update::Exec(result)) => {
                    let [stdout, stderr] = [stdout, stderr].map(Unread::into_text);
                    return Ok(Ended::Command(ExecResponse { stdout, stderr, ..result }));
                }
                Some(Update::Python(result)) => {
                    let [stdout, stderr] = [stdout, stderr].map(Unread::into_text);
                    return Ok(Ended::Cell(RunPythonResponse { stdout, stderr, ..result }));
                }
                // The next leg is asked again.
                Some(Update::ToolRequest(_)) | None => {}
            }
        }
        let mask = &call.job.secrets.mask;
        let shown = OutputMark { stdout: stdout.hold_back(mask), stderr: stderr.hold_back(mask) };
        Ok(Ended::Yielded([stdout, stderr].map(Unread::into_text), shown))
    })
    .await
}

pub async fn kill(call: &Call<'_>) -> Result<(), CallError> {
    let request = CancelExecutionRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.execution_id().into(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
    };
    call.send(request, |mut client, request| async move {
        client.cancel_execution(request).await.map(drop)
    })
    .await
}
