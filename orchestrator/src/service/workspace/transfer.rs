//! `Upload` and `Download`: files into and out of a session's sandbox. Pieces are forwarded as they
//! arrive, and an upload that breaks off is never taken for a complete one.

use std::error::Error as _;

use async_stream::{stream, try_stream};
use berth_api::sandbox::v1 as sandbox;
use berth_api::v1::{
    DownloadRequest, DownloadResponse, UploadRequest, UploadResponse, UploadedFile,
};
use futures::{Stream, TryStreamExt};
use tokio::sync::oneshot;

use super::hold::{Purpose, Workspace};
use crate::fleet;
use crate::service::error::{SandboxOutage, invalid};
use crate::service::{Caller, Error, Result, Role, Service, Updates};

/// The first piece names the session and the path. Later ones carry only data.
pub async fn upload(
    service: &Service,
    caller: Caller,
    mut pieces: impl Stream<Item = Result<UploadRequest>> + Send + Unpin + 'static,
) -> Result<UploadResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let Some(UploadRequest { session_id, path, archive, data }) = pieces.try_next().await? else {
        return Err(invalid("session_id", "is missing: the upload had no pieces").into());
    };
    let session = service.find_session(&tenant, &session_id).await?.key;
    let mut workspace = Workspace::open(service, session, Purpose::Write).await?;
    let first =
        sandbox::UploadRequest { sandbox_id: workspace.sandbox_id.clone(), path, archive, data };
    let (report_failure, failure) = oneshot::channel();
    let forwarded = forward(first, pieces, report_failure);
    let uploaded = tokio::select! {
        uploaded = workspace.client.upload(fleet::request(&tenant, forwarded)) => uploaded.map_err(transfer_error),
        Ok(error) = failure => Err(error),
    };
    let sandbox::UploadResponse { size_bytes, files, replaced_paths, replaced_count, path } =
        match uploaded {
            Ok(uploaded) => uploaded.into_inner(),
            Err(error) => return workspace.close(Vec::new()).await.and(Err(error)),
        };
    let uploaded =
        |sandbox::WrittenFile { path, digest }| UploadedFile { path, digest, ..Default::default() };
    workspace.close(files.into_iter().map(uploaded).collect()).await?;
    Ok(UploadResponse { size_bytes, replaced_paths, replaced_count, path })
}

/// The pieces for the sandbox service. If the client's stream fails, this reports the error and
/// never ends, since ending would make a partial file look complete.
fn forward(
    first: sandbox::UploadRequest,
    mut rest: impl Stream<Item = Result<UploadRequest>> + Send + Unpin + 'static,
    report_failure: oneshot::Sender<Error>,
) -> impl Stream<Item = sandbox::UploadRequest> + Send + 'static {
    stream! {
        yield first;
        loop {
            match rest.try_next().await {
                Ok(Some(piece)) => yield sandbox::UploadRequest { data: piece.data, ..Default::default() },
                Ok(None) => return,
                Err(error) => break drop(report_failure.send(error)),
            }
        }
        std::future::pending::<()>().await;
    }
}

pub async fn download(
    service: &Service,
    caller: Caller,
    request: DownloadRequest,
) -> Result<Updates<DownloadResponse>> {
    let tenant = caller.authorize(Role::Read)?;
    let session = service.find_session(&tenant, &request.session_id).await?.key;
    let mut workspace = Workspace::open(service, session, Purpose::Read).await?;
    let request = sandbox::DownloadRequest {
        sandbox_id: workspace.sandbox_id.clone(),
        path: request.path,
        archive: request.archive,
        blank_unreadable: false,
    };
    let mut pieces = match workspace.client.download(fleet::request(&tenant, request)).await {
        Ok(pieces) => pieces.into_inner(),
        Err(status) => return workspace.close(Vec::new()).await.and(Err(transfer_error(status))),
    };
    Ok(Box::pin(try_stream! {
        let end = loop {
            match pieces.message().await {
                Ok(Some(piece)) => yield DownloadResponse { data: piece.data, warnings: piece.warnings },
                end => break end,
            }
        };
        workspace.close(Vec::new()).await?;
        end.map_err(transfer_error)?;
    }))
}

/// Tells a lost connection, whose status has a source, from the sandbox service's own refusal.
fn transfer_error(status: tonic::Status) -> Error {
    match status.source() {
        Some(_) => SandboxOutage::Transferring.into(),
        None => Error::Sandbox(status),
    }
}
