//! Files that come with a message.
//!
//! Images and PDFs are shown to the model. Other files are written to the workspace. So is an image
//! or PDF that a provider would refuse, since it would make every later request fail. The model
//! is shown a scaled copy of such an image.

use std::collections::BTreeSet;

use berth_api::v1::content_block::Block;
use berth_api::v1::{Attachment, ContentBlock, Document, Image};
use berth_machine::block;
use berth_provider::{image, pdf};

use crate::effects::images;
use crate::ids::SessionKey;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;
use crate::service::workspace::{self, NewFile};
use crate::service::{Error, Result, Service};

/// In the work folder.
const FOLDER: &str = "attachments";
const MAX_ATTACHMENTS: usize = 100;
const MAX_NAME_BYTES: usize = 255;

enum Kind {
    Image(&'static str),
    OversizedImage,
    Pdf,
    /// If it is an image or PDF, holds the reason why it cannot be shown.
    File(Option<String>),
}

pub fn check(attachments: &[Attachment]) -> Checked {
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

/// Stores the files, and returns the content that goes before the message's text. No file in the
/// workspace is replaced. A retry gets here only if the first attempt did not reach the inbox.
pub async fn store(
    service: &Service,
    session: &SessionKey,
    request_id: &str,
    attachments: Vec<Attachment>,
) -> Result<Vec<ContentBlock>> {
    let request_id = request_id.to_owned();
    let classified = tokio::task::spawn_blocking(move || {
        let classify =
            |file: Attachment| (kind(&file.data), execution_id(&request_id, &file), file);
        Vec::from_iter(attachments.into_iter().map(classify))
    });
    let classified = classified.await.map_err(Error::task_failed)?;
    let (mut content, mut files, mut details) = (Vec::new(), Vec::new(), Vec::new());
    for (kind, execution_id, Attachment { name, data }) in classified {
        match kind {
            Kind::Image(media_type) => {
                let blob_id = service.store.blobs().put(session, data).await?;
                content.push(Block::Image(Image { media_type: media_type.into(), blob_id }));
            }
            Kind::OversizedImage => {
                let note = match images::fit(data.clone()).await {
                    Ok((media_type, scaled)) => {
                        let blob_id = service.store.blobs().put(session, scaled).await?;
                        content
                            .push(Block::Image(Image { media_type: media_type.into(), blob_id }));
                        "Shown scaled down.".into()
                    }
                    Err(why) => format!("Not shown: {why}."),
                };
                details.push(format!("({} bytes). {note}", data.len()));
                files.push(NewFile { path: format!("{FOLDER}/{name}"), data, execution_id });
            }
            Kind::Pdf => {
                let media_type = pdf::MEDIA_TYPE.into();
                let blob_id = service.store.blobs().put(session, data).await?;
                content.push(Block::Document(Document { media_type, blob_id, name }));
            }
            Kind::File(problem) => {
                let why = problem.map(|why| format!(" Not shown: {why}.")).unwrap_or_default();
                details.push(format!("({} bytes).{why}", data.len()));
                files.push(NewFile { path: format!("{FOLDER}/{name}"), data, execution_id });
            }
        }
    }
    if !files.is_empty() {
        let paths = workspace::add_files(service, session, files).await?;
        let note = |(path, details)| format!("[Attached: {path} {details}]");
        let notes = Vec::from_iter(paths.iter().zip(details).map(note));
        content.push(Block::Text(notes.join("\n")));
    }
    Ok(content.into_iter().map(block).collect())
}

fn execution_id(request_id: &str, Attachment { name, data }: &Attachment) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{request_id}/{name}/").as_bytes()).update(data);
    hasher.finalize().to_hex().to_string()
}

/// Decided by content, since a file's name can be wrong.
fn kind(data: &[u8]) -> Kind {
    let as_file = |reason: &dyn ToString| Kind::File(Some(reason.to_string()));
    if image::is_image(data) {
        match image::check(data) {
            Ok(media_type) => Kind::Image(media_type),
            Err(image::ImageError::TooLarge) => Kind::OversizedImage,
            Err(error) => as_file(&error),
        }
    } else if pdf::is_pdf(data) {
        pdf::check(data).map_or_else(|error| as_file(&error), |()| Kind::Pdf)
    } else {
        Kind::File(None)
    }
}
