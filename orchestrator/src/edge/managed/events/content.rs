//! Content blocks, in both directions.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::v1::content_block::Block;
use berth_api::v1::{Attachment, ContentBlock, GetBlobRequest, Image, ToolResult};
use serde::Deserialize;
use serde_json::{Value, json};

use super::log::Log;
use super::stored_files::StoredFiles;
use crate::edge::managed::{ApiError, Result};
use crate::service::sessions::history;

/// Stands in a source for its `data`, until [`fill_in_blobs`] has read that.
const BLOB_ID: &str = "blob_id";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Part {
    Text { text: String },
    Image { source: Source },
    Document { source: Source, title: Option<String>, context: Option<String> },
    SearchResult { title: String, source: String, content: Vec<Part>, citations: Citations },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Source {
    Base64 { data: String, media_type: String },
    Text { data: String, media_type: String },
    File { file_id: String },
    Url { url: String },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Citations {
    enabled: bool,
}

/// A list of parts, as Berth takes them.
#[derive(Default)]
pub struct Content {
    texts: Vec<String>,
    pub attachments: Vec<Attachment>,
}

impl Content {
    pub async fn read(files: &mut StoredFiles<'_>, field: &str, parts: Vec<Part>) -> Result<Self> {
        let mut content = Self::default();
        for (index, part) in parts.into_iter().enumerate() {
            let field = format!("{field}[{index}]");
            match part {
                Part::Text { text } => content.texts.push(text),
                Part::Image { source } => content.add(files, &field, source).await?,
                Part::Document { source, title, context } => {
                    content.texts.extend(title.map(|title| format!("Document: {title}")));
                    content.texts.extend(context);
                    content.add(files, &field, source).await?;
                }
                Part::SearchResult { citations: Citations { enabled: true }, .. } => {
                    return Err(ApiError::unsupported(format!("{field}.citations.enabled")));
                }
                Part::SearchResult { title, source, content: inner, .. } => {
                    let field = format!("{field}.content");
                    let inner = Box::pin(Self::read_text(files, &field, inner));
                    content.texts.push(format!("{title} ({source})\n{}", inner.await?));
                }
            }
        }
        Ok(content)
    }

    /// For content that can hold no file.
    pub async fn read_text(
        files: &mut StoredFiles<'_>,
        field: &str,
        parts: Vec<Part>,
    ) -> Result<String> {
        let content = Self::read(files, field, parts).await?;
        if !content.attachments.is_empty() {
            return Err(ApiError::unsupported(format!("{field}: an image or a file here")));
        }
        Ok(content.text())
    }

    pub fn text(&self) -> String {
        self.texts.join("\n\n")
    }

    async fn add(
        &mut self,
        files: &mut StoredFiles<'_>,
        field: &str,
        source: Source,
    ) -> Result<()> {
        let (name, data) = match source {
            Source::Text { data, media_type } if media_type == "text/plain" => {
                self.texts.push(data);
                return Ok(());
            }
            Source::Text { .. } => {
                return Err(ApiError::invalid(
                    format!("{field}.source.media_type"),
                    "must be text/plain",
                ));
            }
            Source::Base64 { data, media_type } => {
                let data = BASE64_STANDARD.decode(data);
                let data =
                    data.map_err(|fault| ApiError::invalid(format!("{field}.source.data"), fault))?;
                (media_type.replace('/', "."), data.into())
            }
            Source::File { file_id } => {
                let (file, data) = files.read(field, &file_id).await?;
                (file.filename.replace('/', "-"), data)
            }
            Source::Url { url } => {
                return Err(ApiError::unsupported(format!(
                    "{field}.source: fetching the URL {url:?}"
                )));
            }
        };
        // Two attachments cannot share a name.
        let name = format!("{}-{name}", self.attachments.len() + 1);
        self.attachments.push(Attachment { name, data });
        Ok(())
    }
}

pub fn text(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

pub fn of_message(blocks: &[ContentBlock]) -> Vec<Value> {
    let render = |part: &ContentBlock| match part.block.as_ref()? {
        Block::Text(words) => Some(text(words)),
        Block::Image(it) => Some(image(it)),
        Block::Document(it) => Some(
            json!({ "type": "document", "title": it.name, "source": blob(&it.media_type, &it.blob_id) }),
        ),
        Block::Reasoning(_) | Block::ToolCall(_) | Block::ToolResult(_) => None,
    };
    blocks.iter().filter_map(render).collect()
}

pub fn of_result(result: &ToolResult) -> Vec<Value> {
    [text(&result.text)].into_iter().chain(result.images.iter().map(image)).collect()
}

/// A message that has not been stored yet.
pub fn of_request(words: &str, attachments: &[Attachment]) -> Vec<Value> {
    let render = |Attachment { name, data }: &Attachment| {
        let media_type = mime_guess::from_path(name).first_or_octet_stream();
        let kind = if media_type.type_() == "image" { "image" } else { "document" };
        let data = BASE64_STANDARD.encode(data);
        json!({ "type": kind, "source": { "type": "base64", "media_type": media_type.as_ref(), "data": data } })
    };
    attachments.iter().map(render).chain([text(words)]).collect()
}

fn image(image: &Image) -> Value {
    json!({ "type": "image", "source": blob(&image.media_type, &image.blob_id) })
}

fn blob(media_type: &str, blob_id: &str) -> Value {
    json!({ "type": "base64", "media_type": media_type, BLOB_ID: blob_id })
}

/// Reads the images and documents of an event that is about to be sent.
pub async fn fill_in_blobs(log: &Log, event: &mut Value) -> Result<()> {
    let parts = event.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten();
    let sources = Vec::from_iter(parts.filter_map(|part| part.get_mut("source")?.as_object_mut()));
    for source in sources {
        if let Some(Value::String(blob_id)) = source.remove(BLOB_ID) {
            let request = GetBlobRequest { session_id: log.session_id.clone(), blob_id };
            let blob = log.call.run(history::blob, request).await?;
            source.insert("data".into(), BASE64_STANDARD.encode(blob.data).into());
        }
    }
    Ok(())
}
