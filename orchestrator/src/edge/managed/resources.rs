//! `/v1/sessions/{id}/resources`, and the `resources` of a session.

use axum::Json;
use axum::routing::get;
use berth_api::v1::session_resource::Kind;
use berth_api::v1::{
    AddSessionFileRequest, CreateSessionRequest, FileMount, GetSessionRequest,
    RemoveSessionFileRequest, Repository, RepositoryToken, Session, SessionResource,
    SetRepositoryTokenRequest,
};
use berth_shared::page;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Call, Path, Query, RequestId};
use super::memory_stores::resource as memory_store;
use super::{ApiError, Reply, Result, Routes, fields, list, values};
use crate::service::{resources, sessions};

const WORKSPACE: &str = "/workspace";

pub fn routes() -> Routes {
    Routes::new()
        .route("/sessions/{id}/resources", get(list).post(add))
        .route("/sessions/{id}/resources/{resource_id}", get(retrieve).post(update).delete(delete))
}

/// One of the `resources` of a new session or a deployment.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Params {
    File {
        file_id: String,
        mount_path: Option<String>,
    },
    GithubRepository {
        url: String,
        authorization_token: Option<String>,
        checkout: Option<Checkout>,
        mount_path: Option<String>,
    },
    MemoryStore(memory_store::Params),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Checkout {
    Branch { name: String },
    Commit { sha: String },
}

