//! `bash` and `python`: streamed to watchers, and killed on a cancel. A cell that calls a tool or runs
//! long is followed in several legs.

use std::sync::atomic::Ordering;
use std::time::Duration;

use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::stream_execution_response::Update;
use berth_api::sandbox::v1::{
    CancelExecutionRequest, ExecRequest, ExecResponse, RunPythonRequest, RunPythonResponse,
    StreamExecutionRequest, ToolAnswer, ToolRequest,
};
use berth_api::v1::OutputMark;
use berth_machine::{Boot, CallEnd, CellAnswer, CellPlan, Outcome};
use berth_shared::duration;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::{Request, Status};

use super::wording::{describe_cell, describe_command, describe_progress};
use super::{CANCEL_GRACE, Call};
use crate::clock;
use crate::fleet::{CallError, Client, reason};
use crate::runtime::{Job, Stream};
use crate::secrets::Flow;

/// Past this much of a stream, watchers get no more of it and only the result is waited for.
const MAX_LIVE_BYTES: i64 = 1 << 20;
/// An offset that no stream reaches.
const SKIP: i64 = i64::MAX;
/// A cell that is busy calling tools is not made to yield.
const MIN_LEG: Duration = Duration::from_secs(1);
const PEEK_TIME: Duration = Duration::from_millis(200);
const MAX_PEEKED_BYTES: usize = 64 << 10;

pub async fn bash(call: &Call, command: &str, restart: bool) -> Result<CallEnd, CallError> {
    let request = ExecRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
        timeout: Some(duration::to_proto(call.run.timeout)),
        command: command.into(),
        shell: call.job.shell.clone(),
        restart,
        ..Default::default()
    };
    execute(call, Execution::Exec(request)).await
}

pub async fn python(call: &Call, code: &str) -> Result<CallEnd, CallError> {
    let request = RunPythonRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
        timeout: Some(duration::to_proto(call.run.timeout)),
        code: code.into(),
        interpreter: call.job.shell.clone(),
        ..Default::default()
    };
    execute(call, Execution::Python(request)).await
}

async fn execute(call: &Call, execution: Execution) -> Result<CallEnd, CallError> {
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
    let patience = yield_at.map(|time| time.since(clock::now()).max(MIN_LEG));
    let ended = tokio::select! {
        biased;
        () = call.job.cancel.cancelled() => {
            // A cancel counts even before its execution starts, so following it again runs nothing.
            kill(call).await?;
            follow(attach).await?
        }
        ended = follow(StreamExecutionRequest { answer: answer.clone(), ..attach.clone() }) => ended?,
        () = sleep(patience.unwrap_or_default()), if patience.is_some() => {
            let request = StreamExecutionRequest { stdout_offset: shown.stdout, stderr_offset: shown.stderr, answer, ..attach };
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

fn unmasked(call: &Call, CellAnswer { index, text, sealed, is_error }: CellAnswer) -> ToolAnswer {
    if sealed.is_empty() {
        return ToolAnswer { index, text, is_error };
    }
    match call.job.secrets().open(&sealed) {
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
    call: &Call,
    mut client: Client,
    request: Request<StreamExecutionRequest>,
) -> Result<Ended, Status> {
    let (live, mut request) = (call.job.live(call.run.start_sequence), request.into_inner());
    if !call.run.is_live {
        (request.stdout_offset, request.stderr_offset) = (SKIP, SKIP);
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
                // The next leg reads the start of a secret again, so as to see it whole.
                let mark = |offset, stream| {
                    if offset == SKIP { SKIP } else { offset - live.take_back(stream) }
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

/// Collects what a running cell has printed since the model last looked. An end that may be the start
/// of a secret is left for the next look.
async fn peek(
    call: &Call,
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
        kept.extend(flow.push_with_stand_ins(&call.job.secrets().mask, &output.data));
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

pub async fn kill(call: &Call) -> Result<(), CallError> {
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

/// Kills a cell that its turn has left running.
pub async fn stop_cell(job: Job, boot: Boot, execution_id: String) -> Outcome {
    let request = CancelExecutionRequest {
        sandbox_id: boot.sandbox.sandbox_id,
        execution_id,
        boot_id: boot.id,
        lease: job.lease(),
    };
    let killed = job.runtime.fleet.call(&boot.sandbox.node, |mut client| {
        let request = job.request(request.clone());
        async move { client.cancel_execution(request).await }
    });
    let is_gone = |error: CallError| {
        matches!(error.reason().as_deref(), Some(reason::BOOT_MISMATCH | reason::SANDBOX_NOT_FOUND))
    };
    let killed = tokio::time::timeout(CANCEL_GRACE, killed).await;
    Outcome::CellStopped { confirmed: killed.is_ok_and(|killed| killed.err().is_none_or(is_gone)) }
}
