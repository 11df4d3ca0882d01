//! Uploading, reading and deleting skills.

use berth_api::v1::*;
use tokio::sync::Semaphore;

use crate::clock;
use crate::service::checks::{self, VersionedId};
use crate::service::error::invalid;
use crate::service::page::Page;
use crate::service::{Caller, Error, Resource, Result, Role, Service};
use crate::skills::{self, Bundle, Contents, Library};

/// Bounds memory: a small zip can unpack to many times its size, and is kept until it is saved.
static UPLOADS: Semaphore = Semaphore::const_new(4);

pub async fn upload(
    service: &Service,
    caller: Caller,
    request: UploadSkillRequest,
) -> Result<UploadSkillResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let permit = UPLOADS.acquire().await;
    // The blocking task holds the permit, since it keeps running if the caller disconnects.
    let unpack = move || (Bundle::from_zip(&request.archive), permit);
    let (bundle, _permit) = tokio::task::spawn_blocking(unpack)
        .await
        .map_err(|error| Error::task_failed(format!("the archive could not be read: {error}")))?;
    let bundle = bundle.map_err(|problem| invalid("archive", problem))?;
    let skill = service.store.skills().save(&tenant, bundle.into(), clock::now()).await?;
    Ok(UploadSkillResponse { skill: Some(skill) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetSkillRequest,
) -> Result<GetSkillResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let wanted = VersionedId::parse("skill_id", &request.skill_id, request.version)?;
    let missing = || Error::version_not_found(Resource::Skill, "skill_id", &wanted);
    let library = Library::new(service.store.skills());
    let skill = library.find(&tenant, wanted.id, wanted.version).await?.ok_or_else(missing)?;
    let Contents { instructions, files } =
        library.contents(&tenant, &skill).await?.ok_or_else(missing)?;
    Ok(GetSkillResponse { skill: Some(skill), instructions, files })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListSkillsRequest,
) -> Result<ListSkillsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::parse(request.page_size, &request.page_token)?;
    let library = Library::new(service.store.skills());
    let found = library.list(&tenant, page.after_name(), page.fetch_count()).await?;
    let (skills, next_page_token) =
        page.fill(found.into_iter().map(|skill| (skill.skill_id.clone(), skill)));
    Ok(ListSkillsResponse { skills, next_page_token })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteSkillRequest,
) -> Result<DeleteSkillResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let name = checks::id("skill_id", &request.skill_id)?;
    if service.store.skills().delete(&tenant, &name).await? {
        Ok(DeleteSkillResponse {})
    } else if skills::built_in(&name).is_some() {
        Err(Error::SkillBuiltIn(name.into()))
    } else {
        Err(Error::not_found(Resource::Skill, "skill_id", name))
    }
}
