//! The stored images and documents that a prompt refers to.

use std::collections::{BTreeSet, HashMap};

use berth_api::v1::content_block::Block;
use berth_machine::Prompt;
use bytes::Bytes;

use super::Job;
use crate::store;

/// By blob id. One that is not in the store is left out.
pub async fn load(job: &Job, prompt: &Prompt) -> store::Result<HashMap<String, Bytes>> {
    let mut ids = BTreeSet::new();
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
    let mut blobs = HashMap::new();
    for id in ids {
        let data = job.runtime.store.blob(&job.session.id, id).await?;
        blobs.extend(data.map(|data| (id.clone(), data)));
    }
    Ok(blobs)
}
