//! Uploading, reading and deleting skills.

use berth_api::v1::*;
use berth_shared::id::ClientId;
use berth_shared::page;
use berth_shared::status::{invalid, with_reason};
use tokio::sync::Semaphore;
use tonic::{Code, Status};

use crate::clock;
use crate::service::access::Caller;
use crate::service::{Api, Result, errors, paginate};
use crate::skills::{Bundle, Contents, library};

/// A small zip can unpack to many times its size, and stays in memory until it is saved.
static UPLOADS: Semaphore = Semaphore::const_new(4);

pub async fn upload(
    api: &Api,
    caller: Caller,
    request: UploadSkillRequest,
) -> Result<UploadSkillResponse> {
    let permit = UPLOADS.acquire().await;
    // The permit goes with the work, which goes on if the caller leaves.
    let unpack = move || (Bundle::from_zip(&request.archive), permit);
    let (bundle, _permit) = tokio::task::spawn_blocking(unpack)
        .await
        .map_err(|error| Status::internal(format!("the archive could not be read: {error}")))?;
    let bundle = bundle.map_err(|problem| invalid("archive", problem))?;
    let skill = api.store().save_skill(&caller.tenant, bundle, clock::now()).await?;
    Ok(UploadSkillResponse { skill: Some(skill) })
}

pub async fn get(api: &Api, caller: Caller, request: GetSkillRequest) -> Result<GetSkillResponse> {
    let asked = super::versioned("skill_id", &request.skill_id, request.version)?;
    let missing = || errors::not_found("skill", "skill_id", &asked);
    let skill = library::find(api.store(), &caller.tenant, &request.skill_id, request.version);
    let skill = skill.await?.ok_or_else(missing)?;
    let Contents { instructions, files } =
        library::contents(api.store(), &caller.tenant, &skill).await?.ok_or_else(missing)?;
    Ok(GetSkillResponse { skill: Some(skill), instructions, files })
}

pub async fn list(
    api: &Api,
    caller: Caller,
    request: ListSkillsRequest,
) -> Result<ListSkillsResponse> {
    let size = page::size(request.page_size)?;
    let after = page::cursor::<String>(&request.page_token)?.unwrap_or_default();
    let skills = library::list(api.store(), &caller.tenant, &after, size + 1).await?;
    let (skills, next_page_token) =
        paginate(skills.into_iter().map(|skill| (skill.skill_id.clone(), skill)), size);
    Ok(ListSkillsResponse { skills, next_page_token })
}

pub async fn delete(
    api: &Api,
    caller: Caller,
    request: DeleteSkillRequest,
) -> Result<DeleteSkillResponse> {
    let name = ClientId::parse("skill_id", &request.skill_id)?;
    if api.store().delete_skill(&caller.tenant, &name).await? {
        Ok(DeleteSkillResponse {})
    } else if library::built_in(&name).is_some() {
        let message =
            format!("skill_id: {name} comes with Berth; only an agent that lists it has it");
        Err(with_reason(Code::FailedPrecondition, "SKILL_BUILT_IN", message))
    } else {
        Err(errors::not_found("skill", "skill_id", &name))
    }
}
