//! A session's files as plain `PUT` and `GET`, for clients such as curl. Bodies are streamed.

use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::body::Body;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::HeaderMap;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_RANGE, CONTENT_SECURITY_POLICY,
    CONTENT_TYPE,
};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use berth_api::v1::{DownloadRequest, UploadRequest};
use berth_shared::auth;
use berth_shared::status::invalid;
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use prost_reflect::{DescriptorPool, MessageDescriptor};
use serde::Deserialize;
use tonic::Status;

use super::codec::Codec;
use super::error::Failure;
use super::request;
use crate::service::{Access, Caller, Error, Service, workspace};

#[derive(Clone)]
struct Edge {
    service: Service,
    access: Arc<Access>,
    upload_response: MessageDescriptor,
}

pub fn routes(
    service: Service,
    access: Arc<Access>,
    pool: &DescriptorPool,
) -> anyhow::Result<Router> {
    let upload_response = pool.get_message_by_name("berth.v1.UploadResponse");
    let upload_response = upload_response.context("the descriptors lack UploadResponse")?;
    Ok(Router::new()
        .route("/workspaces/{session_id}/", get(download).put(upload))
        .route("/workspaces/{session_id}/{*path}", get(download).put(upload))
        .method_not_allowed_fallback(async || {
            let problem = "use PUT to upload a file (curl -T), or GET to download one";
            Failure::from(invalid("method", problem))
        })
        .with_state(Edge { service, access, upload_response }))
}

/// Who asks for which file.
struct Transfer {
    caller: Caller,
    session_id: String,
    path: String,
    archive: bool,
}

impl FromRequestParts<Edge> for Transfer {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, edge: &Edge) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        struct Location {
            session_id: String,
            path: Option<String>,
        }
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Query {
            #[serde(default)]
            archive: bool,
        }

        let caller = edge.access.authenticate(auth::bearer(&parts.headers)).await?;
        let location = Path::from_request_parts(parts, edge).await;
        let Path(Location { session_id, path }) =
            location.map_err(|it| invalid("path", it.body_text()))?;
        let query = serde_html_form::from_str(parts.uri.query().unwrap_or_default());
        let Query { archive } = query.map_err(|fault| invalid("query", fault))?;
        Ok(Self { caller, session_id, path: path.unwrap_or_else(|| ".".into()), archive })
    }
}

async fn upload(
    State(edge): State<Edge>,
    Transfer { caller, session_id, path, archive }: Transfer,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    // Ignoring either would store something other than the client's file.
    for name in [CONTENT_ENCODING, CONTENT_RANGE] {
        if headers.get(&name).is_some_and(|value| value != "identity") {
            return Err(invalid(name, "is not supported; send the whole file as it is").into());
        }
    }
    let first = UploadRequest { session_id, path, archive, ..Default::default() };
    let rest = request::pieces(body)
        .map_ok(|data| UploadRequest { data, ..Default::default() })
        .map_err(|status| Error::RequestStream(status.into()));
    let uploaded =
        workspace::upload(&edge.service, caller, stream::iter([Ok(first)]).chain(rest)).await?;
    let json = Codec::Json.write(&edge.upload_response, uploaded.encode_to_vec().into())?;
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}

async fn download(
    State(edge): State<Edge>,
    Transfer { caller, session_id, path, archive }: Transfer,
) -> Result<Response, Failure> {
    let request = DownloadRequest { session_id, path, archive };
    let mut pieces = workspace::download(&edge.service, caller, request).await?;
    // An error can only have a status until the first byte. After it, it breaks the response off.
    let first = pieces.try_next().await?;
    let pieces = stream::iter(first.map(Ok)).chain(pieces.fuse());
    // The sandbox wrote these bytes, so a browser must not run them on the API's origin.
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_DISPOSITION, "attachment"),
        (CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'"),
        (CACHE_CONTROL, "no-store"),
    ];
    let body = Body::from_stream(pieces.map_ok(|piece| piece.data).map_err(Status::from));
    Ok((headers, body).into_response())
}
