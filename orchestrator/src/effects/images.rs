//! Stores the images in tool results. An image that a provider would reject is kept out of the
//! conversation, where it would make every later request fail too.

use berth_api::v1::Image;
pub use berth_provider::image::is_image;
use bytes::Bytes;

use crate::ids::SessionKey;
use crate::store::{self, Blobs};

const MAX_PER_RESULT: usize = 10;

#[derive(Clone)]
pub struct Images {
    blobs: Blobs,
}

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error(transparent)]
    Unsupported(#[from] berth_provider::image::ImageError),
    #[error("a result may have {MAX_PER_RESULT} images")]
    TooMany,
    #[error(transparent)]
    Store(#[from] store::Error),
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
        let media_type = berth_provider::image::check(&data)?;
        if earlier >= MAX_PER_RESULT {
            return Err(ImageError::TooMany);
        }
        let blob_id = self.blobs.put(session, data).await?;
        Ok(Image { media_type: media_type.into(), blob_id })
    }
}
