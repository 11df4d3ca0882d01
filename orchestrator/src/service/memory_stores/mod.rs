//! Operations on memory stores, which are folders of versioned files that sessions mount.
//! [`super::memories`] has the notes that are recalled into a prompt.

pub mod files;
pub(super) mod mounts;
pub mod versions;

use berth_api::v1::*;
use uuid::Uuid;

use super::checks::{self, Checked};
use super::error::invalid;
use super::idempotency::RequestId;
use super::page::Page;
use super::{Caller, Error, ErrorKind, Result, Role, Service};
use crate::clock;
use crate::ids::{self, Tenant};
use crate::store::memory_stores::{Refusal, StoredMemoryStore};

const MAX_NAME_CHARACTERS: usize = 255;
const MAX_DESCRIPTION_CHARACTERS: usize = 1_024;
/// A page that has content is no longer than this, so that it is cheap to hold.
const MAX_PAGE_WITH_CONTENT: usize = 20;

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateMemoryStoreRequest,
) -> Result<CreateMemoryStoreResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let request_id = RequestId::parse(&request.request_id)?;
    let memory_store_id = match checks::optional_id("memory_store_id", &request.memory_store_id)? {
        Some(id) => id.into(),
        None => new_id("memstore", &tenant, &request_id),
    };
    let display_name = if request.display_name.is_empty() {
        memory_store_id.clone()
    } else {
        request.display_name
    };
    let now = Some(clock::now().into());
    let store = MemoryStore {
        memory_store_id,
        display_name,
        description: request.description,
        labels: request.labels,
        create_time: now,
        update_time: now,
        archive_time: None,
    };
    check(&store)?;
    let store = service.store.memory_stores().create(&tenant, store, request_id.or_new()).await??;
    Ok(CreateMemoryStoreResponse { memory_store: Some(store) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetMemoryStoreRequest,
) -> Result<GetMemoryStoreResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let found = find(service, &tenant, &request.memory_store_id).await?;
    Ok(GetMemoryStoreResponse { memory_store: Some(found.store) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListMemoryStoresRequest,
) -> Result<ListMemoryStoresResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::<Uuid>::parse(request.page_size, &request.page_token)?;
    let before = page.after.map(|id| id.simple().to_string());
    let created = checks::time_range(request.create_time);
    let found = (service.store.memory_stores())
        .list(&tenant, request.show_archived, created, before.as_deref(), page.fetch_count())
        .await?;
    let (memory_stores, next_page_token) = page.fill(found.into_iter().map(|it| (it.id, it.store)));
    Ok(ListMemoryStoresResponse { memory_stores, next_page_token })
}

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateMemoryStoreRequest,
) -> Result<UpdateMemoryStoreResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let found = find(service, &tenant, &request.memory_store_id).await?;
    let change = move |store: &mut MemoryStore| -> Result<()> {
        if store.archive_time.is_some() {
            return Err(Refusal::Archived(request.memory_store_id).into());
        }
        let before = store.clone();
        if let Some(display_name) = request.display_name {
            store.display_name = display_name;
        }
        if let Some(description) = request.description {
            store.description = description;
        }
        checks::patch_labels(&mut store.labels, &request.labels, &request.remove_labels)?;
        if *store != before {
            store.update_time = Some(clock::now().into());
        }
        Ok(check(store)?)
    };
    let store = service.store.memory_stores().update(&found, change).await??;
    Ok(UpdateMemoryStoreResponse { memory_store: Some(store) })
}

pub async fn archive(
    service: &Service,
    caller: Caller,
    request: ArchiveMemoryStoreRequest,
) -> Result<ArchiveMemoryStoreResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let found = find(service, &tenant, &request.memory_store_id).await?;
    let change = |store: &mut MemoryStore| {
        if store.archive_time.is_none() {
            store.archive_time = Some(clock::now().into());
            store.update_time = store.archive_time;
        }
        Ok::<_, Error>(())
    };
    let store = service.store.memory_stores().update(&found, change).await??;
    Ok(ArchiveMemoryStoreResponse { memory_store: Some(store) })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteMemoryStoreRequest,
) -> Result<DeleteMemoryStoreResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let found = find(service, &tenant, &request.memory_store_id).await?;
    service.store.memory_stores().delete(&found).await?;
    Ok(DeleteMemoryStoreResponse {})
}

pub(super) fn classify(refusal: &Refusal) -> (ErrorKind, &'static str) {
    use ErrorKind::*;
    match refusal {
        Refusal::NoStore(_) => (NotFound, "MEMORY_STORE_NOT_FOUND"),
        Refusal::NoFile(_) => (NotFound, "MEMORY_FILE_NOT_FOUND"),
        Refusal::NoVersion(_) => (NotFound, "MEMORY_VERSION_NOT_FOUND"),
        Refusal::StoreExists(_) => (AlreadyExists, "MEMORY_STORE_EXISTS"),
        Refusal::PathTaken { .. } => (AlreadyExists, "MEMORY_PATH_TAKEN"),
        Refusal::Changed(_) => (Aborted, "MEMORY_FILE_CHANGED"),
        Refusal::Archived(_) => (FailedPrecondition, "MEMORY_STORE_ARCHIVED"),
        Refusal::Current => (FailedPrecondition, "MEMORY_VERSION_CURRENT"),
        Refusal::TooManyFiles | Refusal::TooManyBytes => (FailedPrecondition, "MEMORY_STORE_FULL"),
    }
}

async fn find(service: &Service, tenant: &Tenant, id: &str) -> Result<StoredMemoryStore> {
    let id = checks::id("memory_store_id", id)?;
    let found = service.store.memory_stores().find(tenant, &id).await?;
    Ok(found.ok_or_else(|| Refusal::NoStore(id.into()))?)
}

/// An id that a retry gets too. A request id is unique within its `scope`.
fn new_id(prefix: &str, scope: &str, request_id: &RequestId) -> String {
    let unique = match request_id.given() {
        Some(id) => blake3::hash(format!("{scope}/{id}").as_bytes()).to_hex()[..32].into(),
        None => ids::generate(),
    };
    format!("{prefix}_{unique}")
}

fn parse_page<Cursor: std::str::FromStr>(
    page_size: i32,
    page_token: &str,
    has_content: bool,
) -> Checked<Page<Cursor>> {
    let mut page = Page::parse(page_size, page_token)?;
    if has_content {
        page.size = page.size.min(MAX_PAGE_WITH_CONTENT);
    }
    Ok(page)
}

fn check(store: &MemoryStore) -> Checked {
    if store.display_name.is_empty() {
        return Err(invalid("display_name", "is empty"));
    }
    checks::line("display_name", &store.display_name, usize::MAX)?;
    check_length("display_name", &store.display_name, MAX_NAME_CHARACTERS)?;
    check_length("description", &store.description, MAX_DESCRIPTION_CHARACTERS)?;
    checks::labels(&store.labels)
}

fn check_length(field: &str, text: &str, max: usize) -> Checked {
    match text.chars().count() {
        length if length > max => {
            Err(invalid(field, format!("has {length} characters, and the limit is {max}")))
        }
        _ => Ok(()),
    }
}
