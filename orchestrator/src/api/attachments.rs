//! Files that come with a message. Images and PDFs are shown to the model. The rest go to the
//! workspace, and so does one that a provider would refuse, since it would fail every later request.

use std::collections::BTreeSet;

use berth_api::v1::content_block::Block;
use berth_api::v1::{Attachment, ContentBlock, Document, Image};
use berth_machine::block;
use berth_provider::{image, pdf};
use berth_shared::status::invalid;
use tonic::Status;

use super::{Api, Result, checks, workspace};
use crate::ids::SessionKey;

const FOLDER: &str = "/workspace/attachments";
const MAX_ATTACHMENTS: usize = 100;
const MAX_NAME_BYTES: usize = 255;

enum Kind {
    Image(&'static str),
    Pdf,
    /// With the reason that it is not shown, if it might have been.
    File(Option<String>),
}

/// Called before any session is created.
pub fn check(attachments: &[Attachment]) -> Result<()> {
    checks::each("attachments", attachments, MAX_ATTACHMENTS, |field, Attachment { name, .. }| {
        let field = format!("{field}.name");
        checks::line(&field, name, MAX_NAME_BYTES)?;
        if ["", ".", ".."].contains(&name.trim()) || name.contains('/') {
            return Err(invalid(field, format!("is {name:?}; give a file's name, with no folder")));
        }
        Ok(())
    })?;
    let mut names = BTreeSet::new();
    match attachments.iter().find(|attachment| !names.insert(&attachment.name)) {
        Some(Attachment { name, .. }) => {
            Err(invalid("attachments", format!("has two files named {name:?}; rename one")))
        }
        None => Ok(()),
    }
}

/// Stores the files, and returns what goes before the message's text. Not called for a repeat.
pub async fn store(
    api: &Api,
    session: &SessionKey,
    attachments: Vec<Attachment>,
) -> Result<Vec<ContentBlock>> {
    let sorted = tokio::task::spawn_blocking(|| {
        Vec::from_iter(attachments.into_iter().map(|file| (kind(&file.data), file)))
    });
    let sorted = sorted.await.map_err(|error| Status::internal(error.to_string()))?;
    let (mut content, mut files, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    for (kind, Attachment { name, data }) in sorted {
        match kind {
            Kind::Image(media_type) => {
                let blob_id = api.store().put_blob(session, data).await?;
                content.push(Block::Image(Image { media_type: media_type.into(), blob_id }));
            }
            Kind::Pdf => {
                let (media_type, blob_id) =
                    (pdf::MEDIA_TYPE.into(), api.store().put_blob(session, data).await?);
                content.push(Block::Document(Document { media_type, blob_id, name }));
            }
            Kind::File(problem) => {
                let (path, size) = (format!("{FOLDER}/{name}"), data.len());
                let why = problem.map(|why| format!(" Not shown: {why}.")).unwrap_or_default();
                notes.push(format!("[Attached: {path} ({size} bytes).{why}]"));
                files.push((path, data));
            }
        }
    }
    if !files.is_empty() {
        workspace::put(api, session, files).await?;
        content.push(Block::Text(notes.join("\n")));
    }
    Ok(content.into_iter().map(block).collect())
}

/// By content: names mislead.
fn kind(data: &[u8]) -> Kind {
    let shown = if image::is_image(data) {
        image::check(data).map(Kind::Image)
    } else if pdf::is_pdf(data) {
        pdf::check(data).map(|()| Kind::Pdf)
    } else {
        return Kind::File(None);
    };
    shown.unwrap_or_else(|problem| Kind::File(Some(problem)))
}
