//! Uploading, reading and deleting skills.

use berth_api::v1::*;
use berth_machine::features::skills::name_of;
use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::sync::Semaphore;

use crate::clock;
use crate::service::checks::{self, VersionedId};
use crate::service::definitions::MAX_DISPLAY_NAME_BYTES;
use crate::service::error::invalid;
use crate::service::page::Page;
use crate::service::{Caller, Error, Resource, Result, Role, Service, Updates};
use crate::skills::{self, Bundle, Contents, Library};
use crate::store::NewSkill;

/// Bounds memory: a small zip can unpack to many times its size, and is kept until it is saved.
static UPLOADS: Semaphore = Semaphore::const_new(4);
/// The same for downloads, while they are repacked.
static DOWNLOADS: Semaphore = Semaphore::const_new(4);
const CHUNK_BYTES: usize = 1 << 20;

/// Whether a skill of this name comes with Berth.
pub fn is_built_in(name: &str) -> bool {
    skills::built_in(name).is_some()
}

pub async fn upload(
    service: &Service,
    caller: Caller,
    request: UploadSkillRequest,
) -> Result<UploadSkillResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let id = checks::optional_id("skill_id", &request.skill_id)?;
    let UploadSkillRequest { archive, files, display_name, .. } = request;
    checks::line("display_name", &display_name, MAX_DISPLAY_NAME_BYTES)?;
    if !archive.is_empty() && !files.is_empty() {
        return Err(invalid("files", "cannot be sent with archive; send one of them").into());
    }
    let field = if files.is_empty() { "archive" } else { "files" };
    let permit = UPLOADS.acquire().await;
    // The blocking task holds the permit, since it keeps running if the caller disconnects.
    let unpack = move || {
        let bundle =
            if files.is_empty() { Bundle::from_zip(&archive) } else { Bundle::from_files(&files) };
        (bundle, permit)
    };
    let (bundle, _permit) = tokio::task::spawn_blocking(unpack)
        .await
        .map_err(|error| Error::task_failed(format!("the archive could not be read: {error}")))?;
    let bundle = bundle.map_err(|problem| invalid(field, problem))?;
    let id = id.map_or_else(|| bundle.name.clone(), Into::into);
    let new = NewSkill { id, display_name, ..bundle.into() };
    let skill = service.store.skills().save(&tenant, new, clock::now()).await?;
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
    let source = checks::known("source", request.source)?;
    let found = library.list(&tenant, page.after_name(), page.fetch_count(), source).await?;
    let (skills, next_page_token) =
        page.fill(found.into_iter().map(|skill| (skill.skill_id.clone(), skill)));
    Ok(ListSkillsResponse { skills, next_page_token })
}

pub async fn list_versions(
    service: &Service,
    caller: Caller,
    request: ListSkillVersionsRequest,
) -> Result<ListSkillVersionsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let id = checks::id("skill_id", &request.skill_id)?;
    let page = Page::parse(request.page_size, &request.page_token)?;
    let saved = service.store.skills();
    let found = match Library::new(saved).find(&tenant, &id, 0).await? {
        None => return Err(Error::not_found(Resource::Skill, "skill_id", id)),
        Some(built_in) if built_in.version == 0 => vec![built_in],
        Some(_) => {
            saved.versions(&tenant, &id, page.after.unwrap_or(i32::MAX), page.fetch_count()).await?
        }
    };
    let (skills, next_page_token) = page.fill(found.into_iter().map(|it| (it.version, it)));
    Ok(ListSkillVersionsResponse { skills, next_page_token })
}

pub async fn download(
    service: &Service,
    caller: Caller,
    request: DownloadSkillRequest,
) -> Result<Updates<DownloadSkillResponse>> {
    let tenant = caller.authorize(Role::Read)?;
    let wanted = VersionedId::parse("skill_id", &request.skill_id, request.version)?;
    let missing = || Error::version_not_found(Resource::Skill, "skill_id", &wanted);
    let library = Library::new(service.store.skills());
    let skill = library.find(&tenant, wanted.id, wanted.version).await?.ok_or_else(missing)?;
    let permit = DOWNLOADS.acquire().await;
    let tar = library.tar(&tenant, &skill).await?.ok_or_else(missing)?;
    let pack = move || (skills::zip(name_of(&skill), &tar), permit);
    let (zip, _) = tokio::task::spawn_blocking(pack).await.map_err(Error::task_failed)?;
    let zip = Bytes::from(zip.map_err(Error::task_failed)?);
    let chunks = Vec::from_iter(zip.chunks(CHUNK_BYTES).map(|chunk| zip.slice_ref(chunk)));
    Ok(stream::iter(chunks).map(|data| Ok(DownloadSkillResponse { data })).boxed())
}

pub async fn delete_version(
    service: &Service,
    caller: Caller,
    request: DeleteSkillVersionRequest,
) -> Result<DeleteSkillVersionResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let wanted = VersionedId::parse("skill_id", &request.skill_id, request.version)?;
    if wanted.version == 0 && is_built_in(wanted.id) {
        return Err(Error::SkillBuiltIn(wanted.id.into()));
    }
    checks::within("version", Some(wanted.version), 1..=i32::MAX)?;
    if !service.store.skills().delete_version(&tenant, wanted.id, wanted.version).await? {
        return Err(Error::version_not_found(Resource::Skill, "skill_id", &wanted));
    }
    Ok(DeleteSkillVersionResponse {})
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
