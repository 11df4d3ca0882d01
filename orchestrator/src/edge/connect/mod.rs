//! The [Connect protocol](https://connectrpc.com/docs/protocol): every RPC as plain HTTP, in JSON or
//! protobuf. Each call becomes a call to the gRPC routes in this process. All that it knows of an RPC
//! comes from the descriptors, so a new one needs nothing here.

mod call;
mod codec;
mod envelope;
mod error;
mod openapi;
mod request;
mod workspaces;

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::body::Bytes;
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, Uri};
use axum::routing::{any, get};
use berth_shared::server::{HttpEdge, Server};
use berth_shared::status::with_reason;
use prost_reflect::{DescriptorPool, MethodDescriptor};
use tonic::Code;

use self::error::Failure;
use crate::service::{Access, Service};

const OPENAPI_PATH: &str = "/openapi.json";

/// Routes for the gRPC services that `server` has, for their description, and for files.
pub fn edge(server: &Server, service: Service, access: Arc<Access>) -> anyhow::Result<HttpEdge> {
    let pool = DescriptorPool::decode(berth_api::FILE_DESCRIPTOR_SET)?;
    let services = server.services().iter().filter_map(|name| pool.get_service_by_name(name));
    let methods = Vec::from_iter(services.flat_map(|service| Vec::from_iter(service.methods())));

    // Like reflection, the description needs no key.
    let described = methods.clone();
    let description = LazyLock::new(move || Bytes::from(openapi::describe(&described).to_string()));
    let description = Arc::new(description);
    let describe = async move || ([(CONTENT_TYPE, "application/json")], Bytes::clone(&description));
    let mut routes = Router::new()
        .route(OPENAPI_PATH, get(describe))
        .merge(workspaces::routes(service, access, &pool)?)
        .fallback(unknown_path);
    let grpc = server.grpc_routes();
    for method in methods {
        let (path, grpc) = (path(&method), grpc.clone());
        let call = move |request: Request| call::serve(grpc, method, request);
        routes = routes.route(&path, any(call));
    }
    Ok(HttpEdge { routes, refuse: error::refuse })
}

fn path(method: &MethodDescriptor) -> String {
    format!("/{}/{}", method.parent_service().full_name(), method.name())
}

fn is_streaming(method: &MethodDescriptor) -> bool {
    method.is_client_streaming() || method.is_server_streaming()
}

async fn unknown_path(uri: Uri) -> Failure {
    let message = format!("there is nothing at {}; {OPENAPI_PATH} lists the calls", uri.path());
    Failure::with_http_status(
        StatusCode::NOT_FOUND,
        with_reason(Code::Unimplemented, "UNKNOWN_PATH", message),
    )
}
