//! Memories and profiles as resources, and the check of an agent's memory settings.

use berth_api::v1::memory_service_server::{MemoryService, MemoryServiceServer};
use berth_api::v1::*;
use berth_shared::id::ClientId;
use berth_shared::server::Server;
use berth_shared::status::{invalid, with_reason};
use berth_shared::{MAX_MESSAGE_BYTES, page};
use tonic::Code;

use super::routes::service;
use super::{Api, Result, checks, errors, paginate, repeats};
use crate::service::access::Caller;
use crate::store::memories::{MAX_TEXT_BYTES, Query, Scope};
use crate::{clock, ids};

const MAX_PROFILE_BYTES: usize = 8 << 10;
const MAX_RECALL: i32 = 50;
/// How many of the best matches a search's pages hold between them.
const MAX_MATCHES: usize = 1_000;

service!(MemoryService {
    fn create_memory(CreateMemoryRequest) -> CreateMemoryResponse = create;
    fn list_memories(ListMemoriesRequest) -> ListMemoriesResponse = list;
    fn update_memory(UpdateMemoryRequest) -> UpdateMemoryResponse = update;
    fn delete_memory(DeleteMemoryRequest) -> DeleteMemoryResponse = delete;
    fn set_profile(SetProfileRequest) -> SetProfileResponse = set_profile;
    fn get_profile(GetProfileRequest) -> GetProfileResponse = get_profile;
    fn delete_profile(DeleteProfileRequest) -> DeleteProfileResponse = delete_profile;
});

pub fn add_to(api: Api, server: Server) -> Server {
    server.add(MemoryServiceServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

pub fn check_settings(settings: Option<&MemorySettings>) -> Result<()> {
    let Some(settings) = settings else { return Ok(()) };
    ClientId::optional("agent.memory.store_id", &settings.store_id)?;
    checks::within("agent.memory.recall_limit", settings.recall_limit, 0..=MAX_RECALL)?;
    checks::known::<SavePolicy>("agent.memory.save", settings.save).map(drop)
}

async fn create(
    api: &Api,
    caller: Caller,
    request: CreateMemoryRequest,
) -> Result<CreateMemoryResponse> {
    let scope = scope(&caller, &request.store_id, &request.identity)?;
    let text = clean("text", &request.text, MAX_TEXT_BYTES)?;
    let id = match ClientId::optional("request_id", &request.request_id)? {
        Some(request_id) => scope.memory_id(["request", &request_id]),
        None => ids::mint(),
    };
    let memory = api.store().add_memory(&scope, &id, &text, "", clock::now()).await?;
    let memory = memory.ok_or_else(|| {
        let message = "request_id: the memory that this request made has been deleted; use a new id to save it again";
        with_reason(Code::NotFound, "MEMORY_NOT_FOUND", message)
    })?;
    repeats::check_memory(&memory, &text)?;
    Ok(CreateMemoryResponse { memory: Some(memory) })
}

async fn list(
    api: &Api,
    caller: Caller,
    request: ListMemoriesRequest,
) -> Result<ListMemoriesResponse> {
    let scope = scope(&caller, &request.store_id, &request.identity)?;
    let size = page::size(request.page_size)?;
    let (memories, next_page_token) = if request.query.trim().is_empty() {
        let before = page::cursor(&request.page_token)?.unwrap_or(i64::MAX);
        paginate(api.store().recent_memories(&scope, before, size + 1).await?, size)
    } else {
        let (seen, query) =
            (page::cursor(&request.page_token)?.unwrap_or(0), Query::new(&request.query));
        // Every page is cut from the same search, since a shorter one may rank differently.
        let matches = api.store().search_memories(&scope, &query, MAX_MATCHES).await?;
        paginate((1..=MAX_MATCHES).zip(matches).skip(seen), size)
    };
    Ok(ListMemoriesResponse { memories, next_page_token })
}

async fn update(
    api: &Api,
    caller: Caller,
    request: UpdateMemoryRequest,
) -> Result<UpdateMemoryResponse> {
    let id = ClientId::parse("memory_id", &request.memory_id)?;
    let text = clean("text", &request.text, MAX_TEXT_BYTES)?;
    let memory = api.store().update_memory(&caller.tenant, &id, &text, clock::now()).await?;
    let memory = memory.ok_or_else(|| errors::not_found("memory", "memory_id", &id))?;
    Ok(UpdateMemoryResponse { memory: Some(memory) })
}

async fn delete(
    api: &Api,
    caller: Caller,
    request: DeleteMemoryRequest,
) -> Result<DeleteMemoryResponse> {
    let id = ClientId::parse("memory_id", &request.memory_id)?;
    let existed = api.store().delete_memory(&caller.tenant, &id, clock::now()).await?;
    existed
        .then_some(DeleteMemoryResponse {})
        .ok_or_else(|| errors::not_found("memory", "memory_id", &id))
}

async fn set_profile(
    api: &Api,
    caller: Caller,
    request: SetProfileRequest,
) -> Result<SetProfileResponse> {
    let Profile { identity, text } = request.profile.unwrap_or_default();
    check_named("profile.identity", &identity)?;
    let text = clean("profile.text", &text, MAX_PROFILE_BYTES)?;
    api.store().set_profile(&caller.tenant, &identity, Some(&text)).await?;
    Ok(SetProfileResponse { profile: Some(Profile { identity, text }) })
}

async fn get_profile(
    api: &Api,
    caller: Caller,
    GetProfileRequest { identity }: GetProfileRequest,
) -> Result<GetProfileResponse> {
    check_named("identity", &identity)?;
    let text = api.store().profile(&caller.tenant, &identity).await?;
    let text = text.ok_or_else(|| errors::not_found("profile", "identity", &identity))?;
    Ok(GetProfileResponse { profile: Some(Profile { identity, text }) })
}

async fn delete_profile(
    api: &Api,
    caller: Caller,
    DeleteProfileRequest { identity }: DeleteProfileRequest,
) -> Result<DeleteProfileResponse> {
    check_named("identity", &identity)?;
    let existed = api.store().set_profile(&caller.tenant, &identity, None).await?;
    existed
        .then_some(DeleteProfileResponse {})
        .ok_or_else(|| errors::not_found("profile", "identity", &identity))
}

fn scope(caller: &Caller, store_id: &str, identity: &str) -> Result<Scope> {
    ClientId::optional("store_id", store_id)?;
    checks::line("identity", identity, checks::MAX_IDENTITY_BYTES)?;
    Ok(Scope::new(&caller.tenant, store_id, identity))
}

fn check_named(field: &str, identity: &str) -> Result<()> {
    if identity.is_empty() {
        return Err(invalid(field, "is empty; give a session's user_id or correlation_id"));
    }
    checks::line(field, identity, checks::MAX_IDENTITY_BYTES)
}

/// The text without what an editor adds to a file.
fn clean(field: &str, text: &str, max_bytes: usize) -> Result<String> {
    let text = text.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n");
    if text.is_empty() {
        return Err(invalid(field, "is empty or blank; say what is to be remembered"));
    }
    if text.contains('\0') {
        return Err(invalid(field, "contains a NUL; save it as UTF-8 text"));
    }
    checks::size(field, text.len(), max_bytes)?;
    Ok(text)
}
