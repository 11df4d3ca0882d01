//! Loads the stored images and documents that a prompt refers to.

use std::collections::HashMap;

use berth_machine::Prompt;
use berth_provider::{MAX_MEDIA_BYTES, blob_ids};
use bytes::Bytes;

use crate::ids::SessionId;
use crate::store::{self, Blobs};

/// Twice what a request can carry, since some may be of a kind that is not sent.
const MAX_BYTES: usize = 2 * MAX_MEDIA_BYTES;

/// Returns the blobs by id. Missing blobs are omitted, as are the oldest past [`MAX_BYTES`], which
/// could not be sent anyway.
pub async fn load(
    store: &Blobs,
    session: &SessionId,
    prompt: &Prompt,
) -> store::Result<HashMap<String, Bytes>> {
    let (mut blobs, mut bytes) = (HashMap::new(), 0);
    for id in blob_ids(&prompt.messages) {
        if bytes < MAX_BYTES
            && !blobs.contains_key(id)
            && let Some(data) = store.get(session, id).await?
        {
            bytes += data.len();
            blobs.insert(id.to_owned(), data);
        }
    }
    Ok(blobs)
}