/// Adds the resources to a request. It also has the agent told of its outputs folder, as every
/// session of this API is.
pub async fn add_to(
    _call: &Call,
    resources: Vec<Params>,
    request: &mut CreateSessionRequest,
) -> Result<()> {
    request.use_outputs_folder = true;
    for (index, resource) in resources.into_iter().enumerate() {
        let field = |name| format!("resources[{index}].{name}");
        match resource {
            Params::MemoryStore(params) => request.memory_stores.push(params.into()),
            Params::File { file_id, mount_path } => {
                request.files.push(FileMount { file_id, path: mount_path.unwrap_or_default() })
            }
            Params::GithubRepository { url, authorization_token, checkout, mount_path } => {
                let path = folder(&field("mount_path"), &url, mount_path)?;
                let r#ref = git_ref(&field("checkout"), checkout)?;
                if let Some(token) = authorization_token.filter(|token| !token.is_empty()) {
                    let repository_index = request.repositories.len() as i32;
                    request.repository_tokens.push(RepositoryToken { repository_index, token });
                }
                request.repositories.push(Repository { url, r#ref, path, ..Default::default() });
            }
        }
    }
    Ok(())
}

/// This API's names for the fields that [`add_to`] sets, for [`fields::rename`].
pub fn field_names(resources: &[Params]) -> Vec<(String, String)> {
    let (mut names, mut files, mut repositories, mut tokens) = (Vec::new(), 0.., 0.., 0..);
    for (index, resource) in resources.iter().enumerate() {
        let mut name = |list: &str, at: Option<usize>, pairs: &[(&str, &str)]| {
            let at = at.unwrap_or_default();
            names.extend(pairs.iter().map(|(ours, theirs)| {
                (format!("{list}[{at}].{ours}"), format!("resources[{index}].{theirs}"))
            }));
        };
        if let Params::File { .. } = resource {
            name("files", files.next(), &[("path", "mount_path"), ("", "")]);
        }
        if let Params::GithubRepository { authorization_token, .. } = resource {
            let pairs = [("path", "mount_path"), ("ref", "checkout"), ("", "")];
            name("repositories", repositories.next(), &pairs);
            if authorization_token.as_ref().is_some_and(|token| !token.is_empty()) {
                name("repository_tokens", tokens.next(), &[("token", "authorization_token")]);
            }
        }
    }
    names
}

/// A repository's folder within the work folder.
fn folder(field: &str, url: &str, mount_path: Option<String>) -> Result<String> {
    let Some(mount_path) = mount_path else {
        let url = url.trim_end_matches('/').trim_end_matches(".git").trim_end_matches('/');
        return Ok(url.rsplit('/').next().unwrap_or_default().into());
    };
    match std::path::Path::new(&mount_path).strip_prefix(WORKSPACE) {
        // An empty path would mean the default.
        Ok(inside) if inside.as_os_str().is_empty() => Ok(".".into()),
        Ok(inside) => Ok(inside.display().to_string()),
        Err(_) => Err(ApiError::unsupported(format!("{field}: a repository outside {WORKSPACE}"))),
    }
}

fn git_ref(field: &str, checkout: Option<Checkout>) -> Result<String> {
    match checkout {
        None => Ok(String::new()),
        Some(Checkout::Branch { name }) if name.is_empty() => {
            Err(ApiError::invalid(format!("{field}.name"), "is empty"))
        }
        Some(Checkout::Commit { sha }) if !is_commit(&sha) => {
            Err(ApiError::invalid(format!("{field}.sha"), "is not a full commit hash"))
        }
        Some(Checkout::Branch { name: git_ref } | Checkout::Commit { sha: git_ref }) => Ok(git_ref),
    }
}

fn is_commit(git_ref: &str) -> bool {
    [40, 64].contains(&git_ref.len()) && git_ref.bytes().all(|it| it.is_ascii_hexdigit())
}

fn render_checkout(git_ref: &str) -> Value {
    match git_ref {
        "" => Value::Null,
        sha if is_commit(sha) => json!({ "type": "commit", "sha": sha }),
        name => json!({ "type": "branch", "name": name }),
    }
}

pub fn render(session: &Session) -> Vec<Value> {
    let stores = session.memory_stores.iter().map(memory_store::render);
    session.resources.iter().map(render_one).chain(stores).collect()
}

/// The resources of a request that is stored, such as a deployment's. Tokens are never shown.
pub fn render_request(request: &CreateSessionRequest) -> Vec<Value> {
    let repositories = request.repository.iter().chain(&request.repositories).map(|it| {
        json!({
            "type": "github_repository",
            "url": it.url,
            "checkout": render_checkout(&it.r#ref),
            "mount_path": match it.path.as_str() {
                "" => None,
                "." => Some(WORKSPACE.into()),
                path => Some(format!("{WORKSPACE}/{path}")),
            },
        })
    });
    let files = request.files.iter().map(|it| {
        json!({ "type": "file", "file_id": it.file_id, "mount_path": values::non_empty(&it.path) })
    });
    let stores = request.memory_stores.iter().map(memory_store::render_request);
    repositories.chain(files).chain(stores).collect()
}

fn render_one(resource: &SessionResource) -> Value {
    let mut value = match &resource.kind {
        Some(Kind::File(file)) => json!({ "type": "file", "file_id": file.file_id }),
        Some(Kind::Repository(it)) => {
            json!({ "type": "github_repository", "url": it.url, "checkout": render_checkout(&it.r#ref) })
        }
        None => json!({}),
    };
    value["id"] = json!(resource.resource_id);
    value["mount_path"] = json!(resource.path);
    value["created_at"] = values::time(resource.create_time);
    value["updated_at"] = values::time(resource.update_time);
    value
}

async fn all(call: &Call, session_id: String) -> Result<Vec<Value>> {
    let found =
        call.run(sessions::get, GetSessionRequest { session_id, ..Default::default() }).await?;
    Ok(render(&found.session.unwrap_or_default()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListQuery {
    limit: Option<usize>,
    page: Option<String>,
}

/// A page's token is the id of its first resource, or its position if that has been removed.
async fn list(call: Call, Path(id): Path<String>, Query(query): Query<ListQuery>) -> Reply {
    let limit = query.limit.unwrap_or(page::MAX_SIZE);
    if !(1..=page::MAX_SIZE).contains(&limit) {
        return Err(ApiError::invalid("limit", format!("is {limit}; use 1 to {}", page::MAX_SIZE)));
    }
    let cursor: Option<String> = page::cursor(&query.page.unwrap_or_default())?;
    let (position, first_id) =
        cursor.as_deref().and_then(|it| it.split_once('/')).unwrap_or(("0", ""));
    let all = all(&call, id).await?;
    let start = all.iter().position(|it| it["id"] == first_id).or(position.parse().ok());
    let start = start.unwrap_or_default().min(all.len());
    let next = all.get(start + limit).map(|next| {
        page::token(format!("{}/{}", start + limit, next["id"].as_str().unwrap_or_default()))
    });
    Ok(list::page(all.into_iter().skip(start).take(limit), next.unwrap_or_default()))
}

async fn retrieve(call: Call, Path((id, resource_id)): Path<(String, String)>) -> Reply {
    let found = all(&call, id).await?.into_iter().find(|it| it["id"] == *resource_id);
    let missing = || ApiError::not_found(format!("there is no resource {resource_id:?}"));
    found.map(Json).ok_or_else(missing)
}

async fn add(
    call: Call,
    Path(session_id): Path<String>,
    RequestId(request_id): RequestId,
    Body(params): Body<Params>,
) -> Reply {
    let Params::File { file_id, mount_path } = params else {
        return Err(ApiError::invalid("type", "must be `file`: others are given only at creation"));
    };
    let file = Some(FileMount { file_id, path: mount_path.unwrap_or_default() });
    let request = AddSessionFileRequest { session_id, file, request_id };
    let added = resources::add_file(&call.service, call.caller, request).await;
    let names = [("file.path", "mount_path"), ("file.", "")];
    let added = added.map_err(|error| fields::rename(error, &names))?;
    Ok(Json(render_one(&added.resource.unwrap_or_default())))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Update {
    authorization_token: String,
}

async fn update(
    call: Call,
    Path((session_id, resource_id)): Path<(String, String)>,
    Body(Update { authorization_token: token }): Body<Update>,
) -> Reply {
    let request = SetRepositoryTokenRequest { session_id, resource_id, token };
    let updated = resources::set_token(&call.service, call.caller, request).await;
    let names = [("token", "authorization_token")];
    let updated = updated.map_err(|error| fields::rename(error, &names))?;
    Ok(Json(render_one(&updated.resource.unwrap_or_default())))
}

async fn delete(call: Call, Path((session_id, id)): Path<(String, String)>) -> Reply {
    let request = RemoveSessionFileRequest { session_id, resource_id: id.clone() };
    call.run(resources::remove_file, request).await?;
    Ok(Json(json!({ "type": "session_resource_deleted", "id": id, "session_resource_id": id })))
}
