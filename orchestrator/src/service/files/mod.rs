//! Operations on files: those that a tenant has stored, and its sessions' outputs. An id says which
//! of the two it names.

mod outputs;
mod upload;

use std::collections::BTreeSet;

use berth_api::v1::*;
use bytes::{Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt, stream};
use uuid::Uuid;

use self::outputs::{OutputId, Outputs};
pub use self::upload::{MAX_FILE_BYTES, upload};
use super::error::invalid;
use super::page::Page;
use super::{Caller, Error, Resource, Result, Role, Service, Updates, checks};
use crate::ids::Tenant;
use crate::store::StoredFile;

const MAX_LISTED_IDS: usize = 100;
/// The most that [`read`] holds in memory.
const MAX_READ_BYTES: i64 = 32 << 20;

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetFileRequest,
) -> Result<GetFileResponse> {
    let tenant = caller.authorize(Role::Read)?;
    checks::id("file_id", &request.file_id)?;
    let file = find_all(service, &tenant, [&request.file_id]).await?.pop();
    Ok(GetFileResponse { file: Some(file.ok_or_else(|| not_found("file_id", &request.file_id))?) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListFilesRequest,
) -> Result<ListFilesResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let ListFilesRequest { page_size, page_token, session_id, file_ids } = request;
    let (files, next_page_token) = if !file_ids.is_empty() {
        if page_size != 0 || !page_token.is_empty() {
            return Err(invalid("file_ids", "cannot be used with a page's size or token").into());
        }
        let mut file_ids = BTreeSet::from_iter(&file_ids);
        checks::count("file_ids", file_ids.len(), MAX_LISTED_IDS)?;
        file_ids.retain(|id| checks::id("file_ids", id).is_ok());
        let mut files = find_all(service, &tenant, file_ids).await?;
        files.retain(|file| session_id.is_empty() || file.session_id == session_id);
        (files, String::new())
    } else if !session_id.is_empty() {
        let page = Page::<String>::parse(page_size, &page_token)?;
        let session = service.find_session(&tenant, &session_id).await?.key;
        let outputs = Outputs::capture(service, session).await?;
        let is_later = |file: &File| file.filename.as_str() > page.after_name();
        let found = outputs.list(is_later, page.fetch_count()).await?;
        page.fill(found.into_iter().map(|file| (file.filename.clone(), file)))
    } else {
        let page = Page::<Uuid>::parse(page_size, &page_token)?;
        let before = page.after.map(|id| id.simple().to_string());
        let found = service.store.files().list(&tenant, before.as_deref(), page.fetch_count());
        page.fill(found.await?.into_iter().map(|it| (it.content_id, it.file)))
    };
    Ok(ListFilesResponse { files, next_page_token })
}

pub async fn download(
    service: &Service,
    caller: Caller,
    request: DownloadFileRequest,
) -> Result<Updates<DownloadFileResponse>> {
    let tenant = caller.authorize(Role::Read)?;
    let (file, content) = open(service, &tenant, "file_id", &request.file_id).await?;
    let first = DownloadFileResponse { file: Some(file), data: Bytes::new() };
    let rest = content.map_ok(|data| DownloadFileResponse { file: None, data });
    Ok(stream::iter([Ok(first)]).chain(rest).boxed())
}

/// A whole file, for a message to carry.
pub async fn read(service: &Service, caller: Caller, file_id: &str) -> Result<(File, Bytes)> {
    let tenant = caller.authorize(Role::Read)?;
    let (file, content) = open(service, &tenant, "file_id", file_id).await?;
    if file.size_bytes > MAX_READ_BYTES {
        let problem = format!(
            "names a file of {} bytes, and the limit in a message is {MAX_READ_BYTES}; add it to the session as a resource",
            file.size_bytes
        );
        return Err(invalid("file_id", problem).into());
    }
    let content: BytesMut = content.try_collect().await?;
    Ok((file, content.freeze()))
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteFileRequest,
) -> Result<DeleteFileResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let file_id = checks::id("file_id", &request.file_id)?;
    if OutputId::parse(&file_id).is_some() {
        let problem = "names a session's output, and deleting one is not supported; delete the session, or have its agent remove the file";
        return Err(invalid("file_id", problem).into());
    }
    if !service.store.files().delete(&tenant, &file_id).await? {
        return Err(not_found("file_id", &file_id));
    }
    Ok(DeleteFileResponse {})
}

/// A file whose content a session can keep. An output is copied, since its own session may change it.
pub(super) async fn stored(
    service: &Service,
    tenant: &Tenant,
    field: &str,
    file_id: &str,
) -> Result<StoredFile> {
    checks::id(field, file_id)?;
    if OutputId::parse(file_id).is_none() {
        let found = service.store.files().find(tenant, file_id).await?;
        return found.ok_or_else(|| not_found(field, file_id));
    }
    let (file, mut content) = open(service, tenant, field, file_id).await?;
    upload::check_size(field, file.size_bytes)?;
    let mut copy = service.store.files().begin(tenant).await?;
    while let Some(data) = content.try_next().await? {
        copy.append(&data).await?;
    }
    Ok(StoredFile { content_id: copy.finish_unnamed().await?, file })
}

async fn open(
    service: &Service,
    tenant: &Tenant,
    field: &str,
    file_id: &str,
) -> Result<(File, Updates<Bytes>)> {
    checks::id(field, file_id)?;
    let missing = || not_found(field, file_id);
    if let Some(output) = OutputId::parse(file_id) {
        let outputs = output.outputs(service, tenant).await?.ok_or_else(missing)?;
        let file = outputs.list(|file| file.file_id == file_id, 1).await?.pop();
        let file = file.ok_or_else(missing)?;
        let content = outputs.read(&file).await?;
        return Ok((file, content));
    }
    let files = service.store.files();
    let StoredFile { content_id, file } = files.find(tenant, file_id).await?.ok_or_else(missing)?;
    let content = files.read(&content_id, file.size_bytes).err_into().boxed();
    Ok((file, content))
}

/// Those that exist, newest first. The ids must have been checked.
async fn find_all(
    service: &Service,
    tenant: &Tenant,
    file_ids: impl IntoIterator<Item = &String>,
) -> Result<Vec<File>> {
    let file_ids = BTreeSet::from_iter(file_ids);
    let (mut files, mut sessions) = (Vec::new(), BTreeSet::new());
    for file_id in &file_ids {
        match OutputId::parse(file_id) {
            Some(output) => drop(sessions.insert(output)),
            None => {
                files.extend(service.store.files().find(tenant, file_id).await?.map(|it| it.file))
            }
        }
    }
    for session in sessions {
        let Some(outputs) = session.outputs(service, tenant).await? else { continue };
        files.extend(outputs.list(|file| file_ids.contains(&file.file_id), file_ids.len()).await?);
    }
    files.sort_by_key(|file| std::cmp::Reverse(file.create_time.map(|it| (it.seconds, it.nanos))));
    Ok(files)
}

fn not_found(field: &str, file_id: &str) -> Error {
    Error::not_found(Resource::File, field, file_id)
}

fn guess_media_type(filename: &str) -> String {
    mime_guess::from_path(filename).first_or_octet_stream().to_string()
}
