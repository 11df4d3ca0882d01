//! Streamed files and folders. The slower end sets the pace, so the service holds little of either.

use berth_api::sandbox::v1::{DownloadRequest, DownloadResponse, UploadRequest, UploadResponse};
use berth_wire::message::{Call, Transfer};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tonic::Status;

use super::fields;
use crate::link::Link;

/// An upload that does not reach its end leaves the file as it was.
pub async fn upload(
    link: &Link,
    first: UploadRequest,
    mut rest: impl Stream<Item = Result<UploadRequest, Status>> + Unpin,
) -> Result<UploadResponse, Status> {
    let transfer = Transfer { path: fields::path("path", first.path)?, archive: first.archive };
    let mut call = link.call(Call::Upload(transfer)).await?;
    let (mut next, mut size_bytes) = (Some(first.data), 0);
    while let Some(data) = next {
        call.send_bytes(&data).await?;
        size_bytes += data.len() as i64;
        next = rest.try_next().await?.map(|piece| piece.data);
    }
    call.finish::<()>().await?;
    Ok(UploadResponse { size_bytes })
}

pub async fn download(
    link: &Link,
    request: DownloadRequest,
) -> Result<BoxStream<'static, Result<DownloadResponse, Status>>, Status> {
    let transfer = Transfer { path: fields::path("path", request.path)?, archive: request.archive };
    let mut call = link.call(Call::Download(transfer)).await?;
    // Waiting for the first piece makes a bad path fail the call itself.
    let Some(first) = call.receive_bytes().await? else { return Ok(stream::empty().boxed()) };
    let rest = stream::try_unfold(call, async |mut call| {
        Ok(call.receive_bytes().await?.map(|data| (data, call)))
    });
    Ok(stream::iter([Ok(first)]).chain(rest).map_ok(|data| DownloadResponse { data }).boxed())
}
