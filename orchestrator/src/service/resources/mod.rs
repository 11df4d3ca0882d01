//! Operations on a session's resources: its files, and its repositories' own tokens.

mod tokens;

use std::path::{Component, Path};

use berth_api::v1::session_resource::Kind;
use berth_api::v1::*;
use berth_machine::Command;
use berth_machine::features::resources::{
    self, MAX_FILES, OUTPUTS_FOLDER, UPLOADS_FOLDER, file_of, overlap,
};

pub(super) use self::tokens::NewTokens;
pub use self::tokens::set_token;
use super::checks::{self, Checked};
use super::error::invalid;
use super::idempotency::{Fingerprint, RequestId};
use super::{Caller, Error, Resource, Result, Role, Service, files, inbox};
use crate::ids::Tenant;
use crate::secrets::Secrets;
use crate::store::{StoredFile, StoredSession};

const MAX_PATH_BYTES: usize = 512;
const MAX_NAME_BYTES: usize = 255;
/// No checkpoint has what is in these.
const UNSAVED_FOLDERS: [&str; 4] = ["/dev", "/proc", "/sys", "/.berth"];

pub async fn add_file(
    service: &Service,
    caller: Caller,
    request: AddSessionFileRequest,
) -> Result<AddSessionFileResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let request_id = RequestId::parse(&request.request_id)?.scoped("add-file");
    let mount = request.file.ok_or_else(|| invalid("file", "is missing"))?;
    let session = find_owner(service, &tenant, &request.session_id).await?;
    let resource_id = format!("sesrsc_{}", &blake3::hash(request_id.as_bytes()).to_hex()[..32]);
    let path = mount_path("file", &mount)?;

    // A retry needs no file, which may have been deleted since.
    if let Ok(earlier) = find(&session.summary, &resource_id) {
        if earlier.path != path || file_of(&earlier).is_none_or(|it| it.file_id != mount.file_id) {
            return Err(Error::RequestIdReused { part: "file" });
        }
        return Ok(AddSessionFileResponse { resource: Some(earlier) });
    }
    let secrets = service.secrets.for_session(&session.key).await?;
    let file = resolve(service, &tenant, &secrets, "file", &mount).await?;
    service.store.files().keep_for(&session.key.id, &file.content_id).await?;
    let fingerprint = Fingerprint::default().with("file", format!("{}/{path}", mount.file_id));
    let kind = Some(Kind::File(file));
    let resource = SessionResource { resource_id, path, kind, ..Default::default() };
    let command = change(resource.clone(), false);
    let mut submitted =
        inbox::submit_with(service, &session.key, request_id, command, fingerprint, None).await?;
    submitted.accepted().await?;
    let session = service.store.sessions().summary(&session.key.id).await?;
    Ok(AddSessionFileResponse { resource: Some(find(&session, &resource.resource_id)?) })
}

pub async fn remove_file(
    service: &Service,
    caller: Caller,
    request: RemoveSessionFileRequest,
) -> Result<RemoveSessionFileResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let session = find_owner(service, &tenant, &request.session_id).await?;
    let resource = find(&session.summary, &request.resource_id)?;
    if file_of(&resource).is_none() {
        let problem = "names a repository, and removing one is not supported; start a new session";
        return Err(invalid("resource_id", problem).into());
    }
    inbox::send(service, &session.key, change(resource, true)).await?;
    Ok(RemoveSessionFileResponse {})
}

/// A new session's `files`. `created` has its repositories and its environment.
pub(super) async fn initial_files(
    service: &Service,
    tenant: &Tenant,
    secrets: &Secrets,
    mounts: &[FileMount],
    created: &SessionCreated,
) -> Result<Vec<SessionResource>> {
    checks::count("files", mounts.len(), MAX_FILES)?;
    let mut given = Vec::<SessionResource>::new();
    for (index, mount) in mounts.iter().enumerate() {
        let field = format!("files[{index}]");
        let path = mount_path(&field, mount)?;
        if given.iter().any(|it| overlap(&it.path, &path))
            || resources::repositories(created).any(|it| Path::new(&it.path).starts_with(&path))
        {
            let problem = format!("{path:?} is taken by another of the session's resources");
            return Err(invalid(format!("{field}.path"), problem).into());
        }
        let kind = Some(Kind::File(resolve(service, tenant, secrets, &field, mount).await?));
        let resource_id = format!("sesrsc_file_{index}");
        given.push(SessionResource { resource_id, path, kind, ..Default::default() });
    }
    Ok(given)
}

async fn resolve(
    service: &Service,
    tenant: &Tenant,
    secrets: &Secrets,
    field: &str,
    mount: &FileMount,
) -> Result<FileResource> {
    let mut masked = mount.path.clone();
    secrets.mask.text(&mut masked);
    if masked != mount.path {
        return Err(invalid(format!("{field}.path"), "has a secret in it").into());
    }
    let StoredFile { content_id, file: File { file_id, mut filename, size_bytes, .. } } =
        files::stored(service, tenant, &format!("{field}.file_id"), &mount.file_id).await?;
    secrets.mask.text(&mut filename);
    filename.truncate(filename.floor_char_boundary(MAX_NAME_BYTES));
    Ok(FileResource { file_id, filename, size_bytes, content_id })
}

/// Absolute, and in its one spelling.
fn mount_path(field: &str, mount: &FileMount) -> Checked<String> {
    checks::id(&format!("{field}.file_id"), &mount.file_id)?;
    let field = format!("{field}.path");
    checks::line(&field, &mount.path, MAX_PATH_BYTES)?;
    let given = if mount.path.is_empty() { &mount.file_id } else { &mount.path };
    let mut path = String::new();
    for part in Path::new(UPLOADS_FOLDER).join(given).components() {
        match part {
            Component::Normal(name) if name.len() <= MAX_NAME_BYTES => {
                path += &format!("/{}", name.display())
            }
            Component::Normal(_) => {
                return Err(invalid(field, format!("has a name of over {MAX_NAME_BYTES} bytes")));
            }
            Component::ParentDir => return Err(invalid(field, "has `..` in it")),
            _ => {}
        }
    }
    let folders = [UPLOADS_FOLDER, OUTPUTS_FOLDER, "/mnt/memory", "/workspace", "/home/user"];
    if given.ends_with('/') || folders.iter().any(|folder| Path::new(folder).starts_with(&path)) {
        return Err(invalid(field, "names a folder; add the file's name"));
    }
    if UNSAVED_FOLDERS.iter().any(|folder| Path::new(&path).starts_with(folder)) {
        return Err(invalid(field, format!("is not a place for files; use {UPLOADS_FOLDER}")));
    }
    Ok(path)
}

/// A sub-agent has its parent's resources.
async fn find_owner(service: &Service, tenant: &Tenant, session_id: &str) -> Result<StoredSession> {
    let session = service.find_session(tenant, session_id).await?;
    if session.summary.parent_session_id.is_empty() { Ok(session) } else { Err(Error::Subagent) }
}

fn find(session: &Session, resource_id: &str) -> Result<SessionResource> {
    checks::id("resource_id", resource_id)?;
    let found = session.resources.iter().find(|it| it.resource_id == resource_id).cloned();
    found.ok_or_else(|| Error::not_found(Resource::Mount, "resource_id", resource_id))
}

fn change(resource: SessionResource, removed: bool) -> Command {
    Command::ChangeResource(Box::new(ResourceChanged { resource: Some(resource), removed }))
}
