//! Stores the images in tool results. An image that a provider would reject would make every later
//! request fail too, so it is scaled down, or else kept out of the conversation.

mod scale;

use berth_api::v1::Image;
pub use berth_provider::image::is_image;
use berth_provider::image::{ImageError as Refusal, check};
use bytes::Bytes;
use tokio::sync::Semaphore;

use crate::ids::SessionKey;
use crate::store::{self, Blobs};

const MAX_PER_RESULT: usize = 10;
/// The largest file that is scaled.
pub const MAX_FILE_BYTES: usize = 32 << 20;
/// Enough for a photo of 64 million pixels. The WebP and JPEG decoders can take three times this.
const MAX_DECODED_BYTES: u64 = 200 << 20;

static SCALERS: Semaphore = Semaphore::const_new(1);

#[derive(Clone)]
pub struct Images {
    blobs: Blobs,
}

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error(transparent)]
    Unsupported(#[from] Refusal),
    #[error("it is over {} MiB; scale it down", MAX_FILE_BYTES >> 20)]
    TooLarge,
    #[error("its pixels take over {} MiB; crop it or scale it down", MAX_DECODED_BYTES >> 20)]
    TooManyPixels,
    #[error("it is damaged or cut off; save it again")]
    Damaged,
    #[error("a result may have {MAX_PER_RESULT} images")]
    TooMany,
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl From<image::ImageError> for ImageError {
    fn from(error: image::ImageError) -> Self {
        match error {
            image::ImageError::Limits(_) => Self::TooManyPixels,
            _ => Self::Damaged,
        }
    }
}

impl Images {
    pub fn new(blobs: &Blobs) -> Self {
        Self { blobs: blobs.clone() }
    }

    /// Stores an image for a tool result that already has `earlier` images.
    pub async fn save(
        &self,
        session: &SessionKey,
        data: Bytes,
        earlier: usize,
    ) -> Result<Image, ImageError> {
        if earlier >= MAX_PER_RESULT {
            return Err(ImageError::TooMany);
        }
        let (media_type, data) = fit(data).await?;
        let blob_id = self.blobs.put(session, data).await?;
        Ok(Image { media_type: media_type.into(), blob_id })
    }
}

/// The width and height of an image that [`fit`] would scale down.
pub fn size_if_scaled(data: &[u8]) -> Option<(u32, u32)> {
    if !matches!(check(data), Err(Refusal::TooLarge)) {
        return None;
    }
    let reader = image::ImageReader::new(std::io::Cursor::new(data));
    reader.with_guessed_format().ok()?.into_dimensions().ok()
}

/// Returns an image that every provider accepts, and its media type. One that they already accept
/// is unchanged.
pub async fn fit(data: Bytes) -> Result<(&'static str, Bytes), ImageError> {
    match check(&data) {
        Err(Refusal::TooLarge) if data.len() > MAX_FILE_BYTES => return Err(ImageError::TooLarge),
        Err(Refusal::TooLarge) => {}
        checked => return Ok((checked?, data)),
    }
    let permit = SCALERS.acquire().await;
    let scaling = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        scale::down(&data)
    });
    // A decoder that panics has met a file that it cannot read.
    let scaled = scaling.await.map_err(|_| ImageError::Damaged)??;
    Ok((check(&scaled)?, scaled.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_file_over_the_limit_is_refused_before_it_is_decoded() {
        let mut header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01".to_vec();
        header.resize(MAX_FILE_BYTES + 1, 0);
        let data = Bytes::from(header);
        assert!(matches!(fit(data.slice(..MAX_FILE_BYTES)).await, Err(ImageError::Damaged)));
        assert!(matches!(fit(data).await, Err(ImageError::TooLarge)));
    }
}
