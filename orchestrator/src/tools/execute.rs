//! `bash` and `python`: streamed to watchers, killed on a cancel, and worded for the model.

use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::stream_execution_response::Update;
use berth_api::sandbox::v1::{
    CancelExecutionRequest, ExecRequest, ExecResponse, Limit, RunPythonRequest, RunPythonResponse,
    StreamExecutionRequest,
};
use berth_machine::{Boot, CallEnd, Outcome, ToolOutput};
use berth_shared::duration;
use tonic::{Request, Status};

use super::{CANCEL_GRACE, Call, images};
use crate::fleet::{CallError, Client, reason};
use crate::runtime::{Job, Stream};

/// Past this much of a stream, watchers get no more of it and only the result is waited for.
const MAX_LIVE_BYTES: i64 = 1 << 20;

pub async fn bash(call: &Call, command: &str, restart: bool) -> Result<CallEnd, CallError> {
    let request = ExecRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
        timeout: Some(duration::to_proto(call.run.timeout)),
        command: command.into(),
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
        ..Default::default()
    };
    execute(call, Execution::Python(request)).await
}

async fn execute(call: &Call, execution: Execution) -> Result<CallEnd, CallError> {
    let request = StreamExecutionRequest { execution: Some(execution), ..Default::default() };
    let follow = || call.send(request.clone(), |client, request| follow(call, client, request));
    let ended = match call.job.cancel.run_until_cancelled(follow()).await {
        Some(ended) => ended?,
        None => {
            // A cancel counts even before its execution starts, so following it again runs nothing.
            kill(call).await?;
            follow().await?
        }
    };
    let (cancelled, output) = match ended {
        Ended::Command(result) => (result.cancelled, describe_command(call, result)),
        Ended::Cell(result) => (result.cancelled, describe_cell(call, result).await),
    };
    Ok(if cancelled { CallEnd::Cancelled(output) } else { CallEnd::Ran(output) })
}

enum Ended {
    Command(ExecResponse),
    Cell(RunPythonResponse),
}

async fn follow(
    call: &Call,
    mut client: Client,
    request: Request<StreamExecutionRequest>,
) -> Result<Ended, Status> {
    let (live, execution) = (
        call.run.is_live.then(|| call.job.live(call.run.start_sequence)),
        request.get_ref().execution.clone(),
    );
    let mut updates = client.stream_execution(request).await?.into_inner();
    while let Some(response) = updates.message().await? {
        let (stream, output) = match response.update {
            Some(Update::Exec(result)) => return Ok(Ended::Command(result)),
            Some(Update::Python(result)) => return Ok(Ended::Cell(result)),
            Some(Update::Stdout(output)) => (Stream::Stdout, output),
            Some(Update::Stderr(output)) => (Stream::Stderr, output),
            None => continue,
        };
        if output.offset >= MAX_LIVE_BYTES {
            break;
        }
        live.iter().for_each(|live| live.output(stream, output.offset, &output.data));
    }
    drop(updates);
    call.sent.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    match execution {
        Some(Execution::Exec(request)) => {
            Ok(Ended::Command(client.exec(call.job.request(request)).await?.into_inner()))
        }
        Some(Execution::Python(request)) => {
            Ok(Ended::Cell(client.run_python(call.job.request(request)).await?.into_inner()))
        }
        _ => Err(Status::internal("only commands and cells are followed")),
    }
}

async fn kill(call: &Call) -> Result<(), CallError> {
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

fn describe_command(call: &Call, result: ExecResponse) -> ToolOutput {
    let cut_short = cut_short(call, result.timed_out, result.cancelled);
    let notes = [
        cut_short.clone().or_else(|| {
            (result.exit_code != 0).then(|| format!("Exit code {}.", result.exit_code))
        }),
        exceeded(result.exceeded()),
        result.shell_restarted.then(|| {
            "The shell was restarted: functions, options and unexported variables are reset.".into()
        }),
    ];
    let is_error = result.exit_code != 0 || cut_short.is_some();
    ToolOutput {
        text: compose([result.stdout, labelled("stderr", result.stderr)], notes),
        images: Vec::new(),
        is_error,
    }
}

async fn describe_cell(call: &Call, result: RunPythonResponse) -> ToolOutput {
    let cut_short = cut_short(call, result.timed_out, result.cancelled);
    let is_error = result.error.is_some() || cut_short.is_some();
    let mut notes = vec![
        cut_short,
        exceeded(result.exceeded()),
        result.interpreter_restarted.then(|| {
            "The Python interpreter was restarted: its variables and imports are reset.".into()
        }),
    ];
    let mut pictures = Vec::new();
    for display in
        result.displays.into_iter().filter(|display| display.media_type.starts_with("image/"))
    {
        match images::keep(&call.job, display.data, pictures.len()).await {
            Ok(image) => pictures.push(image),
            Err(problem) => notes.push(Some(format!("An image is not shown: {problem}."))),
        }
    }
    let error = result.error.map(|error| {
        if error.traceback.is_empty() {
            format!("{}: {}", error.name, error.message)
        } else {
            error.traceback
        }
    });
    let parts = [
        result.stdout,
        labelled("stderr", result.stderr),
        result.result,
        error.unwrap_or_default(),
    ];
    ToolOutput { text: compose(parts, notes), images: pictures, is_error }
}

fn cut_short(call: &Call, timed_out: bool, cancelled: bool) -> Option<String> {
    let limit = humantime::format_duration(call.run.timeout);
    match (timed_out, cancelled) {
        (true, _) => {
            Some(format!("Timed out after {limit} and was stopped. Pass timeout_ms for longer."))
        }
        (false, true) => Some("Cancelled: it was stopped before it finished.".into()),
        (false, false) => None,
    }
}

fn exceeded(limit: Limit) -> Option<String> {
    let what = match limit {
        Limit::Unspecified => return None,
        Limit::Memory => "memory",
        Limit::Processes => "processes",
        Limit::Disk => "disk space",
    };
    Some(format!("The sandbox ran out of {what}."))
}

fn labelled(label: &str, text: String) -> String {
    if text.is_empty() { text } else { format!("[{label}]\n{text}") }
}

/// Each part starts on a line of its own. Notes come last, where clipping keeps them.
fn compose(
    parts: impl IntoIterator<Item = String>,
    notes: impl IntoIterator<Item = Option<String>>,
) -> String {
    let notes = notes.into_iter().flatten().map(|note| format!("[{note}]"));
    let joined =
        parts.into_iter().chain(notes).filter(|part| !part.is_empty()).reduce(|text, part| {
            let separator = if text.ends_with('\n') { "" } else { "\n" };
            text + separator + &part
        });
    joined.unwrap_or_else(|| "[No output.]".into())
}
