//! The resources that Berth lacks, which are refused by name.

use axum::extract::OriginalUri;
use axum::http::Method;
use axum::routing::any;

use super::{ApiError, Routes};

const RESOURCES: [(&str, &str); 6] = [
    ("/dreams", "the dreams API"),
    ("/tunnels", "the tunnels API"),
    ("/messages", "the Messages API"),
    ("/organizations", "the organization API, with its webhook endpoints,"),
    ("/user_profiles", "the user profiles API"),
    ("/environments/{id}/work", "the work queue of self-hosted environments"),
];

pub fn routes() -> Routes {
    RESOURCES.into_iter().fold(Routes::new(), |routes, (path, name)| {
        let refuse = any(async move || ApiError::unsupported(name));
        routes.route(path, refuse.clone()).route(&format!("{path}/{{*rest}}"), refuse)
    })
}

pub async fn unknown_route(method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    ApiError::not_found(format!("Berth's Managed Agents API has no {method} {}", uri.path()))
}
