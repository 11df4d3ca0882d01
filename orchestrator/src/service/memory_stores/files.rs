//! Operations on the files of a memory store.

use berth_api::v1::memory_entry::Entry;
use berth_api::v1::*;

use super::{find, new_id, parse_page};
use crate::clock;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;
use crate::service::idempotency::RequestId;
use crate::service::{Caller, Error, Result, Role, Service};
use crate::store::memory_stores::{FileUpdate, Refusal, Version, rules};

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateMemoryFileRequest,
) -> Result<CreateMemoryFileResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let request_id = RequestId::parse(&request.request_id)?;
    let CreateMemoryFileRequest { path, content, .. } = request;
    check_path(&path)?;
    check_content(&content)?;
    let store = find(service, &tenant, &request.memory_store_id).await?;
    let file_id = new_id("mem", &store.id, &request_id);
    let sha256 = rules::sha256(&content);
    let created = (service.store.memory_stores())
        .create_file(&store, file_id, path.clone(), content, author(&caller), clock::now())
        .await??;
    if created.record.path != path || created.record.sha256 != sha256 {
        return Err(Error::RequestIdReused { part: "path or content" });
    }
    Ok(CreateMemoryFileResponse { memory_file: Some(created.into_file()) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetMemoryFileRequest,
) -> Result<GetMemoryFileResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let id = checks::id("memory_file_id", &request.memory_file_id)?;
    let store = find(service, &tenant, &request.memory_store_id).await?;
    let file = service.store.memory_stores().file(&store, &id).await?;
    let file = file.ok_or_else(|| Refusal::NoFile(id.into()))?;
    Ok(GetMemoryFileResponse { memory_file: Some(file.into_file()) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListMemoryFilesRequest,
) -> Result<ListMemoryFilesResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = parse_page(request.page_size, &request.page_token, request.include_content)?;
    let prefix = parse_prefix(&request.path_prefix)?;
    checks::not_negative("depth", request.depth)?;
    let store = find(service, &tenant, &request.memory_store_id).await?;
    let stores = service.store.memory_stores();

    // Each entry is a path, with its file unless it is a folder.
    let mut entries: Vec<(String, Option<Version>)> = Vec::new();
    for file in stores.files(&store).await? {
        let Some(rest) = file.record.path.strip_prefix(prefix) else { continue };
        let last_level = (request.depth as usize).checked_sub(1);
        entries.push(match last_level.and_then(|level| rest.match_indices('/').nth(level)) {
            Some((slash, _)) => (format!("{prefix}{}", &rest[..=slash]), None),
            None => (file.record.path.clone(), Some(file)),
        });
    }
    entries.dedup_by(|a, b| a.0 == b.0);
    entries.retain(|(path, _)| path.as_str() > page.after_name());
    entries.truncate(page.fetch_count());
    if request.include_content {
        let mut files = Vec::from_iter(entries.iter_mut().filter_map(|(_, file)| file.as_mut()));
        stores.load_content(&store, &mut files).await?;
    }
    let (entries, next_page_token) = page.fill(entries.into_iter().map(|(path, file)| {
        let entry = file.map_or(Entry::Folder(path.clone()), |it| Entry::File(it.into_file()));
        (path, MemoryEntry { entry: Some(entry) })
    }));
    Ok(ListMemoryFilesResponse { entries, next_page_token })
}

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateMemoryFileRequest,
) -> Result<UpdateMemoryFileResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let file_id = checks::id("memory_file_id", &request.memory_file_id)?.into();
    let UpdateMemoryFileRequest { path, content, expected_sha256, .. } = request;
    path.as_deref().map_or(Ok(()), check_path)?;
    content.as_deref().map_or(Ok(()), check_content)?;
    check_sha256(&expected_sha256)?;
    let store = find(service, &tenant, &request.memory_store_id).await?;
    let update = FileUpdate { file_id, path, content, expected_sha256 };
    let stores = service.store.memory_stores();
    let updated = stores.update_file(&store, update, author(&caller), clock::now()).await??;
    Ok(UpdateMemoryFileResponse { memory_file: Some(updated.into_file()) })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteMemoryFileRequest,
) -> Result<DeleteMemoryFileResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let file_id = checks::id("memory_file_id", &request.memory_file_id)?.into();
    check_sha256(&request.expected_sha256)?;
    let store = find(service, &tenant, &request.memory_store_id).await?;
    (service.store.memory_stores())
        .delete_file(&store, file_id, request.expected_sha256, author(&caller), clock::now())
        .await??;
    Ok(DeleteMemoryFileResponse {})
}

fn author(caller: &Caller) -> MemoryActor {
    MemoryActor { api_key_id: caller.key_id().unwrap_or_default().into(), ..Default::default() }
}

fn check_path(path: &str) -> Checked {
    rules::check_path(path).map_err(|problem| invalid("path", problem))
}

fn check_content(content: &str) -> Checked {
    if content.contains('\0') {
        return Err(invalid("content", "contains a NUL; a memory store holds only text"));
    }
    checks::size("content", content.len(), rules::MAX_FILE_BYTES)
}

fn check_sha256(text: &str) -> Checked {
    let is_hex = text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    if !is_hex || ![0, 64].contains(&text.len()) {
        return Err(invalid("expected_sha256", "is not 64 lower-case hexadecimal digits"));
    }
    Ok(())
}

fn parse_prefix(prefix: &str) -> Checked<&str> {
    if matches!(prefix, "" | "/") {
        return Ok("/");
    }
    let folder =
        prefix.strip_suffix('/').ok_or_else(|| invalid("path_prefix", "does not end with '/'"))?;
    rules::check_path(folder).map_err(|problem| invalid("path_prefix", problem))?;
    Ok(prefix)
}
