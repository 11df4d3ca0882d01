//! Images on their way to the model. One that a provider would refuse stays out of the
//! conversation, where it would fail every later request too.

use berth_api::v1::Image;
pub use berth_provider::image::is_image;
use bytes::Bytes;

use crate::runtime::Job;

const MAX_PER_RESULT: usize = 10;

/// Stores an image for a result that has `earlier` ones already.
pub async fn keep(job: &Job, data: Bytes, earlier: usize) -> Result<Image, String> {
    let media_type = berth_provider::image::check(&data)?;
    if earlier >= MAX_PER_RESULT {
        return Err(format!("a result may have {MAX_PER_RESULT} images"));
    }
    let blob_id =
        job.runtime.store.put_blob(&job.session, data).await.map_err(|error| error.to_string())?;
    Ok(Image { media_type: media_type.into(), blob_id })
}
