//! A client's way into a session's sandbox. The session starts the sandbox; the bytes then flow
//! straight to its service, and the session is told of changes so that it checkpoints them.

use std::time::Duration;

use async_stream::try_stream;
use berth_api::sandbox::v1 as sandbox;
use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::stream_execution_response::Update as Progress;
use berth_api::v1::event::Kind;
use berth_api::v1::exec_response::Update;
use berth_api::v1::*;
use berth_machine::{ChangeWorkspace, Command, OpenWorkspace, Rejection};
use berth_shared::status::{invalid, with_reason};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tonic::{Code, Streaming};

use super::{Api, Result, Updates, errors, sessions};
use crate::access::Caller;
use crate::fleet::{self, Client};
use crate::ids::{self, SessionKey};

/// A person's commands keep out of the agent's shell, which may be busy.
const CLIENT_SHELL: &str = "client";
const NODE_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Workspace {
    api: Api,
    session: SessionKey,
    sandbox_id: String,
    client: Client,
}

pub async fn upload(
    api: &Api,
    caller: Caller,
    mut pieces: Streaming<UploadRequest>,
) -> Result<UploadResponse> {
    let UploadRequest { session_id, path, archive, data } = pieces
        .message()
        .await?
        .ok_or_else(|| invalid("session_id", "is missing: the upload had no pieces"))?;
    let mut workspace = Workspace::open(api, &caller, &session_id).await?;
    let first =
        sandbox::UploadRequest { sandbox_id: workspace.sandbox_id.clone(), path, archive, data };
    let (broke, broken) = oneshot::channel();
    let forwarded = async_stream::stream! {
        yield first;
        loop {
            match pieces.message().await {
                Ok(Some(piece)) => yield sandbox::UploadRequest { data: piece.data, ..Default::default() },
                Ok(None) => return,
                Err(status) => break drop(broke.send(status)),
            }
        }
        // Ending the stream would make half a file look whole.
        std::future::pending::<()>().await;
    };
    let uploaded = tokio::select! {
        uploaded = workspace.client.upload(fleet::request(&caller.tenant, forwarded)) => uploaded?,
        Ok(status) = broken => return Err(status),
    };
    workspace.changed().await?;
    Ok(UploadResponse { size_bytes: uploaded.into_inner().size_bytes })
}

/// Writes each file at its path, in place of any that is there.
pub async fn put(api: &Api, session: &SessionKey, files: Vec<(String, Bytes)>) -> Result<()> {
    let mut workspace = Workspace::of(api, session.clone()).await?;
    for (path, data) in files {
        let pieces =
            futures::stream::iter(fleet::upload_pieces(&workspace.sandbox_id, path, false, &data));
        workspace.client.upload(fleet::request(&session.tenant, pieces)).await?;
    }
    workspace.changed().await
}

pub async fn download(
    api: &Api,
    caller: Caller,
    request: DownloadRequest,
) -> Result<Updates<DownloadResponse>> {
    let Workspace { mut client, sandbox_id, .. } =
        Workspace::open(api, &caller, &request.session_id).await?;
    let request =
        sandbox::DownloadRequest { sandbox_id, path: request.path, archive: request.archive };
    let pieces = client.download(fleet::request(&caller.tenant, request)).await?.into_inner();
    Ok(pieces.map_ok(|piece| DownloadResponse { data: piece.data }).boxed())
}

pub async fn exec(
    api: &Api,
    caller: Caller,
    request: ExecRequest,
) -> Result<Updates<ExecResponse>> {
    let ExecRequest { session_id, command, timeout, stdin } = request;
    let mut workspace = Workspace::open(api, &caller, &session_id).await?;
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
    tokio::spawn(workspace.clone().kill_unless(hung_up, execution_id));
    let mut progress = workspace
        .client
        .stream_execution(fleet::request(&caller.tenant, request))
        .await?
        .into_inner();
    Ok(Box::pin(try_stream! {
        while let Some(response) = progress.message().await? {
            let update = match response.update {
                Some(Progress::Stdout(output)) => Update::Stdout(ExecOutput { data: output.data }),
                Some(Progress::Stderr(output)) => Update::Stderr(ExecOutput { data: output.data }),
                Some(Progress::Exec(result)) => {
                    let _unheard = finished.send(());
                    workspace.changed().await?;
                    yield ExecResponse { update: Some(Update::Result(result)) };
                    break;
                }
                Some(Progress::Python(_) | Progress::ToolRequest(_)) | None => continue,
            };
            yield ExecResponse { update: Some(update) };
        }
    }))
}

impl Workspace {
    async fn open(api: &Api, caller: &Caller, session_id: &str) -> Result<Self> {
        Self::of(api, sessions::find(api, &caller.tenant, session_id).await?.key).await
    }

    async fn of(api: &Api, session: SessionKey) -> Result<Self> {
        let sandbox = loop {
            if let Some(sandbox) = request_sandbox(api, &session).await? {
                break sandbox;
            }
        };
        let client =
            timeout(NODE_WAIT, api.runtime.fleet.reach(&sandbox.node)).await.map_err(|_| {
                with_reason(
                    Code::Unavailable,
                    "SANDBOX_UNAVAILABLE",
                    format!("the sandbox service {:?} is not answering", sandbox.node),
                )
            })?;
        Ok(Self { api: api.clone(), session, sandbox_id: sandbox.sandbox_id, client })
    }

    async fn changed(&self) -> Result<()> {
        let change = ChangeWorkspace { sandbox_id: self.sandbox_id.clone() };
        self.api.command(&self.session, Command::ChangeWorkspace(change)).await.map(drop)
    }

    async fn kill_unless(mut self, finished: oneshot::Receiver<()>, execution_id: String) {
        if finished.await.is_err() {
            let cancel = sandbox::CancelExecutionRequest {
                sandbox_id: self.sandbox_id.clone(),
                execution_id,
                ..Default::default()
            };
            drop(self.client.cancel_execution(fleet::request(&self.session.tenant, cancel)).await);
            drop(self.changed().await);
        }
    }
}

/// `None` if the sandbox was released again before it could be used.
async fn request_sandbox(api: &Api, session: &SessionKey) -> Result<Option<SessionSandbox>> {
    let mut submitted =
        api.submit(session, ids::mint(), Command::OpenWorkspace(OpenWorkspace {})).await?;
    let started = submitted.event(|kind| match kind {
        Kind::SandboxReady(_) => Some(Ok(())),
        Kind::SandboxFailed(failed) => {
            Some(Err(with_reason(Code::FailedPrecondition, "SANDBOX_FAILED", failed.error)))
        }
        Kind::SessionClosed(_) => Some(Err(errors::rejected(Rejection::Closed))),
        _ => None,
    });
    started.await??;
    Ok(api.store().summary(&session.id).await?.sandbox)
}
