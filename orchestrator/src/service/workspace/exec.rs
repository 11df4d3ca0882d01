//! A client's command in a session's sandbox. Output is read from the sandbox only as fast as the
//! client takes it, and the guest holds the command back meanwhile.

use async_stream::try_stream;
use berth_api::sandbox::v1 as sandbox;
use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::stream_execution_response::Update as Progress;
use berth_api::v1::exec_response::Update;
use berth_api::v1::{ExecOutput, ExecRequest, ExecResponse};
use berth_shared::status::with_reason;
use tokio::sync::oneshot;
use tonic::{Code, Status};

use super::{Access, Workspace};
use crate::service::access::Caller;
use crate::service::{Api, Result, Updates};
use crate::{fleet, ids};

/// A person's commands keep out of the agent's shell, which may be busy.
const CLIENT_SHELL: &str = "client";

pub async fn exec(
    api: &Api,
    caller: Caller,
    request: ExecRequest,
) -> Result<Updates<ExecResponse>> {
    let ExecRequest { session_id, command, timeout, stdin } = request;
    let workspace = Workspace::open(api, &caller, &session_id, Access::Write).await?;
    // The sandbox may have restarted unknown to the session, and then has no secrets.
    let wake = api.runtime.wake_request(&workspace.session, &workspace.sandbox_id).await?;
    if wake.secrets.is_some() {
        workspace.client.clone().wake_sandbox(fleet::request(&caller.tenant, wake)).await?;
    }
    let (sandbox_id, execution_id) = (workspace.sandbox_id.clone(), ids::mint());
    let exec = sandbox::ExecRequest {
        sandbox_id,
        command,
        timeout,
        stdin,
        execution_id: execution_id.clone(),
        shell: CLIENT_SHELL.into(),
        ..Default::default()
    };
    let request = sandbox::StreamExecutionRequest {
        execution: Some(Execution::Exec(exec)),
        ..Default::default()
    };

    let (finished, hung_up) = oneshot::channel();
    let mut client = workspace.client.clone();
    let closed = tokio::spawn(close_after(workspace, hung_up, execution_id));
    let mut progress =
        client.stream_execution(fleet::request(&caller.tenant, request)).await?.into_inner();
    Ok(Box::pin(try_stream! {
        let (mut stdout, mut stderr) = (0, 0);
        loop {
            let response = progress.message().await?.ok_or_else(output_lost)?;
            let update = match response.update {
                Some(Progress::Stdout(output)) => Update::Stdout(next_output(&mut stdout, output)?),
                Some(Progress::Stderr(output)) => Update::Stderr(next_output(&mut stderr, output)?),
                Some(Progress::Exec(result)) => {
                    let _unheard = finished.send(());
                    closed.await.map_err(|error| Status::internal(error.to_string()))??;
                    yield ExecResponse { update: Some(Update::Result(result)) };
                    break;
                }
                Some(Progress::Python(_) | Progress::ToolRequest(_)) | None => continue,
            };
            yield ExecResponse { update: Some(update) };
        }
    }))
}

/// Refuses output that does not start at `offset`, and moves that to its end.
fn next_output(offset: &mut i64, output: sandbox::Output) -> Result<ExecOutput> {
    if output.offset != *offset {
        return Err(output_lost());
    }
    *offset += output.data.len() as i64;
    Ok(ExecOutput { data: output.data })
}

fn output_lost() -> Status {
    let message = "some of the command's output was lost; write it to a file and download that";
    with_reason(Code::DataLoss, "OUTPUT_LOST", message)
}

/// Kills the command if its caller hangs up. Either way the workspace is held until it has ended.
async fn close_after(
    mut workspace: Workspace,
    finished: oneshot::Receiver<()>,
    execution_id: String,
) -> Result<()> {
    if finished.await.is_err() {
        let cancel = sandbox::CancelExecutionRequest {
            sandbox_id: workspace.sandbox_id.clone(),
            execution_id,
            ..Default::default()
        };
        let cancel = fleet::request(&workspace.session.tenant, cancel);
        drop(workspace.client.cancel_execution(cancel).await);
    }
    workspace.close(Vec::new()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_in_the_output_is_an_error() {
        let mut offset = 0;
        let codes = [0, 2, 5].map(|start| {
            let output = sandbox::Output { offset: start, data: "ab".into() };
            next_output(&mut offset, output).err().map(|status| status.code())
        });
        assert_eq!(codes, [None, None, Some(Code::DataLoss)]);
    }
}
