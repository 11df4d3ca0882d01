//! `/v1/files`: stored files, and sessions' outputs.

mod form;

use axum::extract::{DefaultBodyLimit, Request};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, body};
use berth_api::v1::{
    DeleteFileRequest, DownloadFileRequest, File, GetFileRequest, ListFilesRequest,
};
use futures::TryStreamExt;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Call, Path, Query};
use super::{ApiError, Reply, Result, Routes, list, values};
use crate::service::files;

const DEFAULT_LIMIT: i32 = 20;
/// The service refuses a larger file first, and says why.
const MAX_FORM_BYTES: usize = files::MAX_FILE_BYTES as usize + (16 << 20);

pub fn routes() -> Routes {
    Routes::new()
        .route("/files", get(list).post(upload).layer(DefaultBodyLimit::max(MAX_FORM_BYTES)))
        .route("/files/{id}", get(retrieve).delete(delete))
        .route("/files/{id}/content", get(download))
}

fn render(file: &File) -> Value {
    let scope =
        values::non_empty(&file.session_id).map(|id| json!({ "type": "session", "id": id }));
    json!({
        "type": "file",
        "id": file.file_id,
        "filename": file.filename,
        "mime_type": file.media_type,
        "size_bytes": file.size_bytes,
        "created_at": values::time(file.create_time),
        "expires_at": values::time(file.expire_time),
        "downloadable": true,
        "scope": scope,
    })
}

async fn upload(call: Call, request: Request) -> Reply {
    let uploaded = call.run(files::upload, form::pieces(request).await?).await?;
    Ok(Json(render(&uploaded.file.unwrap_or_default())))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListQuery {
    #[serde(default)]
    ids: Vec<String>,
    limit: Option<i32>,
    page: Option<String>,
    scope_id: Option<String>,
}

async fn list(call: Call, Query(query): Query<ListQuery>) -> Reply {
    let ListQuery { ids, limit, page, scope_id } = query;
    if !ids.is_empty() && (limit.is_some() || page.is_some()) {
        return Err(ApiError::invalid("ids", "cannot be used with limit or page"));
    }
    if let Some(limit) = limit.filter(|limit| !(1..=1_000).contains(limit)) {
        return Err(ApiError::invalid("limit", format!("is {limit}; use 1 to 1000")));
    }
    let request = ListFilesRequest {
        page_size: if ids.is_empty() { limit.unwrap_or(DEFAULT_LIMIT) } else { 0 },
        page_token: page.unwrap_or_default(),
        session_id: scope_id.unwrap_or_default(),
        file_ids: ids,
    };
    let found = call.run(files::list, request).await?;
    Ok(list::page(found.files.iter().map(render), found.next_page_token))
}

async fn retrieve(call: Call, Path(file_id): Path<String>) -> Reply {
    let found = call.run(files::get, GetFileRequest { file_id }).await?;
    Ok(Json(render(&found.file.unwrap_or_default())))
}

async fn delete(call: Call, Path(file_id): Path<String>) -> Reply {
    call.run(files::delete, DeleteFileRequest { file_id: file_id.clone() }).await?;
    Ok(Json(json!({ "type": "file_deleted", "id": file_id })))
}

/// An agent may have written the file, so a browser is told to save it and never to run it.
async fn download(call: Call, Path(file_id): Path<String>) -> Result<Response> {
    let mut responses = call.run(files::download, DownloadFileRequest { file_id }).await?;
    let file = responses.try_next().await?.and_then(|first| first.file).unwrap_or_default();
    let name = file.filename.rsplit('/').next().unwrap_or_default();
    let name = utf8_percent_encode(name, NON_ALPHANUMERIC).to_string().replace("%2E", ".");
    let headers = [
        (header::CONTENT_TYPE, served_type(file.media_type)),
        (header::CONTENT_LENGTH, file.size_bytes.to_string()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}")),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'".into()),
        (header::HeaderName::from_static("cross-origin-resource-policy"), "same-origin".into()),
        (header::CACHE_CONTROL, "no-store".into()),
    ];
    Ok((headers, body::Body::from_stream(responses.map_ok(|it| it.data))).into_response())
}

/// A `<script>` or `<link>` tag ignores `Content-Disposition`, but with `nosniff` it needs the type.
fn served_type(media_type: String) -> String {
    let is_active =
        ["script", "html", "xml", "css", "wasm"].iter().any(|it| media_type.contains(it));
    if is_active { "application/octet-stream".into() } else { media_type }
}
