//! Images on their way to the model. One that a provider would refuse stays out of the
//! conversation, where it would fail every later request too.

use berth_api::v1::Image;
use bytes::Bytes;
use imagesize::ImageType;

use crate::runtime::Job;

const MAX_BYTES: usize = 3 << 20;
const MAX_SIDE: usize = 8_000;
const MAX_PER_RESULT: usize = 10;

pub fn is_image(data: &[u8]) -> bool {
    media_type(data).is_some()
}

/// Stores an image for a result that has `earlier` ones already.
pub async fn keep(job: &Job, data: Bytes, earlier: usize) -> Result<Image, String> {
    let (media_type, size) = media_type(&data)
        .zip(imagesize::blob_size(&data).ok())
        .ok_or("it is not a PNG, JPEG, GIF or WebP image")?;
    if earlier >= MAX_PER_RESULT {
        return Err(format!("a result may have {MAX_PER_RESULT} images"));
    }
    if data.len() > MAX_BYTES || size.width.max(size.height) > MAX_SIDE {
        return Err(format!(
            "it is over {} MiB or {MAX_SIDE} pixels a side; scale it down",
            MAX_BYTES >> 20
        ));
    }
    let blob_id =
        job.runtime.store.put_blob(&job.session, data).await.map_err(|error| error.to_string())?;
    Ok(Image { media_type: media_type.into(), blob_id })
}

fn media_type(data: &[u8]) -> Option<&'static str> {
    match imagesize::image_type(data).ok()? {
        ImageType::Png => Some("image/png"),
        ImageType::Jpeg => Some("image/jpeg"),
        ImageType::Gif => Some("image/gif"),
        ImageType::Webp => Some("image/webp"),
        _ => None,
    }
}
