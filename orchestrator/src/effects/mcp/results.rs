//! Converts an MCP tool's result to text and images for the model.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_machine::ToolOutput;
use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};

use crate::effects::Images;
use crate::ids::SessionKey;

pub async fn describe(store: &Images, session: &SessionKey, result: CallToolResult) -> ToolOutput {
    let (mut texts, mut notes, mut encoded_images) = (Vec::new(), Vec::new(), Vec::new());
    for block in result.content {
        match block {
            ContentBlock::Text(text) => texts.push(text.text),
            ContentBlock::Image(image) => encoded_images.push(image.data),
            ContentBlock::Resource(embedded) => {
                match embedded.resource {
                    ResourceContents::TextResourceContents { text, .. } => texts.push(text),
                    ResourceContents::BlobResourceContents {
                        blob, mime_type: Some(kind), ..
                    } if kind.starts_with("image/") => encoded_images.push(blob),
                    _ => notes.push("[A binary resource is not shown.]".into()),
                }
            }
            ContentBlock::ResourceLink(link) => {
                notes.push(format!("[{}: {}]", link.name, link.uri))
            }
            _ => notes.push("[Content that is neither text nor an image is not shown.]".into()),
        }
    }
    let mut images = Vec::new();
    for encoded in encoded_images {
        let data = BASE64_STANDARD.decode(encoded).unwrap_or_default();
        match store.save(session, data.into(), images.len()).await {
            Ok(image) => images.push(image),
            Err(problem) => notes.push(format!("[An image is not shown: {problem}.]")),
        }
    }
    // A server that sends both text and structured content puts the same data in each.
    if texts.is_empty() {
        texts.extend(result.structured_content.map(|value| value.to_string()));
    }
    texts.append(&mut notes);
    ToolOutput {
        text: texts.join("\n"),
        images,
        is_error: result.is_error.unwrap_or(false),
        ..Default::default()
    }
}
