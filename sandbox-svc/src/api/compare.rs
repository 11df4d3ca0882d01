//! The call that compares snapshots.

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
const MAX_TOOL_NAMES: usize = 100;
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
    at_most("path", request.path.len(), MAX_PATH_BYTES, "bytes")?;
    at_most("root", request.root.len(), MAX_PATH_BYTES, "bytes")?;
    if !request.root.is_empty() && !request.root.starts_with('/') {
        return Err(invalid("root", "must be an absolute path"));
    }
    at_most("tool_names", request.tool_names.len(), MAX_TOOL_NAMES, "entries")?;
    if request.names_only && request.patch {
        return Err(invalid("names_only", "set either names_only or patch"));
    }
    let sandboxes = api.sandboxes.clone();
    let comparison = Comparison::pin(&sandboxes.parts.store, tenant.0.clone(), request).await;
    let mut comparison = comparison.map_err(status)?;
    if let Some(origin) = comparison.needs_image() {
        comparison.set_image(sandboxes.image_snapshot(&tenant.0, origin.clone()).await?);
    }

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

fn status(error: CompareError) -> Status {
    match error {
        CompareError::NoFolder { .. } | CompareError::NotInWorkdir(_) => invalid("path", error),
        CompareError::Snapshot(error) => Error::from(error).into(),
    }
}
