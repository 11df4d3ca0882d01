//! The images and documents of a request. One that cannot be sent is replaced by a short text.
//!
//! A request that has too many is rejected here, as the strictest provider would reject it. The
//! rejection names the oldest ones, which the session then leaves out for good.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use berth_api::v1::content_block::Block;
use berth_api::v1::{
    Document, Image, Message, MessagePart, ModelFailure, RejectionCause, RequestRejection, Role,
    Usage,
};
use bytes::Bytes;
use serde::{Serialize, Serializer};

use crate::pdf::MEDIA_TYPE as PDF;
use crate::protocol::Protocol;
use crate::{Failure, Request};

// The strictest provider takes 100 images, of 5 MiB each in base64, in a request of 32 MB.
const MAX_IMAGES: usize = 100;
const MAX_IMAGE_BYTES: usize = (5 << 20) / 4 * 3;
pub const MAX_MEDIA_BYTES: usize = 18 << 20;
// With more than `MANY_IMAGES`, it rejects any image with a side over `MAX_SIDE_AMONG_MANY`.
const MANY_IMAGES: usize = 20;
const MAX_SIDE_AMONG_MANY: usize = 2_000;
const MEDIA_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/// The content of an image or a document.
#[derive(Clone, Copy)]
pub(crate) struct Media<'a> {
    pub media_type: &'a str,
    pub data: &'a [u8],
}

/// The content that a request's model can be sent. `None` for a kind that it does not take.
pub(crate) struct Blobs<'a> {
    images: Option<&'a HashMap<String, Bytes>>,
    pdfs: Option<&'a HashMap<String, Bytes>>,
}

impl<'a> Blobs<'a> {
    pub fn of(request: &'a Request, protocol: Protocol) -> Self {
        let Request { settings, images: blobs, .. } = request;
        let is_usual = protocol != Protocol::Chat;
        Self {
            images: crate::settings::accepts_images(settings, is_usual).then_some(blobs),
            pdfs: crate::settings::accepts_pdfs(settings, is_usual).then_some(blobs),
        }
    }

    /// The image, or else the text to send to the model in its place.
    pub fn image(&self, image: &'a Image) -> Result<Media<'a>, &'static str> {
        let blobs = self.images.ok_or("[image not shown: this model does not take images]")?;
        let data = blobs.get(&image.blob_id).filter(|data| !data.is_empty());
        let data = data.ok_or("[image not shown: its data is missing]")?;
        if !MEDIA_TYPES.contains(&image.media_type.as_str()) {
            return Err("[image not shown: it is not PNG, JPEG, GIF or WebP]");
        }
        if data.len() > MAX_IMAGE_BYTES {
            return Err("[image not shown: it is larger than 3.75 MiB]");
        }
        Ok(Media { media_type: &image.media_type, data })
    }

    /// The same for a document.
    pub fn document(&self, document: &Document) -> Result<Media<'a>, &'static str> {
        let blobs = self.pdfs.ok_or("[document not shown: this model does not take PDFs]")?;
        let data = blobs.get(&document.blob_id).filter(|data| !data.is_empty());
        let data = data.ok_or("[document not shown: its data is missing]")?;
        if document.media_type != PDF {
            return Err("[document not shown: it is not a PDF]");
        }
        if data.len() > MAX_MEDIA_BYTES {
            return Err("[document not shown: it is larger than 18 MiB]");
        }
        Ok(Media { media_type: PDF, data })
    }

    fn get(&self, attachment: &Attachment<'a>) -> Option<Media<'a>> {
        match attachment.file {
            File::Image(image) => self.image(image).ok(),
            File::Document(document) => self.document(document).ok(),
        }
    }
}

/// An image or a document, and its place in the conversation.
pub(crate) struct Attachment<'a> {
    pub part: MessagePart,
    pub blob_id: &'a str,
    file: File<'a>,
    /// Whether it came after the model's last reply.
    is_new: bool,
}

