//! Files into and out of a session's sandbox.

use std::error::Error;

use async_stream::try_stream;
use berth_api::sandbox::v1 as sandbox;
use berth_api::v1::{
    DownloadRequest, DownloadResponse, UploadRequest, UploadResponse, UploadedFile,
};
use berth_shared::status::{invalid, with_reason};
use tokio::sync::oneshot;
use tonic::{Code, Status, Streaming};

use super::{Access, Workspace};
use crate::fleet;
use crate::service::access::Caller;
use crate::service::{Api, Result, Updates};

pub async fn upload(
    api: &Api,
    caller: Caller,
    mut pieces: Streaming<UploadRequest>,
) -> Result<UploadResponse> {
    let UploadRequest { session_id, path, archive, data } = pieces
        .message()
        .await?
        .ok_or_else(|| invalid("session_id", "is missing: the upload had no pieces"))?;
    let mut workspace = Workspace::open(api, &caller, &session_id, Access::Write).await?;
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
        uploaded = workspace.client.upload(fleet::request(&caller.tenant, forwarded)) => uploaded.map_err(broke_off),
        Ok(status) = broken => Err(status),
    };
    let sandbox::UploadResponse { size_bytes, files, replaced_paths, replaced_count } =
        match uploaded {
            Ok(uploaded) => uploaded.into_inner(),
            Err(status) => return workspace.close(Vec::new()).await.and(Err(status)),
        };
    let uploaded =
        |sandbox::WrittenFile { path, digest }| UploadedFile { path, digest, ..Default::default() };
    workspace.close(files.into_iter().map(uploaded).collect()).await?;
    Ok(UploadResponse { size_bytes, replaced_paths, replaced_count })
}

/// Explains a lost connection to the sandbox service. Its own answers pass as they are.
fn broke_off(status: Status) -> Status {
    if status.source().is_none() {
        return status;
    }
    let message = "the sandbox service stopped answering during the transfer; \
        each file is either as it was or whole, so copy again once it is back";
    with_reason(Code::Unavailable, "SANDBOX_UNAVAILABLE", message)
}

pub async fn download(
    api: &Api,
    caller: Caller,
    request: DownloadRequest,
) -> Result<Updates<DownloadResponse>> {
    let mut workspace = Workspace::open(api, &caller, &request.session_id, Access::Read).await?;
    let request = sandbox::DownloadRequest {
        sandbox_id: workspace.sandbox_id.clone(),
        path: request.path,
        archive: request.archive,
        blank_unreadable: false,
    };
    let mut pieces = match workspace.client.download(fleet::request(&caller.tenant, request)).await
    {
        Ok(pieces) => pieces.into_inner(),
        Err(status) => return workspace.close(Vec::new()).await.and(Err(broke_off(status))),
    };
    Ok(Box::pin(try_stream! {
        let end = loop {
            match pieces.message().await {
                Ok(Some(piece)) => yield DownloadResponse { data: piece.data, warnings: piece.warnings },
                end => break end,
            }
        };
        workspace.close(Vec::new()).await?;
        end.map_err(broke_off)?;
    }))
}
