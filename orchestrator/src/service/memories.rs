//! Operations on memories and profiles, and the check of an agent's memory settings.

use berth_api::v1::*;

use super::checks::{self, Checked};
use super::error::invalid;
use super::idempotency::RequestId;
use super::page::Page;
use super::{Caller, Error, Resource, Result, Role, Service};
use crate::clock;
use crate::ids::{self, Tenant};
use crate::store::memories::{MAX_TEXT_BYTES, Query, Scope};

const MAX_PROFILE_BYTES: usize = 8 << 10;
const MAX_RECALL: i32 = 50;
/// How many of the best matches a search returns, over all its pages.
const MAX_MATCHES: usize = 1_000;

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateMemoryRequest,
) -> Result<CreateMemoryResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let scope = parse_scope(&tenant, &request.store_id, &request.identity)?;
    let text = parse_text("text", &request.text, MAX_TEXT_BYTES)?;
    let id = match RequestId::parse(&request.request_id)?.given() {
        Some(request_id) => scope.memory_id(["request", request_id]),
        None => ids::generate(),
    };
    let memory = service.store.memories().add(&scope, &id, &text, "", clock::now()).await?;
    let memory = memory.ok_or(Error::MemoryDeleted)?;
    // A retry must have the same text, but once the memory is updated there is nothing to compare.
    if memory.update_time == memory.create_time && memory.text != text {
        return Err(Error::RequestIdReused { part: "text" });
    }
    Ok(CreateMemoryResponse { memory: Some(memory) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListMemoriesRequest,
) -> Result<ListMemoriesResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let scope = parse_scope(&tenant, &request.store_id, &request.identity)?;
    let stored = service.store.memories();
    let (memories, next_page_token) = if request.query.trim().is_empty() {
        let page = Page::parse(request.page_size, &request.page_token)?;
        page.fill(stored.recent(&scope, page.after.unwrap_or(i64::MAX), page.fetch_count()).await?)
    } else {
        let page = Page::parse(request.page_size, &request.page_token)?;
        // Every page comes from the same search, since one with a lower limit may rank differently.
        let matches = stored.search(&scope, &Query::new(&request.query), MAX_MATCHES).await?;
        page.fill((1..=MAX_MATCHES).zip(matches).skip(page.after.unwrap_or(0)))
    };
    Ok(ListMemoriesResponse { memories, next_page_token })
}

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateMemoryRequest,
) -> Result<UpdateMemoryResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let id = checks::id("memory_id", &request.memory_id)?;
    let text = parse_text("text", &request.text, MAX_TEXT_BYTES)?;
    let memory = service.store.memories().update(&tenant, &id, &text, clock::now()).await?;
    let memory = memory.ok_or_else(|| Error::not_found(Resource::Memory, "memory_id", &id))?;
    Ok(UpdateMemoryResponse { memory: Some(memory) })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteMemoryRequest,
) -> Result<DeleteMemoryResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let id = checks::id("memory_id", &request.memory_id)?;
    let existed = service.store.memories().delete(&tenant, &id, clock::now()).await?;
    if !existed {
        return Err(Error::not_found(Resource::Memory, "memory_id", &id));
    }
    Ok(DeleteMemoryResponse {})
}

pub async fn set_profile(
    service: &Service,
    caller: Caller,
    request: SetProfileRequest,
) -> Result<SetProfileResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let Profile { identity, text } = request.profile.unwrap_or_default();
    check_identity("profile.identity", &identity)?;
    let text = parse_text("profile.text", &text, MAX_PROFILE_BYTES)?;
    service.store.memories().set_profile(&tenant, &identity, Some(&text)).await?;
    Ok(SetProfileResponse { profile: Some(Profile { identity, text }) })
}

pub async fn get_profile(
    service: &Service,
    caller: Caller,
    GetProfileRequest { identity }: GetProfileRequest,
) -> Result<GetProfileResponse> {
    let tenant = caller.authorize(Role::Read)?;
    check_identity("identity", &identity)?;
    let text = service.store.memories().profile(&tenant, &identity).await?;
    let text = text.ok_or_else(|| Error::not_found(Resource::Profile, "identity", &identity))?;
    Ok(GetProfileResponse { profile: Some(Profile { identity, text }) })
}

pub async fn delete_profile(
    service: &Service,
    caller: Caller,
    DeleteProfileRequest { identity }: DeleteProfileRequest,
) -> Result<DeleteProfileResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    check_identity("identity", &identity)?;
    let existed = service.store.memories().set_profile(&tenant, &identity, None).await?;
    if !existed {
        return Err(Error::not_found(Resource::Profile, "identity", &identity));
    }
    Ok(DeleteProfileResponse {})
}

pub(super) fn check_agent(agent: &Agent) -> Checked {
    let Some(settings) = &agent.memory else { return Ok(()) };
    checks::optional_id("agent.memory.store_id", &settings.store_id)?;
    checks::within("agent.memory.recall_limit", settings.recall_limit, 0..=MAX_RECALL)?;
    checks::known::<SavePolicy>("agent.memory.save", settings.save).map(drop)
}

fn parse_scope(tenant: &Tenant, store_id: &str, identity: &str) -> Checked<Scope> {
    checks::optional_id("store_id", store_id)?;
    checks::line("identity", identity, checks::MAX_IDENTITY_BYTES)?;
    Ok(Scope::new(tenant, store_id, identity))
}

fn check_identity(field: &str, identity: &str) -> Checked {
    if identity.is_empty() {
        return Err(invalid(field, "is empty; give a session's user_id or correlation_id"));
    }
    checks::line(field, identity, checks::MAX_IDENTITY_BYTES)
}

/// Normalises text that may have come from a file: no surrounding space, and Unix line endings.
fn parse_text(field: &str, text: &str, max_bytes: usize) -> Checked<String> {
    let text = berth_shared::text::without_bom(text).trim().replace("\r\n", "\n");
    if text.is_empty() {
        return Err(invalid(field, "is empty or blank; say what is to be remembered"));
    }
    if text.contains('\0') {
        return Err(invalid(field, "contains a NUL; save it as UTF-8 text"));
    }
    checks::size(field, text.len(), max_bytes)?;
    Ok(text)
}
