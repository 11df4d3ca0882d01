//! Checks a PDF for the usual reasons that a provider rejects one: it is truncated, encrypted or
//! has too many pages.
//!
//! The file is scanned for patterns and not parsed. That keeps the time linear in its size, and
//! bounds the total that is decompressed, however many compressed streams it has.

use std::io::Read;
use std::sync::LazyLock;

use flate2::bufread::ZlibDecoder;
use regex::bytes::Regex;

pub const MEDIA_TYPE: &str = "application/pdf";

/// The strictest provider's limit.
const MAX_PAGES: usize = 100;
const MAX_OBJECT_STREAMS: usize = 1_000;
const MAX_DECOMPRESSED_BYTES: u64 = 16 << 20;

static END: LazyLock<Regex> = LazyLock::new(|| pattern("%%EOF"));
static ENCRYPTION: LazyLock<Regex> = LazyLock::new(|| pattern(r"/Encrypt\s*(<<|\d+\s+\d+\s+R)"));
static PAGE: LazyLock<Regex> = LazyLock::new(|| pattern(r"/Type\s*/Page\b"));
/// The start of a stream of compressed objects, where most writers put the pages.
static OBJECT_STREAM: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"/Type\s*/ObjStm\b.*?stream\r?\n"));

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?s-u){text}")).expect("a valid pattern")
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PdfError {
    #[error("it is cut off")]
    Truncated,
    #[error("it is encrypted")]
    Encrypted,
    #[error("no pages were found in it")]
    NoPages,
    #[error("it has over {MAX_PAGES} pages")]
    TooManyPages,
}

pub fn is_pdf(data: &[u8]) -> bool {
    data.starts_with(b"%PDF-")
}

pub fn check(data: &[u8]) -> Result<(), PdfError> {
    if !END.is_match(&data[data.len().saturating_sub(1024)..]) {
        return Err(PdfError::Truncated);
    }
    if ENCRYPTION.is_match(data) {
        return Err(PdfError::Encrypted);
    }
    match pages(data) {
        0 => Err(PdfError::NoPages),
        1..=MAX_PAGES => Ok(()),
        _ => Err(PdfError::TooManyPages),
    }
}

fn pages(data: &[u8]) -> usize {
    let mut decompressed = Vec::new();
    let starts = Vec::from_iter(
        OBJECT_STREAM.find_iter(data).take(MAX_OBJECT_STREAMS).map(|stream| stream.end()),
    );
    for (start, end) in starts.iter().zip(starts.iter().skip(1).chain([&data.len()])) {
        let remaining = MAX_DECOMPRESSED_BYTES - decompressed.len() as u64;
        // An error is ignored, because the pages of an uncompressed stream are found in `data`
        // itself.
        drop(ZlibDecoder::new(&data[*start..*end]).take(remaining).read_to_end(&mut decompressed));
    }
    PAGE.find_iter(data).chain(PAGE.find_iter(&decompressed)).count()
}

#[cfg(test)]
mod tests {
    use flate2::bufread::ZlibEncoder;

    use super::*;

    fn pdf(body: &[u8]) -> Vec<u8> {
        [b"%PDF-1.5\n<< /Type /Pages >>\n", body, b"\n%%EOF\r\n"].concat()
    }

    fn object_stream(objects: &str) -> Vec<u8> {
        let mut stream = b"<</Type/ObjStm/Filter/FlateDecode>>\nstream\r\n".to_vec();
        ZlibEncoder::new(objects.as_bytes(), <_>::default()).read_to_end(&mut stream).unwrap();
        [&stream[..], b"\nendstream\n"].concat()
    }

    #[test]
    fn pages_count_whether_or_not_they_are_compressed() {
        let half = object_stream(&"<</Type/Page>>".repeat(50)).repeat(2);
        assert_eq!(check(&pdf(&half)), Ok(()));
        let one_more = [&half[..], b"<< /Type /Page >>"].concat();
        assert_eq!(check(&pdf(&one_more)), Err(PdfError::TooManyPages));
    }

    #[test]
    fn each_problem_is_named() {
        assert_eq!(check(b"%PDF-1.4 /Type /Page"), Err(PdfError::Truncated));
        assert_eq!(check(&pdf(b"/Type /Page /Encrypt 9 0 R")), Err(PdfError::Encrypted));
        assert_eq!(check(&pdf(b"")), Err(PdfError::NoPages));
    }
}
