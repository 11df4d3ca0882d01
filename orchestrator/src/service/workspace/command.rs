//! Runs a command in a session's sandbox on a client's behalf, with its output unmasked.
//!
//! Output is read from the sandbox only as fast as the client takes it, which in turn blocks the
//! command. It arrives complete or the stream fails. If the client disconnects, the command is killed.

use async_stream::try_stream;
use berth_api::sandbox::v1 as sandbox;
use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::stream_execution_response::Update as Progress;
use berth_api::v1::exec_response::Update;
use berth_api::v1::{ExecOutput, ExecRequest};
use tokio::sync::oneshot;

use super::hold::{Purpose, Workspace};
use crate::fleet;
use crate::ids::{self, SessionKey};
use crate::service::{Error, Result, Service, Updates};

/// A client's commands get a shell of their own, since the agent's may be busy.
const CLIENT_SHELL: &str = "client";

/// The last update is the command's result.
pub async fn run(
    service: &Service,
    session: SessionKey,
    request: ExecRequest,
) -> Result<Updates<Update>> {
    let ExecRequest { session_id: _, command, timeout, stdin, cwd } = request;
    let workspace = Workspace::open(service, session, Purpose::RunCommand).await?;
    let execution_id = ids::generate();
    let exec = sandbox::ExecRequest {
        sandbox_id: workspace.sandbox_id.clone(),
        command,
        timeout,
        stdin,
        cwd,
        execution_id: execution_id.clone(),
        shell: CLIENT_SHELL.into(),
        ..Default::default()
    };
    let request = sandbox::StreamExecutionRequest {
        execution: Some(Execution::Exec(exec)),
        ..Default::default()
    };
    let request = fleet::request(&workspace.session.tenant, request);

    let (report_finished, finished) = oneshot::channel();
    let mut client = workspace.client.clone();
    let closed = tokio::spawn(close_after(workspace, finished, execution_id));
    let mut progress = client.stream_execution(request).await.map_err(Error::Sandbox)?.into_inner();
    Ok(Box::pin(try_stream! {
        let (mut stdout, mut stderr) = (0, 0);
        loop {
            let response = progress.message().await.map_err(Error::Sandbox)?;
            let update = match response.ok_or(Error::OutputLost)?.update {
                Some(Progress::Stdout(output)) => Update::Stdout(next_output(&mut stdout, output)?),
                Some(Progress::Stderr(output)) => Update::Stderr(next_output(&mut stderr, output)?),
                Some(Progress::Exec(result)) => {
                    // If the receiver is gone, the next line reports why.
                    let _ = report_finished.send(());
                    closed.await.map_err(Error::task_failed)??;
                    yield Update::Result(result);
                    break;
                }
                Some(Progress::Python(_) | Progress::ToolRequest(_)) | None => continue,
            };
            yield update;
        }
    }))
}

/// Fails unless the output starts at `offset`, and moves `offset` to its end.
fn next_output(offset: &mut i64, output: sandbox::Output) -> Result<ExecOutput> {
    if output.offset != *offset {
        return Err(Error::OutputLost);
    }
    *offset += output.data.len() as i64;
    Ok(ExecOutput { data: output.data })
}

/// Closes the workspace once the command has ended. If the sender of `finished` is dropped, the
/// client has disconnected, and the command is killed first.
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
        let results = [0, 2, 5].map(|start| {
            next_output(&mut offset, sandbox::Output { offset: start, data: "ab".into() })
        });
        assert!(matches!(results, [Ok(_), Ok(_), Err(Error::OutputLost)]));
    }
}
