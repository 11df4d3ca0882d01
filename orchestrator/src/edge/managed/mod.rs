//! Anthropic's Managed Agents API, under `/v1`. Each resource is a module with its routes.
//!
//! Requests are parsed into types that refuse unknown fields, so nothing is ignored. What Berth
//! does not support is refused with [`ApiError::unsupported`], and listed in the guide.

mod agents;
mod deployments;
mod environments;
mod error;
mod events;
mod extract;
mod fields;
mod files;
mod list;
mod memory_stores;
mod resources;
mod retries;
mod sessions;
mod skills;
mod threads;
mod unsupported;
mod values;
mod vaults;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use berth_shared::server::HttpEdge;
use berth_shared::{MAX_MESSAGE_BYTES, auth};

pub use self::error::ApiError;
use crate::service::{Access, Service};

type Result<T, E = ApiError> = std::result::Result<T, E>;

/// A JSON response.
type Reply = Result<axum::Json<serde_json::Value>>;

type Routes = Router<Service>;

/// Every route of this API, with its full path.
pub fn edge(service: Service, access: Arc<Access>) -> HttpEdge {
    let resources = [
        agents::routes(),
        deployments::routes(),
        environments::routes(),
        events::routes(),
        files::routes(),
        memory_stores::routes(),
        resources::routes(),
        skills::routes(),
        sessions::routes(),
        threads::routes(),
        unsupported::routes(),
        vaults::routes(),
    ];
    let api = (resources.into_iter().fold(Routes::new(), Routes::merge))
        .route_layer(from_fn_with_state(service.clone(), retries::assign_request_id))
        .method_not_allowed_fallback(unsupported::unknown_route)
        .fallback(unsupported::unknown_route)
        .layer(DefaultBodyLimit::max(MAX_MESSAGE_BYTES))
        .layer(from_fn_with_state(access, authenticate));
    HttpEdge {
        routes: Router::new().nest("/v1", api.with_state(service)),
        refuse: |_, status| ApiError::from(status).into_response(),
    }
}

/// The key in either of the headers that the SDKs use.
fn api_key(headers: &auth::HeaderMap) -> Option<&str> {
    auth::bearer(headers).or_else(|| headers.get("x-api-key")?.to_str().ok())
}

async fn authenticate(
    State(access): State<Arc<Access>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let caller = access.authenticate(api_key(request.headers())).await?;
    // Ignoring it would mix the data of a program's workspaces.
    if request.headers().contains_key("anthropic-workspace-id") {
        return Err(ApiError::unsupported("workspace_id (use a key for each tenant)"));
    }
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}
