//! Decides which images and documents a request carries, within the strictest provider's limits.
//! One that cannot be sent is replaced by a short text.

use std::collections::HashMap;
use std::fmt;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use berth_api::v1::{Document, Image};
use bytes::Bytes;
use serde::{Serialize, Serializer};

use crate::pdf::MEDIA_TYPE as PDF;

// The strictest provider takes 100 images, of 5 MiB each in base64, in a request of 32 MB.
const MAX_IMAGES: usize = 100;
const MAX_IMAGE_BYTES: usize = (5 << 20) / 4 * 3;
const MAX_TOTAL_BYTES: usize = 18 << 20;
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

/// Admits media in the conversation's order. Once a limit is reached, later items are left out,
/// since dropping an earlier one would change the request's prefix.
pub(crate) struct MediaBudget<'a> {
    blobs: Option<&'a HashMap<String, Bytes>>,
    count: usize,
    bytes: usize,
    has_wide: bool,
}

impl<'a> MediaBudget<'a> {
    pub fn new(blobs: &'a HashMap<String, Bytes>, accepted: bool) -> Self {
        Self { blobs: accepted.then_some(blobs), count: 0, bytes: 0, has_wide: false }
    }

    /// The image, or else the text to send to the model in its place.
    pub fn take_image(&mut self, image: &'a Image) -> Result<Media<'a>, &'static str> {
        let blobs = self.blobs.ok_or("[image not shown: this model does not take images]")?;
        let data = blobs.get(&image.blob_id).filter(|data| !data.is_empty());
        let data = data.ok_or("[image not shown: its data is missing]")?;
        if !MEDIA_TYPES.contains(&image.media_type.as_str()) {
            return Err("[image not shown: it is not PNG, JPEG, GIF or WebP]");
        }
        if data.len() > MAX_IMAGE_BYTES {
            return Err("[image not shown: it is larger than 3.75 MiB]");
        }
        let media = self.admit(&image.media_type, data);
        media.ok_or("[image not shown: the conversation has no room for more images]")
    }

    /// The same for a document. A model that takes no images takes no PDFs either.
    pub fn take_document(&mut self, document: &Document) -> Result<Media<'a>, &'static str> {
        let blobs = self.blobs.ok_or("[document not shown: this model does not take PDFs]")?;
        let data = blobs.get(&document.blob_id).filter(|data| !data.is_empty());
        let data = data.ok_or("[document not shown: its data is missing]")?;
        if document.media_type != PDF {
            return Err("[document not shown: it is not a PDF]");
        }
        self.admit(PDF, data).ok_or("[document not shown: the conversation has no room for it]")
    }

    fn admit(&mut self, media_type: &'a str, data: &'a [u8]) -> Option<Media<'a>> {
        let size = imagesize::blob_size(data);
        let has_wide = self.has_wide
            || size.is_ok_and(|size| size.width.max(size.height) > MAX_SIDE_AMONG_MANY);
        let max_count = if has_wide { MANY_IMAGES } else { MAX_IMAGES };
        if self.count >= max_count || self.bytes + data.len() > MAX_TOTAL_BYTES {
            return None;
        }
        self.has_wide = has_wide;
        self.count += 1;
        self.bytes += data.len();
        Some(Media { media_type, data })
    }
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
