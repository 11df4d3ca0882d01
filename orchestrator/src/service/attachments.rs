//! Files that come with a message. Images and PDFs are shown to the model. The rest go to the
//! workspace, and so does one that a provider would refuse, since it would fail every later request.

use std::collections::BTreeSet;

use berth_api::v1::content_block::Block;
use berth_api::v1::{Attachment, ContentBlock, Document, Image};
use berth_machine::block;
use berth_provider::{image, pdf};
use berth_shared::status::invalid;
use tonic::Status;

use super::workspace::{self, NewFile};
use super::{Api, Result, checks};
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

/// Stores the files, and returns what goes before the message's text. Nothing in the workspace is
/// replaced. A repeat gets here only if the first try has not reached the inbox.
pub async fn store(
    api: &Api,
    session: &SessionKey,
    request_id: &str,
    attachments: Vec<Attachment>,
) -> Result<Vec<ContentBlock>> {
    let request_id = request_id.to_owned();
    let sorted = tokio::task::spawn_blocking(move || {
        let sort = |file: Attachment| (kind(&file.data), execution_id(&request_id, &file), file);
        Vec::from_iter(attachments.into_iter().map(sort))
    });
    let sorted = sorted.await.map_err(|error| Status::internal(error.to_string()))?;
    let (mut content, mut files, mut details) = (Vec::new(), Vec::new(), Vec::new());
    for (kind, execution_id, Attachment { name, data }) in sorted {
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
                let why = problem.map(|why| format!(" Not shown: {why}.")).unwrap_or_default();
                details.push(format!("({} bytes).{why}", data.len()));
                files.push(NewFile { path: format!("{FOLDER}/{name}"), data, execution_id });
            }
        }
    }
    if !files.is_empty() {
        let paths = workspace::add(api, session, files).await?;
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
