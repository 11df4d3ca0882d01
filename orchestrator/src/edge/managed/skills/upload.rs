//! The multipart form in which a skill is uploaded.

use axum::body::Bytes;
use axum::extract::multipart::MultipartError;
use axum::extract::rejection::BytesRejection;
use axum::extract::{FromRequest, Multipart, Request};
use axum::http::StatusCode;
use berth_api::v1::{SkillFile, UploadSkillRequest};
use berth_shared::status;
use tonic::Code;

use crate::edge::managed::{ApiError, Result};
use crate::service::Service;

/// The most that a skill may hold, with room for the form's own text.
pub const MAX_BYTES: usize = 36 << 20;

/// A request that lacks only its `skill_id`.
pub struct Upload(pub UploadSkillRequest);

impl FromRequest<Service> for Upload {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &Service) -> Result<Self> {
        // Read first: the parser can take a form for incomplete if all of it arrives between two polls.
        let (head, body) = request.into_parts();
        let body = Bytes::from_request(Request::from_parts(head.clone(), body), &()).await;
        let body = body.map_err(unread)?;
        let form = Multipart::from_request(Request::from_parts(head, body.into()), &()).await;
        let mut form = form.map_err(|fault| ApiError::invalid("body", fault.body_text()))?;
        let mut upload = UploadSkillRequest::default();
        while let Some(field) = form.next_field().await.map_err(unreadable)? {
            match field.name().unwrap_or_default() {
                "files" | "files[]" => {
                    let path = field.file_name().unwrap_or_default().to_owned();
                    upload
                        .files
                        .push(SkillFile { path, data: field.bytes().await.map_err(unreadable)? });
                }
                "display_name" => upload.display_name = field.text().await.map_err(unreadable)?,
                name => {
                    return Err(ApiError::invalid(
                        "body",
                        format!("has the unknown field {name:?}"),
                    ));
                }
            }
        }
        match &upload.files[..] {
            [] => return Err(ApiError::invalid("files", "is required")),
            [only] if only.data.starts_with(b"PK") => upload.archive = upload.files.remove(0).data,
            _ => {}
        }
        Ok(Self(upload))
    }
}

fn unreadable(fault: MultipartError) -> ApiError {
    ApiError::invalid("body", fault.body_text())
}

fn unread(fault: BytesRejection) -> ApiError {
    if fault.status() != StatusCode::PAYLOAD_TOO_LARGE {
        return ApiError::invalid("body", fault.body_text());
    }
    let message = format!("the upload is larger than {} MiB", MAX_BYTES >> 20);
    status::with_reason(Code::ResourceExhausted, "REQUEST_TOO_LARGE", message).into()
}