#[derive(Clone, Copy)]
enum File<'a> {
    Image(&'a Image),
    Document(&'a Document),
}

pub(crate) fn part(message: &Message, block: usize, image: Option<usize>) -> MessagePart {
    MessagePart {
        sequence: message.sequence,
        author: message.author.clone(),
        block: block as i32,
        image: image.map(|index| index as i32),
    }
}

/// From the most wanted to the least: what is new, then documents, which a task tends to be about,
/// then images. Within each, the newest comes first.
pub(crate) fn attachments(messages: &[Arc<Message>]) -> Vec<Attachment<'_>> {
    let last_reply = messages.iter().rposition(|message| message.role() == Role::Assistant);
    let mut all = Vec::new();
    for (position, message) in messages.iter().enumerate() {
        for (index, block) in message.content.iter().enumerate() {
            let mut add = |file, image| {
                let (File::Image(Image { blob_id, .. }) | File::Document(Document { blob_id, .. })) =
                    file;
                let is_new = Some(position) > last_reply;
                all.push(Attachment { part: part(message, index, image), blob_id, file, is_new });
            };
            match &block.block {
                Some(Block::Image(image)) => add(File::Image(image), None),
                Some(Block::Document(document)) => add(File::Document(document), None),
                Some(Block::ToolResult(result)) => {
                    for (number, image) in result.images.iter().enumerate() {
                        add(File::Image(image), Some(number));
                    }
                }
                _ => {}
            }
        }
    }
    all.reverse();
    all.sort_by_key(|it| (!it.is_new, !it.is_new && matches!(it.file, File::Image(_))));
    all
}

/// The blobs that `messages` refer to, from the most wanted to the least.
pub fn blob_ids(messages: &[Arc<Message>]) -> Vec<&str> {
    attachments(messages).into_iter().map(|attachment| attachment.blob_id).collect()
}

/// How much of the limits some media take.
#[derive(Clone, Copy, Default)]
struct Load {
    count: usize,
    bytes: usize,
    has_wide: bool,
}

impl Load {
    fn and(self, Media { data, .. }: Media) -> Self {
        let size = imagesize::blob_size(data);
        let is_wide = size.is_ok_and(|size| size.width.max(size.height) > MAX_SIDE_AMONG_MANY);
        Self {
            count: self.count + 1,
            bytes: self.bytes + data.len(),
            has_wide: self.has_wide || is_wide,
        }
    }

    /// Whether it is within the limits, once they are divided by `divisor`.
    fn fits(self, divisor: usize) -> bool {
        let max_count = if self.has_wide { MANY_IMAGES } else { MAX_IMAGES };
        self.count <= max_count / divisor && self.bytes <= MAX_MEDIA_BYTES / divisor
    }
}

/// Rejects a request whose media exceed a limit. Leaving any out breaks the prompt cache, so old
/// images go until half of each limit is free, and it does not happen again at the next image.
pub(crate) fn check_limits(request: &Request, protocol: Protocol) -> Result<(), Failure> {
    let (blobs, all) = (Blobs::of(request, protocol), attachments(&request.messages));
    if all.iter().filter_map(|it| blobs.get(it)).fold(Load::default(), Load::and).fits(1) {
        return Ok(());
    }
    let (mut kept, mut is_full, mut parts) = (Load::default(), false, Vec::new());
    for attachment in all {
        let is_old_image = !attachment.is_new && matches!(attachment.file, File::Image(_));
        let load = blobs.get(&attachment).map_or(kept, |media| kept.and(media));
        is_full |= !load.fits(if is_old_image { 2 } else { 1 });
        if is_full {
            parts.push(attachment.part);
        } else {
            kept = load;
        }
    }
    let cause = RejectionCause::TooMuchMedia.into();
    Err(Failure {
        kind: ModelFailure::Rejected,
        message: "the conversation has more images and PDFs than one request can carry".into(),
        retry_after: None,
        is_rate_limit: false,
        is_unsent: true,
        rejection: Some(Box::new(RequestRejection { cause, parts, tools: Vec::new() })),
        usage: Usage::default(),
    })
}

impl Media<'_> {
    fn base64(&self) -> impl fmt::Display {
        Base64Display::new(self.data, &BASE64_STANDARD)
    }

    pub fn as_base64<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.base64())
    }
}

/// As a `data:` URL.
impl Serialize for Media<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("data:{};base64,{}", self.media_type, self.base64()))
    }
}
