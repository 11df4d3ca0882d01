//! Reads an upload's multipart form as a stream, with its parts in any order.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_stream::{stream, try_stream};
use axum::body::Body;
use axum::extract::multipart::{Field, MultipartError};
use axum::extract::{FromRequest, Multipart, Request};
use berth_api::v1::UploadFileRequest;
use berth_shared::duration;
use berth_shared::invalid::{Invalid, invalid};
use futures::Stream;

use crate::service;

const EXPIRY_SECONDS: RangeInclusive<u64> = 3_600..=7_776_000;
const MAX_NUMBER_BYTES: usize = 32;
/// The parser keeps whatever is not yet a part's content, such as headers that never end.
const MAX_UNPARSED_BYTES: usize = 16 << 20;

pub async fn pieces(
    request: Request,
) -> Result<impl Stream<Item = service::Result<UploadFileRequest>> + Send, Invalid> {
    let unparsed = Arc::new(AtomicUsize::new(0));
    let request = request.map(|body| bounded(body, unparsed.clone()));
    let form = Multipart::from_request(request, &()).await;
    let mut form = form.map_err(|fault| invalid("body", fault.body_text()))?;
    Ok(try_stream! {
        let mut has_file = false;
        while let Some(mut part) = form.next_field().await.map_err(broken)? {
            if part.name() != Some("file") {
                yield other_part(part).await?;
                continue;
            }
            if std::mem::replace(&mut has_file, true) {
                Err(invalid("file", "is sent twice; upload one file at a time"))?;
            }
            yield UploadFileRequest {
                filename: part.file_name().unwrap_or_default().into(),
                media_type: part.content_type().unwrap_or_default().into(),
                ..Default::default()
            };
            while let Some(data) = part.chunk().await.map_err(broken)? {
                unparsed.store(0, Ordering::Relaxed);
                yield UploadFileRequest { data, ..Default::default() };
            }
        }
        if !has_file {
            Err(invalid("file", "is missing"))?;
        }
    })
}

fn bounded(body: Body, unparsed: Arc<AtomicUsize>) -> Body {
    Body::from_stream(stream! {
        for await data in body.into_data_stream() {
            let length = data.as_ref().map_or(0, |data| data.len());
            if unparsed.fetch_add(length, Ordering::Relaxed) > MAX_UNPARSED_BYTES {
                yield Err(axum::Error::new("too much of the form is not content"));
                break;
            }
            yield data;
            // The parser buffers all data that is ready. It also takes a form for incomplete if its
            // start and its end arrive in one poll.
            tokio::task::yield_now().await;
        }
    })
}

async fn other_part(mut part: Field<'_>) -> Result<UploadFileRequest, Invalid> {
    let name = part.name().unwrap_or_default();
    if name != "expires_in_seconds" {
        return Err(invalid("body", format!("has the unknown field `{name:.64}`")));
    }
    let mut text = Vec::new();
    while text.len() <= MAX_NUMBER_BYTES
        && let Some(data) = part.chunk().await.map_err(broken)?
    {
        text.extend(data);
    }
    match String::from_utf8_lossy(&text).parse() {
        Ok(seconds) if EXPIRY_SECONDS.contains(&seconds) => {
            let lifetime = Some(duration::to_proto(Duration::from_secs(seconds)));
            Ok(UploadFileRequest { lifetime, ..Default::default() })
        }
        _ => {
            let (least, most) = EXPIRY_SECONDS.into_inner();
            Err(invalid("expires_in_seconds", format!("must be a number from {least} to {most}")))
        }
    }
}

fn broken(fault: MultipartError) -> Invalid {
    invalid("body", format!("is not a whole multipart form: {}", fault.body_text()))
}
