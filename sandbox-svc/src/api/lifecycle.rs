//! The calls that create, describe, park and delete sandboxes, and prepare their images.

use berth_api::sandbox::v1 as pb;
use berth_api::sandbox::v1::prepare_image_response::Update;
use berth_shared::{page, spec};
use futures::StreamExt;
use tokio_stream::wrappers::BroadcastStream;

use super::spec::variables;
use super::target::{Tenant, chosen_or_minted, lease};
use super::{Answer, Answers, Api};
use crate::error::Error;

pub async fn create_sandbox(
    api: &Api,
    tenant: Tenant,
    mut request: pb::CreateSandboxRequest,
) -> Answer<pb::CreateSandboxResponse> {
    let key = tenant.sandbox(&chosen_or_minted("sandbox_id", &request.sandbox_id)?)?;
    let secrets = variables("secrets", std::mem::take(&mut request.secrets))?;
    let record = api.sandboxes.create_with(&key, api.policy.new_sandbox(request)?, secrets).await?;
    Ok(pb::CreateSandboxResponse { sandbox: Some(record.describe()) })
}

pub async fn get_sandbox(
    api: &Api,
    tenant: Tenant,
    request: pb::GetSandboxRequest,
) -> Answer<pb::GetSandboxResponse> {
    let sandbox = api.sandboxes.get(&tenant.sandbox(&request.sandbox_id)?)?;
    Ok(pb::GetSandboxResponse { sandbox: Some(sandbox.record().describe()) })
}

pub async fn list_sandboxes(
    api: &Api,
    tenant: Tenant,
    request: pb::ListSandboxesRequest,
) -> Answer<pb::ListSandboxesResponse> {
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
) -> Answer<pb::WakeSandboxResponse> {
    let key = tenant.sandbox(&request.sandbox_id)?;
    let checked = |field, given: Option<pb::Variables>| {
        given.map(|given| variables(field, given.values)).transpose()
    };
    let plain = checked("variables.values", request.variables)?;
    let secrets = checked("secrets.values", request.secrets)?;
    let record = api.sandboxes.wake_with(&key, plain, secrets).await?;
    Ok(pb::WakeSandboxResponse { sandbox: Some(record.describe()) })
}

pub async fn park_sandbox(
    api: &Api,
    tenant: Tenant,
    request: pb::ParkSandboxRequest,
) -> Answer<pb::ParkSandboxResponse> {
    let (key, lease) = (tenant.sandbox(&request.sandbox_id)?, lease(request.lease.as_ref())?);
    let record = api.sandboxes.park(&key, lease.cloned(), request.quarantine).await?;
    Ok(pb::ParkSandboxResponse { sandbox: Some(record.describe()) })
}

pub async fn delete_sandbox(
    api: &Api,
    tenant: Tenant,
    request: pb::DeleteSandboxRequest,
) -> Answer<pb::DeleteSandboxResponse> {
    api.sandboxes.delete(&tenant.sandbox(&request.sandbox_id)?).await?;
    Ok(pb::DeleteSandboxResponse {})
}

pub async fn prepare_image(
    api: &Api,
    tenant: Tenant,
    request: pb::PrepareImageRequest,
) -> Answer<Answers<pb::PrepareImageResponse>> {
    let (image, setup) = (api.policy.image(&request.image)?, spec::setup(request.setup)?);
    let job = api.sandboxes.parts.images.prepare(&tenant.0, &image, &setup);
    let (outcome, progress) = job.map_err(Error::from)?;
    // The progress ends when the job does.
    let progress = BroadcastStream::new(progress).filter_map(async |update| update.ok().map(Ok));
    let result = async {
        Ok(Update::Image(pb::PreparedImage { image_id: outcome.await.map_err(Error::from)? }))
    };
    let updates = progress.chain(futures::stream::once(result));
    let respond = |update: Answer<Update>| Ok(pb::PrepareImageResponse { update: Some(update?) });
    Ok(api.until_shutdown(updates.map(respond).boxed()))
}
