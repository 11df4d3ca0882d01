//! The `bash` and `python` tools. Output is streamed to watchers, and a cancel kills the execution.
//! A cell that calls a tool or runs for a long time is followed by several effects in sequence,
//! called legs.

use std::sync::atomic::Ordering;
use std::time::Duration;

use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::stream_execution_response::Update;
use berth_api::sandbox::v1::{
    CancelExecutionRequest, ExecRequest, ExecResponse, RunPythonRequest, RunPythonResponse,
    StreamExecutionRequest, ToolAnswer, ToolRequest,
};
use berth_api::v1::OutputMark;
use berth_machine::{CallEnd, CellAnswer, CellPlan, EffectId};
use berth_shared::duration;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::{Request, Status};

use super::Call;
use super::format::{describe_cell, describe_command, describe_progress};
use crate::clock;
use crate::effects::live::{Live, Stream};
use crate::fleet::{CallError, Client};
use crate::secrets::Flow;

/// Watchers get only this much of each stream. After that, only the result is awaited.
const MAX_LIVE_BYTES: i64 = 1 << 20;
/// An offset past the end of any stream, which turns live output off.
const SKIP: i64 = i64::MAX;
/// The least time a leg runs before it yields, so that a cell that keeps calling tools never does.
const MIN_LEG: Duration = Duration::from_secs(1);
const PEEK_TIME: Duration = Duration::from_millis(200);
const MAX_PEEKED_BYTES: usize = 64 << 10;

pub async fn bash(call: &Call<'_>, command: &str, restart: bool) -> Result<CallEnd, CallError> {
    let request = ExecRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
        timeout: Some(duration::to_proto(call.run.timeout)),
        command: command.into(),
        shell: call.job.shell(),
        restart,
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
        timeout: Some(duration::to_proto(call.run.timeout)),
        code: code.into(),
        interpreter: call.job.shell(),
        ..Default::default()
    };
    execute(call, Execution::Python(request)).await
}

async fn execute(call: &Call<'_>, execution: Execution) -> Result<CallEnd, CallError> {
    let CellPlan { tools, answer, streamed, shown, yield_at, .. } = call.run.cell.clone();
    let answer = answer.map(|answer| unmasked(call, answer));
    let attach = StreamExecutionRequest {
        execution: Some(execution),
        tools,
        stdout_offset: streamed.stdout,
        stderr_offset: streamed.stderr,
        ..Default::default()
    };
    let follow = |request| call.send(request, |client, request| follow(call, client, request));
    let yield_after = yield_at.map(|time| time.since(clock::now()).max(MIN_LEG));
    let ended = tokio::select! {
        biased;
        () = call.job.cancel.cancelled() => {
            // A cancel also applies to an execution that has not started, so following it starts
            // nothing.
            kill(call).await?;
            follow(attach).await?
        }
        ended = follow(StreamExecutionRequest { answer: answer.clone(), ..attach.clone() }) => ended?,
        () = sleep(yield_after.unwrap_or_default()), if yield_after.is_some() => {
            let request = StreamExecutionRequest {
                stdout_offset: shown.stdout,
                stderr_offset: shown.stderr,
                answer,
                ..attach
            };
            return call.send(request, |client, request| peek(call, client, request)).await;
        }
    };
    let (cancelled, output) = match ended {
        Ended::Command(result) => (result.cancelled, describe_command(call, result)),
        Ended::Cell(mut result) => {
            if !result.truncated {
                drop_shown(&mut result.stdout, shown.stdout);
                drop_shown(&mut result.stderr, shown.stderr);
            }
            (result.cancelled, describe_cell(call, result).await)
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

/// Collects what a running cell has printed since its output was last shown to the model. A tail
/// that may be the start of a secret is left for next time.
async fn peek(
    call: &Call<'_>,
    mut client: Client,
    request: Request<StreamExecutionRequest>,
) -> Result<CallEnd, Status> {
    let mut offsets = [request.get_ref().stdout_offset, request.get_ref().stderr_offset];
    let mut printed: [(Flow, Vec<u8>); 2] = Default::default();
    let mut updates = client.stream_execution(request).await?.into_inner();
    let deadline = Instant::now() + PEEK_TIME;
    while Instant::now() < deadline
        && let Ok(response) = timeout_at(deadline, updates.message()).await
    {
        let (index, output) = match response?.and_then(|response| response.update) {
            Some(Update::Stdout(output)) => (0, output),
            Some(Update::Stderr(output)) => (1, output),
            _ => break,
        };
        let (flow, kept) = &mut printed[index];
        kept.extend(flow.push_with_placeholders(&call.job.secrets.mask, &output.data));
        offsets[index] =
            output.offset.saturating_add(output.data.len() as i64 - flow.held() as i64);
        kept.drain(..kept.len().saturating_sub(MAX_PEEKED_BYTES));
    }
    let output =
        describe_progress(printed.map(|(_, bytes)| String::from_utf8_lossy(&bytes).into()));
    Ok(CallEnd::Yielded { output, shown: OutputMark { stdout: offsets[0], stderr: offsets[1] } })
}

fn drop_shown(text: &mut String, bytes: i64) {
    text.drain(..text.floor_char_boundary(bytes.try_into().unwrap_or(0)));
}

pub async fn kill(call: &Call<'_>) -> Result<(), CallError> {
    let request = CancelExecutionRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
    };
    call.send(request, |mut client, request| async move {
        client.cancel_execution(request).await.map(drop)
    })
    .await
}
