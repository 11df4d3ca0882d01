//! The calls about the node as a whole. They are for the operator, and ignore the tenant.

use std::time::Duration;

use berth_api::sandbox::v1 as pb;
use tokio::time::timeout;

use super::target::Tenant;
use super::{Api, RpcResult};

/// Keeps a hung backend or snapshot store from making the service itself look dead.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn get_node(
    api: &Api,
    _: Tenant,
    _: pb::GetNodeRequest,
) -> RpcResult<pb::GetNodeResponse> {
    Ok(pb::GetNodeResponse { node: Some(describe(api).await) })
}

pub async fn drain_node(
    api: &Api,
    _: Tenant,
    request: pb::DrainNodeRequest,
) -> RpcResult<pb::DrainNodeResponse> {
    api.sandboxes.set_draining(!request.cancel).await?;
    Ok(pb::DrainNodeResponse { node: Some(describe(api).await) })
}

async fn describe(api: &Api) -> pb::Node {
    let parts = &api.sandboxes.parts;
    let (checked, _) = tokio::join!(
        timeout(PROBE_TIMEOUT, parts.backend.check()),
        timeout(PROBE_TIMEOUT, parts.store.id()),
    );
    // A backend that is only slow is not reported as failing.
    let engine_error = checked.ok().and_then(Result::err).map(|error| error.to_string());
    pb::Node { engine_error: engine_error.unwrap_or_default(), ..api.sandboxes.node() }
}
