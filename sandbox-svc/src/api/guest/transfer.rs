//! Uploads and downloads of files and folders. Both are streamed with back-pressure, so the service
//! buffers little.

use berth_api::sandbox::v1::{
    DownloadRequest, DownloadResponse, UploadRequest, UploadResponse, WrittenFile,
};
use berth_shared::{reason, status};
use berth_wire::message::{
    Call, MAX_REPLACED_PATHS, MAX_STORED_BYTES, MAX_STORED_PATHS, Packed, Stored, Transfer,
};
use futures::stream::BoxStream;
use futures::{Stream, TryStreamExt};
use tonic::{Code, Status};

use super::fields;
use crate::link::Link;

/// This and the next two limits are above what a well-behaved guest sends.
const MAX_WARNINGS: usize = 128;
const MAX_DIGEST_BYTES: usize = 72;
const MAX_WARNING_BYTES: usize = 8 << 10;
/// Small, because a status travels in headers.
const MAX_FAILURE_BYTES: usize = 1024;

/// An upload that does not complete leaves the existing file unchanged.
pub async fn upload(
    link: &Link,
    first: UploadRequest,
    mut rest: impl Stream<Item = Result<UploadRequest, Status>> + Unpin,
) -> Result<UploadResponse, Status> {
    let path = fields::path(link, "path", first.path)?;
    let transfer = Transfer { path: path.clone(), archive: first.archive, ..Default::default() };
    let mut call = link.call(Call::Upload(transfer)).await?;
    let mut next = Some(first.data);
    let mut size_bytes = 0;
    while let Some(data) = next {
        call.send_bytes(&data).await?;
        size_bytes += data.len() as i64;
        next = rest.try_next().await?.map(|piece| piece.data);
    }
    let Stored { paths, digests, replaced_paths, replaced_count } = call.finish().await?;
    let paths = clip(&paths, MAX_STORED_BYTES).split_terminator('\0').take(MAX_STORED_PATHS);
    let mut digests = digests.split('\0').map(|digest| clip(digest, MAX_DIGEST_BYTES));
    let file = |path: &str| WrittenFile {
        path: path.into(),
        digest: digests.next().unwrap_or_default().into(),
    };
    let replaced = clip(&replaced_paths, MAX_STORED_BYTES).split_terminator('\0');
    let replaced_paths = replaced.take(MAX_REPLACED_PATHS).map(Into::into).collect();
    Ok(UploadResponse {
        size_bytes,
        files: paths.map(file).collect(),
        replaced_paths,
        replaced_count,
        path,
    })
}

pub async fn download(
    link: &Link,
    request: DownloadRequest,
) -> Result<BoxStream<'static, Result<DownloadResponse, Status>>, Status> {
    let transfer = Transfer {
        path: fields::path(link, "path", request.path)?,
        archive: request.archive,
        blank_unreadable: request.blank_unreadable,
    };
    let mut call = link.call(Call::Download(transfer)).await?;
    // Wait for the first piece, so that a bad path fails the call rather than the stream.
    let mut next = call.receive_bytes().await?;
    Ok(Box::pin(async_stream::try_stream! {
        while let Some(data) = next.take_if(|data| !data.is_empty()) {
            yield DownloadResponse { data, warnings: Vec::new() };
            next = call.receive_bytes().await?;
        }
        if next.is_some() {
            let Packed { warnings, failure } = call.receive().await?;
            let warnings = warnings.split('\0').take(MAX_WARNINGS);
            let warnings = warnings.map(|line| clip(line, MAX_WARNING_BYTES).into()).collect();
            yield DownloadResponse { warnings, ..Default::default() };
            // End with an error, so that a caller who ignores warnings cannot mistake the copy for
            // a complete one.
            if !failure.is_empty() {
                let message = clip(&failure, MAX_FAILURE_BYTES).to_owned();
                Err(status::with_reason(Code::PermissionDenied, reason::FILES_UNREADABLE, message))?;
            }
        }
    }))
}

fn clip(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}
