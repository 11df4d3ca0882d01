//! The call that compares snapshots.

use std::path::{Component, Path};

use berth_api::sandbox::v1 as pb;
use berth_shared::id::ClientId;
use berth_shared::spec::at_most;
use berth_shared::status::invalid;
use berth_tree::MAX_PATH_BYTES;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::target::Tenant;
use super::{Api, RpcResult, RpcStream};
use crate::sandboxes::Error;
use crate::snapshots::{CompareError, Comparison};

const MAX_PARTS: usize = 1000;
const QUEUED_RESPONSES: usize = 2;

/// The snapshots are pinned before this returns, so the caller may then delete them.
pub async fn compare_snapshots(
    api: &Api,
    tenant: Tenant,
    request: pb::CompareSnapshotsRequest,
) -> RpcResult<RpcStream<pb::CompareSnapshotsResponse>> {
    ClientId::parse("snapshot_id", &request.snapshot_id)?;
    for (field, set) in
        [("original.parts", &request.original), ("previous.parts", &request.previous)]
    {
        let Some(pb::FileSet { parts }) = set else { continue };
        at_most(field, parts.len(), MAX_PARTS, "parts")?;
        for part in parts {
            ClientId::parse(&format!("{field}.snapshot_id"), &part.snapshot_id)?;
        }
    }
    let folder = folder(&request.path)?;
    let sandboxes = api.sandboxes.clone();
    let comparison = Comparison::pin(&sandboxes.parts.store, tenant.0, folder, request).await;
    let comparison = comparison.map_err(Error::from)?;

    // A task does the work, so that its time limit holds even if the caller stops reading.
    let (sender, mut responses) = mpsc::channel(QUEUED_RESPONSES);
    let work = tokio::spawn(async move { comparison.send(&sandboxes.parts.store, sender).await });
    let work = AbortOnDropHandle::new(work);
    Ok(api.until_shutdown(Box::pin(async_stream::try_stream! {
        while let Some(response) = responses.recv().await {
            yield response;
        }
        work.await.map_err(Error::from)?.map_err(status)?;
    })))
}

/// The path within the workspace, which is empty or ends with `/`.
fn folder(path: &str) -> RpcResult<String> {
    at_most("path", path.len(), MAX_PATH_BYTES, "bytes")?;
    let path = Path::new(path);
    let mut folder = String::new();
    for part in path.strip_prefix("/workspace").unwrap_or(path).components() {
        match part {
            Component::Normal(name) => folder += &format!("{}/", name.display()),
            Component::CurDir => {}
            _ => return Err(invalid("path", "must be a folder in /workspace, with no `..`")),
        }
    }
    Ok(folder)
}

fn status(error: CompareError) -> Status {
    match error {
        CompareError::NoFolder(_) => invalid("path", error),
        CompareError::Snapshot(error) => Error::from(error).into(),
    }
}
