//! A client's command in a session's sandbox.

use async_stream::try_stream;
use berth_api::sandbox::v1 as sandbox;
use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::stream_execution_response::Update as Progress;
use berth_api::v1::exec_response::Update;
use berth_api::v1::{ExecOutput, ExecRequest, ExecResponse};
use tokio::sync::oneshot;
use tonic::Status;

use super::{Access, Workspace};
use crate::access::Caller;
use crate::api::{Api, Result, Updates};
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
        while let Some(response) = progress.message().await? {
            let update = match response.update {
                Some(Progress::Stdout(output)) => Update::Stdout(ExecOutput { data: output.data }),
                Some(Progress::Stderr(output)) => Update::Stderr(ExecOutput { data: output.data }),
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
