//! What handlers take from a request. Unlike axum's own extractors, these fail in this API's format
//! and name the field at fault.

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use berth_shared::{MAX_MESSAGE_BYTES, status};
use serde::de::DeserializeOwned;
use serde_path_to_error::Error as PathError;
use tonic::{Code, Status};
use url::form_urlencoded;

use super::{ApiError, Result};
use crate::service::{Caller, Service};

/// The service, and who is calling it.
#[derive(Clone)]
pub struct Call {
    pub service: Service,
    pub caller: Caller,
}

impl Call {
    /// Runs an operation of the service: `call.run(agents::get, request)`.
    pub async fn run<'a, R, T, F>(
        &'a self,
        operation: impl FnOnce(&'a Service, Caller, R) -> F,
        request: R,
    ) -> Result<T>
    where
        F: Future<Output = crate::service::Result<T>>,
    {
        Ok(operation(&self.service, self.caller.clone(), request).await?)
    }
}

impl FromRequestParts<Service> for Call {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self> {
        Ok(Self { service: service.clone(), caller: extension(parts)? })
    }
}

/// A `request_id` for a POST, which stays the same when the client retries it.
#[derive(Clone)]
pub struct RequestId(pub String);

impl FromRequestParts<Service> for RequestId {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &Service) -> Result<Self> {
        extension(parts)
    }
}

fn extension<T: Clone + Send + Sync + 'static>(parts: &Parts) -> Result<T> {
    let missing = || Status::internal("the request skipped a layer of the server");
    Ok(parts.extensions.get().cloned().ok_or_else(missing)?)
}

pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send> FromRequestParts<Service> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self> {
        let path = axum::extract::Path::from_request_parts(parts, service).await;
        Ok(Self(path.map_err(|fault| ApiError::invalid("path", fault.body_text()))?.0))
    }
}

/// The query. A list is written `name[]=a&name[]=b`, and its field is called `name`.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<Service> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &Service) -> Result<Self> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        let mut query = form_urlencoded::Serializer::new(String::new());
        // Some SDKs add `beta=true` to every path of this API.
        for (name, value) in pairs.filter(|(name, _)| name != "beta") {
            query.append_pair(name.trim_end_matches("[]"), &value);
        }
        let query = query.finish();
        let deserializer = serde_html_form::Deserializer::from_bytes(query.as_bytes());
        serde_path_to_error::deserialize(deserializer).map(Self).map_err(|it| at_path("query", it))
    }
}

/// A JSON body. An empty one is the same as `{}`.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Service> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &Service) -> Result<Self> {
        let bytes = read_body(request).await?;
        let bytes = if bytes.is_empty() { b"{}" } else { &*bytes };
        let value: serde_json::Value =
            serde_json::from_slice(bytes).map_err(|fault| ApiError::invalid("body", fault))?;
        serde_path_to_error::deserialize(value).map(Self).map_err(|it| at_path("body", it))
    }
}

pub async fn read_body(request: Request) -> Result<Bytes> {
    Bytes::from_request(request, &()).await.map_err(|fault| {
        if fault.status() != StatusCode::PAYLOAD_TOO_LARGE {
            return ApiError::invalid("body", fault.body_text());
        }
        let message = format!(
            "the request is larger than {} MiB; upload large content as a file",
            MAX_MESSAGE_BYTES >> 20
        );
        status::with_reason(Code::ResourceExhausted, "REQUEST_TOO_LARGE", message).into()
    })
}

fn at_path<E: std::fmt::Display>(root: &str, fault: PathError<E>) -> ApiError {
    match fault.path().iter().next() {
        Some(_) => ApiError::invalid(fault.path(), fault.inner()),
        None => ApiError::invalid(root, fault.inner()),
    }
}
