//! The calls that take, restore, fork, list, check and delete snapshots.

use berth_api::sandbox::v1 as pb;
use berth_shared::id::ClientId;
use berth_shared::spec::at_most;
use berth_shared::status::invalid;
use berth_shared::{duration, page};
use berth_tree::MAX_PATH_BYTES;

use super::target::{Tenant, chosen_or_new, lease};
use super::{Api, MAX_LIFETIME, RpcResult};
use crate::sandboxes::Error;
use crate::snapshots::{Composition, Root, SaveOptions};

const MAX_COMPOSED_FILES: usize = 100_000;

pub async fn snapshot_sandbox(
    api: &Api,
    tenant: Tenant,
    request: pb::SnapshotSandboxRequest,
) -> RpcResult<pb::SnapshotSandboxResponse> {
    let key = tenant.sandbox(&request.sandbox_id)?;
    let id = chosen_or_new("snapshot_id", &request.snapshot_id)?;
    let lifetime = duration::positive("lifetime", request.lifetime, MAX_LIFETIME)?;
    let unless_same_as =
        ClientId::optional("unless_same_as", &request.unless_same_as)?.map(Into::into);
    let options = SaveOptions { lifetime, unless_same_as, verify: request.verify };
    let root = api.sandboxes.snapshot(&key, id.into(), options).await?;
    Ok(pb::SnapshotSandboxResponse { snapshot: Some(root.snapshot) })
}

pub async fn restore_sandbox(
    api: &Api,
    tenant: Tenant,
    request: pb::RestoreSandboxRequest,
) -> RpcResult<pb::RestoreSandboxResponse> {
    let key = tenant.sandbox(&request.sandbox_id)?;
    let lease = lease(request.lease.as_ref())?;
    let id = ClientId::parse("snapshot_id", &request.snapshot_id)?;
    let record = api.sandboxes.restore(&key, id.into(), lease.cloned()).await?;
    Ok(pb::RestoreSandboxResponse { sandbox: Some(record.describe()) })
}

pub async fn fork_sandbox(
    api: &Api,
    tenant: Tenant,
    request: pb::ForkSandboxRequest,
) -> RpcResult<pb::ForkSandboxResponse> {
    let source = tenant.sandbox(&request.sandbox_id)?;
    let copy = tenant.key(chosen_or_new("new_sandbox_id", &request.new_sandbox_id)?);
    let record = api.sandboxes.fork(&source, &copy).await?;
    Ok(pb::ForkSandboxResponse { sandbox: Some(record.describe()) })
}

pub async fn compose_snapshot(
    api: &Api,
    tenant: Tenant,
    request: pb::ComposeSnapshotRequest,
) -> RpcResult<pb::ComposeSnapshotResponse> {
    let base = ClientId::optional("base_snapshot_id", &request.base_snapshot_id)?;
    let source = ClientId::optional("source_snapshot_id", &request.source_snapshot_id)?;
    if base.is_none() && source.is_none() {
        return Err(invalid("base_snapshot_id", "set it, or source_snapshot_id, or both"));
    }
    at_most("files", request.files.len(), MAX_COMPOSED_FILES, "entries")?;
    for (index, file) in request.files.iter().enumerate() {
        let field = format!("files[{index}].path");
        at_most(&field, file.path.len(), MAX_PATH_BYTES, "bytes")?;
        if file.path.is_empty() || file.path.contains('\0') {
            return Err(invalid(field, "it is empty or contains a NUL"));
        }
    }
    let composition = Composition {
        snapshot: tenant.key(chosen_or_new("snapshot_id", &request.snapshot_id)?),
        base: base.map(Into::into),
        source: source.map(Into::into),
        files: request.files,
        keep_workdir: request.keep_workdir,
        lifetime: duration::positive("lifetime", request.lifetime, MAX_LIFETIME)?,
    };
    // A task does the work, so that a caller who disconnects cannot interrupt the commit.
    let sandboxes = api.sandboxes.clone();
    let composed = tokio::spawn(async move { sandboxes.parts.store.compose(&composition).await });
    let (root, skipped) = composed.await.map_err(Error::from)?.map_err(Error::from)?;
    Ok(pb::ComposeSnapshotResponse { snapshot: Some(root.snapshot), skipped })
}

pub async fn list_snapshots(
    api: &Api,
    tenant: Tenant,
    request: pb::ListSnapshotsRequest,
) -> RpcResult<pb::ListSnapshotsResponse> {
    let size = page::size(request.page_size)?;
    let after = tenant.key(page::cursor::<String>(&request.page_token)?.unwrap_or_default());
    let (roots, last) = api.sandboxes.parts.store.list(&after, size).await.map_err(Error::from)?;
    let is_wanted = |root: &Root| {
        request.labels.iter().all(|(name, value)| root.labels.get(name) == Some(value))
    };
    Ok(pb::ListSnapshotsResponse {
        snapshots: roots.into_iter().filter(is_wanted).map(|root| root.snapshot).collect(),
        next_page_token: last.map(page::token).unwrap_or_default(),
    })
}

pub async fn check_snapshot(
    api: &Api,
    tenant: Tenant,
    request: pb::CheckSnapshotRequest,
) -> RpcResult<pb::CheckSnapshotResponse> {
    let key = tenant.key(ClientId::parse("snapshot_id", &request.snapshot_id)?);
    let root = api.sandboxes.parts.store.check(&key).await.map_err(Error::from)?;
    Ok(pb::CheckSnapshotResponse { snapshot: Some(root.snapshot) })
}

pub async fn delete_snapshot(
    api: &Api,
    tenant: Tenant,
    request: pb::DeleteSnapshotRequest,
) -> RpcResult<pb::DeleteSnapshotResponse> {
    let key = tenant.key(ClientId::parse("snapshot_id", &request.snapshot_id)?);
    api.sandboxes.parts.store.delete(&key).await.map_err(Error::from)?;
    Ok(pb::DeleteSnapshotResponse {})
}
