//! Checks that an image has a format and size that every provider accepts.

use imagesize::ImageType;

pub const MAX_BYTES: usize = 3 << 20;
const MAX_SIDE: usize = 8_000;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ImageError {
    #[error("it is not a PNG, JPEG, GIF or WebP image")]
    UnsupportedFormat,
    #[error("it is over {} MiB or {MAX_SIDE} pixels a side; scale it down", MAX_BYTES >> 20)]
    TooLarge,
}

pub fn is_image(data: &[u8]) -> bool {
    media_type(data).is_some()
}

/// The media type of an image that every provider takes.
pub fn check(data: &[u8]) -> Result<&'static str, ImageError> {
    let (media_type, size) = media_type(data)
        .zip(imagesize::blob_size(data).ok())
        .ok_or(ImageError::UnsupportedFormat)?;
    if data.len() > MAX_BYTES || size.width.max(size.height) > MAX_SIDE {
        return Err(ImageError::TooLarge);
    }
    Ok(media_type)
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
