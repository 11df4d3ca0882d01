//! The calls that create, describe, park and delete sandboxes, and prepare their images.

use berth_api::sandbox::v1 as pb;
use berth_api::sandbox::v1::prepare_image_response::Update;
use berth_shared::{page, spec};
use futures::StreamExt;
use tokio_stream::wrappers::BroadcastStream;

use super::spec::variables;
use super::target::{Tenant, chosen_or_new, lease};
use super::{Api, RpcResult, RpcStream};
use crate::backend::Progress;
use crate::sandboxes::{Changes, Error};

pub async fn create_sandbox(
    api: &Api,
    tenant: Tenant,
    mut request: pb::CreateSandboxRequest,
) -> RpcResult<pb::CreateSandboxResponse> {
    let key = tenant.sandbox(&chosen_or_new("sandbox_id", &request.sandbox_id)?)?;
    let secrets = variables("secrets", std::mem::take(&mut request.secrets))?;
    let record = api.sandboxes.create_with(&key, api.policy.new_sandbox(request)?, secrets).await?;
    Ok(pb::CreateSandboxResponse { sandbox: Some(record.describe()) })
}

pub async fn get_sandbox(
    api: &Api,
    tenant: Tenant,
    request: pb::GetSandboxRequest,
) -> RpcResult<pb::GetSandboxResponse> {
    let sandbox = api.sandboxes.get(&tenant.sandbox(&request.sandbox_id)?)?;
    Ok(pb::GetSandboxResponse { sandbox: Some(sandbox.record().describe()) })
}

pub async fn list_sandboxes(
    api: &Api,
    tenant: Tenant,
    request: pb::ListSandboxesRequest,
) -> RpcResult<pb::ListSandboxesResponse> {
    let size = page::size(request.page_size)?;
    let after = tenant.key(page::cursor::<String>(&request.page_token)?.unwrap_or_default());
    let mut sandboxes = api.sandboxes.list(&after, &request.labels, size + 1);
    let token = (sandboxes.len() > size).then(|| page::token(&sandboxes[size - 1].sandbox_id));
    sandboxes.truncate(size);
    Ok(pb::ListSandboxesResponse { sandboxes, next_page_token: token.unwrap_or_default() })
}

pub async fn wake_sandbox(
    api: &Api,
    tenant: Tenant,
    request: pb::WakeSandboxRequest,
) -> RpcResult<pb::WakeSandboxResponse> {
    let key = tenant.sandbox(&request.sandbox_id)?;
    let checked = |field, given: Option<pb::Variables>| {
        given.map(|given| variables(field, given.values)).transpose()
    };
    let mut changes = Changes {
        variables: checked("variables.values", request.variables)?,
        secrets: checked("secrets.values", request.secrets)?,
        broker: None,
    };
    if let Some(broker) = request.broker {
        let record = api.sandboxes.get(&key)?.record();
        changes.broker = Some(api.policy.broker(broker, &record.spec.network)?);
    }
    let record = api.sandboxes.wake_with(&key, changes).await?;
    Ok(pb::WakeSandboxResponse { sandbox: Some(record.describe()) })
}

pub async fn park_sandbox(
    api: &Api,
    tenant: Tenant,
    request: pb::ParkSandboxRequest,
) -> RpcResult<pb::ParkSandboxResponse> {
    let key = tenant.sandbox(&request.sandbox_id)?;
    let lease = lease(request.lease.as_ref())?;
    let record = api.sandboxes.park(&key, lease.cloned(), request.quarantine).await?;
    Ok(pb::ParkSandboxResponse { sandbox: Some(record.describe()) })
}

pub async fn delete_sandbox(
    api: &Api,
    tenant: Tenant,
    request: pb::DeleteSandboxRequest,
) -> RpcResult<pb::DeleteSandboxResponse> {
    api.sandboxes.delete(&tenant.sandbox(&request.sandbox_id)?).await?;
    Ok(pb::DeleteSandboxResponse {})
}

pub async fn prepare_image(
    api: &Api,
    tenant: Tenant,
    request: pb::PrepareImageRequest,
) -> RpcResult<RpcStream<pb::PrepareImageResponse>> {
    let image = api.policy.image(&request.image)?;
    let setup = spec::setup(request.setup)?;
    let (job, progress) = api.sandboxes.parts.images.prepare(&tenant.0, &image, &setup)?;
    // This stream ends when the job does. A client that falls behind misses some progress.
    let progress = BroadcastStream::new(progress).filter_map(async |progress| {
        Some(Ok(match progress.ok()? {
            Progress::Step(name) => Update::Step(name.into()),
            Progress::Log(text) => Update::Log(text),
        }))
    });
    let result = async {
        let image_id = job.await.map_err(Error::from)?.as_str().into();
        Ok(Update::Image(pb::PreparedImage { image_id }))
    };
    let updates = progress.chain(futures::stream::once(result));
    let respond =
        |update: RpcResult<Update>| Ok(pb::PrepareImageResponse { update: Some(update?) });
    Ok(api.until_shutdown(updates.map(respond).boxed()))
}
