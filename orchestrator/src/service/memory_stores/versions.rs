//! Operations on the history of a memory store.

use berth_api::v1::*;

use super::{find, parse_page};
use crate::clock;
use crate::service::{Caller, Result, Role, Service, checks};
use crate::store::memory_stores::{Refusal, VersionFilter};

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetMemoryVersionRequest,
) -> Result<GetMemoryVersionResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let id = checks::id("memory_version_id", &request.memory_version_id)?;
    let store = find(service, &tenant, &request.memory_store_id).await?;
    let version = service.store.memory_stores().version(&store, &id).await?;
    let version = version.ok_or_else(|| Refusal::NoVersion(id.into()))?;
    Ok(GetMemoryVersionResponse { memory_version: Some(version.record) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListMemoryVersionsRequest,
) -> Result<ListMemoryVersionsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = parse_page(request.page_size, &request.page_token, request.include_content)?;
    let author = request.author.unwrap_or_default();
    checks::optional_id("memory_file_id", &request.memory_file_id)?;
    checks::optional_id("author.session_id", &author.session_id)?;
    checks::optional_id("author.api_key_id", &author.api_key_id)?;
    let filter = VersionFilter {
        file_id: request.memory_file_id,
        operation: checks::known("operation", request.operation)?,
        author,
        created: checks::time_range(request.create_time),
        before: page.after.unwrap_or(i64::MAX),
    };
    let store = find(service, &tenant, &request.memory_store_id).await?;
    let stores = service.store.memory_stores();
    let mut found = stores.history(&store, filter, page.fetch_count()).await?;
    if request.include_content {
        stores.load_content(&store, &mut Vec::from_iter(&mut found)).await?;
    }
    let (memory_versions, next_page_token) =
        page.fill(found.into_iter().map(|it| (it.position, it.record)));
    Ok(ListMemoryVersionsResponse { memory_versions, next_page_token })
}

pub async fn redact(
    service: &Service,
    caller: Caller,
    request: RedactMemoryVersionRequest,
) -> Result<RedactMemoryVersionResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let id = checks::id("memory_version_id", &request.memory_version_id)?.into();
    let store = find(service, &tenant, &request.memory_store_id).await?;
    let key_id = caller.key_id().unwrap_or_default().into();
    let version = service.store.memory_stores().redact(&store, id, key_id, clock::now()).await??;
    Ok(RedactMemoryVersionResponse { memory_version: Some(version.record) })
}
