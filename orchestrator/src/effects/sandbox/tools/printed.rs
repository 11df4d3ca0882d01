//! Renders what a command or cell has printed, as a terminal would show it. A cell that made the
//! call gets it unchanged.
//!
//! Only the ends of long output are at hand, which for a progress bar are nothing but redraws. The
//! sandbox condenses such output as it arrives, so this asks it for that.

use berth_api::sandbox::v1::{
    BlockedRequest, CondenseOutputRequest, CondenseOutputResponse, CondensedOutput, ExecResponse,
    RunPythonResponse,
};
use berth_api::v1::OutputMark;

use super::Call;
use crate::effects::terminal::{render, render_bytes, render_so_far};

pub async fn render_command(call: &Call<'_>, result: &mut ExecResponse) {
    let streams = [&mut result.stdout, &mut result.stderr];
    render_ended(call, result.truncated, streams).await;
}

pub async fn render_cell(call: &Call<'_>, result: &mut RunPythonResponse) {
    let streams = [&mut result.stdout, &mut result.stderr];
    render_ended(call, result.truncated, streams).await;
    let error = result.error.iter_mut().flat_map(|it| [&mut it.message, &mut it.traceback]);
    for text in error.chain([&mut result.result]) {
        render(&call.job.secrets.mask, text);
    }
}

/// For an execution that is still running. `streams` end at `end`, which this may move. Returns the
/// network requests that have been blocked so far.
pub async fn render_progress(
    call: &Call<'_>,
    streams: &mut [String; 2],
    end: &mut OutputMark,
) -> Vec<BlockedRequest> {
    if call.run.is_nested {
        return Vec::new();
    }
    let mask = &call.job.secrets.mask;
    let Some(([stdout, stderr], blocked)) = condense(call).await else {
        streams.iter_mut().for_each(|text| render(mask, text));
        return Vec::new();
    };
    (streams[0], end.stdout) = render_so_far(mask, &stdout);
    (streams[1], end.stderr) = render_so_far(mask, &stderr);
    blocked
}

async fn render_ended(call: &Call<'_>, is_truncated: bool, streams: [&mut String; 2]) {
    if call.run.is_nested {
        return;
    }
    let mask = &call.job.secrets.mask;
    if is_truncated && let Some((condensed, _)) = condense(call).await {
        for (text, output) in streams.into_iter().zip(condensed) {
            *text = render_bytes(mask, &output.data);
        }
    } else {
        streams.into_iter().for_each(|text| render(mask, text));
    }
}

/// `None` if the sandbox cannot say, as when it has stopped or an older Berth started it.
async fn condense(call: &Call<'_>) -> Option<([CondensedOutput; 2], Vec<BlockedRequest>)> {
    let request = CondenseOutputRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.execution_id().into(),
        boot_id: call.run.boot_id.clone(),
        stdout_offset: call.run.shown.stdout,
        stderr_offset: call.run.shown.stderr,
    };
    let condensed = call.tools.sandboxes.fleet().call(&call.run.sandbox.node, |mut client| {
        let request = call.job.request(request.clone());
        async move { client.condense_output(request).await.map(tonic::Response::into_inner) }
    });
    let CondenseOutputResponse { stdout, stderr, blocked_requests } = condensed.await.ok()?;
    Some(([stdout?, stderr?], blocked_requests))
}
