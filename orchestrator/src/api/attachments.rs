//! Files that come with a message.

use berth_api::v1::{Attachment, ContentBlock};

use super::{Api, Result};
use crate::ids::SessionKey;

/// Called before any session is created.
pub fn check(attachments: &[Attachment]) -> Result<()> {
    if attachments.is_empty() { Ok(()) } else { Err(tonic::Status::unimplemented("attachments")) }
}

/// Stores the files, and returns what goes before the message's text. Not called for a repeat.
pub async fn store(_: &Api, _: &SessionKey, _: Vec<Attachment>) -> Result<Vec<ContentBlock>> {
    Ok(Vec::new())
}
