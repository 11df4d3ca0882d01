//! Loads the stored images and documents that a prompt refers to.

use std::collections::HashMap;

use berth_api::v1::content_block::Block;
use berth_machine::Prompt;
use bytes::Bytes;

use crate::ids::SessionId;
use crate::store::{self, Blobs};

/// Twice what a request can carry, since the provider may leave some of them out.
const MAX_BYTES: usize = 36 << 20;

/// Returns the blobs by id. Missing blobs are omitted, as are those past [`MAX_BYTES`].
pub async fn load(
    store: &Blobs,
    session: &SessionId,
    prompt: &Prompt,
) -> store::Result<HashMap<String, Bytes>> {
    let mut ids = Vec::new();
    for part in prompt.messages.iter().flat_map(|message| &message.content) {
        match &part.block {
            Some(Block::Image(image)) => ids.extend([&image.blob_id]),
            Some(Block::Document(document)) => ids.extend([&document.blob_id]),
            Some(Block::ToolResult(result)) => {
                ids.extend(result.images.iter().map(|image| &image.blob_id));
            }
            _ => {}
        }
    }
    let (mut blobs, mut bytes) = (HashMap::new(), 0);
    for id in ids {
        if bytes < MAX_BYTES
            && !blobs.contains_key(id)
            && let Some(data) = store.get(session, id).await?
        {
            bytes += data.len();
            blobs.insert(id.clone(), data);
        }
    }
    Ok(blobs)
}
