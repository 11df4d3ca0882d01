//! The calls that take, restore, fork, list, check and delete snapshots.

use berth_api::sandbox::v1 as pb;
use berth_shared::id::ClientId;
use berth_shared::{duration, page};

use super::target::{Tenant, chosen_or_new, lease};
use super::{Api, MAX_LIFETIME, RpcResult};
use crate::sandboxes::Error;
use crate::snapshots::{Root, SaveOptions};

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
