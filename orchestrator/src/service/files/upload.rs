//! `UploadFile`. Pieces are stored as they arrive, and an upload that breaks off leaves nothing.

use std::time::Duration;

use berth_api::v1::{File, UploadFileRequest, UploadFileResponse};
use futures::{Stream, TryStreamExt};
use mime_guess::Mime;
use prost::Message;
use sha2::{Digest, Sha256};

use super::guess_media_type;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;
use crate::service::idempotency::RequestId;
use crate::service::{Caller, Error, Result, Role, Service};
use crate::{clock, ids};

pub const MAX_FILE_BYTES: i64 = 500 << 20;
const MAX_NAME_BYTES: usize = 1_024;
const MAX_MEDIA_TYPE_BYTES: usize = 256;
const MAX_LIFETIME: Duration = Duration::from_secs(3_650 * 24 * 60 * 60);

pub async fn upload(
    service: &Service,
    caller: Caller,
    pieces: impl Stream<Item = Result<UploadFileRequest>> + Send,
) -> Result<UploadFileResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let mut pieces = std::pin::pin!(pieces);
    let mut upload = service.store.files().begin(&tenant).await?;
    let (mut fields, mut hasher) = (UploadFileRequest::default(), Sha256::new());
    while let Some(mut piece) = pieces.try_next().await? {
        let data = std::mem::take(&mut piece.data);
        fields.merge(&*piece.encode_to_vec()).map_err(Error::task_failed)?;
        check(&fields)?;
        check_size("data", upload.size_bytes() + data.len() as i64)?;
        hasher.update(&data);
        upload.append(&data).await?;
    }
    let size_bytes = upload.size_bytes();
    if let Some(expected) = fields.size_bytes.filter(|expected| *expected != size_bytes) {
        return Err(
            invalid("size_bytes", format!("is {expected}, but {size_bytes} were sent")).into()
        );
    }

    let id = match RequestId::parse(&fields.request_id)?.given() {
        Some(request_id) => blake3::hash(request_id.as_bytes()).to_hex()[..32].into(),
        None => ids::generate(),
    };
    let (filename, media_type) = name_and_type(&fields.filename, &fields.media_type);
    let now = clock::now();
    let file = File {
        file_id: format!("file_{id}"),
        filename,
        media_type,
        size_bytes,
        create_time: Some(now.into()),
        expire_time: lifetime(&fields)?.map(|lifetime| (now + lifetime).into()),
        session_id: String::new(),
        digest: hex::encode(hasher.finalize()),
    };
    let stored = upload.finish(file.clone()).await?;
    if (&stored.digest, &stored.filename) != (&file.digest, &file.filename) {
        return Err(Error::RequestIdReused { part: "file" });
    }
    Ok(UploadFileResponse { file: Some(stored) })
}

pub(super) fn check_size(field: &str, size_bytes: i64) -> Checked {
    if size_bytes > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        return Err(invalid(field, format!("the file is over the limit of {limit} MiB")));
    }
    Ok(())
}

fn check(fields: &UploadFileRequest) -> Checked {
    RequestId::parse(&fields.request_id)?;
    checks::line("filename", &fields.filename, MAX_NAME_BYTES)?;
    checks::line("media_type", &fields.media_type, MAX_MEDIA_TYPE_BYTES)?;
    let media_type = &fields.media_type;
    let is_valid = media_type.is_ascii() && media_type.parse::<Mime>().is_ok();
    if !media_type.is_empty() && !is_valid {
        return Err(invalid("media_type", format!("is {media_type:?}; write TYPE/SUBTYPE")));
    }
    lifetime(fields)?;
    checks::within("size_bytes", fields.size_bytes, 0..=MAX_FILE_BYTES)
}

fn lifetime(fields: &UploadFileRequest) -> Checked<Option<Duration>> {
    berth_shared::duration::positive("lifetime", fields.lifetime, MAX_LIFETIME)
}

/// Each of the two stands in for the other. Clients send `application/octet-stream` for a type that
/// they do not know.
fn name_and_type(filename: &str, media_type: &str) -> (String, String) {
    let name = filename.rsplit(['/', '\\']).next().unwrap_or_default();
    let essence = media_type.parse::<Mime>().map(|it| it.essence_str().to_owned());
    let essence = essence.ok().filter(|it| it != "application/octet-stream");
    let name = match (name, essence.as_deref().and_then(extension)) {
        ("" | "." | "..", Some(extension)) => format!("unnamed.{extension}"),
        ("" | "." | "..", None) => "unnamed".into(),
        (name, _) => name.into(),
    };
    let media_type = essence.unwrap_or_else(|| guess_media_type(&name));
    (name, media_type)
}

/// A type's extensions are listed by the alphabet, so the usual one has to be picked out.
fn extension(media_type: &str) -> Option<&'static str> {
    let known = mime_guess::get_mime_extensions_str(media_type)?;
    let usual = known.iter().find(|it| **it == "txt" || media_type.ends_with(&format!("/{it}")));
    usual.or(known.first()).copied()
}
