//! A file's text, and how to store it again in the form that it had.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE};

use crate::lines::{self, LineEnd};

pub struct TextFile<'a> {
    /// UTF-8 without the mark. A file with bytes that are not UTF-8 keeps those bytes here.
    pub(crate) text: Cow<'a, [u8]>,
    /// The byte order mark, or nothing.
    mark: &'a [u8],
    pub(crate) encoding: &'static Encoding,
    pub(crate) is_malformed: bool,
}

impl<'a> TextFile<'a> {
    pub fn decode(bytes: &'a [u8]) -> Self {
        let (decoded, encoding, is_malformed) = UTF_8.decode(bytes);
        let (mark, body) = bytes.split_at(Encoding::for_bom(bytes).map_or(0, |(_, size)| size));
        let text =
            if encoding == UTF_8 { body.into() } else { decoded.into_owned().into_bytes().into() };
        Self { text, mark, encoding, is_malformed }
    }

    pub fn encode(&self) -> Vec<u8> {
        if self.encoding == UTF_8 {
            return [self.mark, &self.text[..]].concat();
        }
        let to_bytes = if self.encoding == UTF_16BE { u16::to_be_bytes } else { u16::to_le_bytes };
        let mut bytes = self.mark.to_vec();
        bytes.extend(self.text().encode_utf16().flat_map(to_bytes));
        bytes
    }

    pub fn is_binary(&self) -> bool {
        crate::is_binary(&self.text)
    }

    /// Whether some bytes are not valid in the file's encoding.
    pub fn is_malformed(&self) -> bool {
        self.is_malformed
    }

    /// The text, with U+FFFD for invalid bytes.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.text)
    }

    /// The text as `read` shows it, with LF for every line end and U+FFFD for invalid bytes.
    pub fn shown(&self) -> String {
        String::from_utf8_lossy(&lines::with_lf(&self.text)).into_owned()
    }

    /// Replaces the whole text, and keeps the encoding, the mark and the line ends. Returns the
    /// names of those that make the file differ from `new` in plain UTF-8.
    pub fn overwrite(&mut self, new: &str) -> Vec<String> {
        let body = self.without_mark(new);
        let usual = LineEnd::usual(&self.text);
        let mut text = Vec::with_capacity(body.len());
        lines::append_like(&mut text, body.as_bytes(), &self.text, usual);

        let mut kept = Vec::new();
        if self.encoding != UTF_8 {
            kept.push(format!("{} encoding", self.encoding.name()));
        } else if !self.mark.is_empty() && body == new {
            kept.push("byte order mark".into());
        }
        if text != body.as_bytes() {
            let is_uniform = lines::lines(&text).all(|(_, end)| end.is_none_or(|end| end == usual));
            let kind = match usual {
                LineEnd::CrLf if is_uniform => "CRLF",
                LineEnd::Cr if is_uniform => "CR",
                _ => "mixed",
            };
            kept.push(format!("{kind} line ends"));
        }
        self.text = text.into();
        self.is_malformed = false;
        kept
    }

    /// Text that was copied from the start of the file by a program may include the mark.
    pub(crate) fn without_mark<'t>(&self, text: &'t str) -> &'t str {
        if self.mark.is_empty() { text } else { text.strip_prefix('\u{feff}').unwrap_or(text) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overwritten(old: &[u8], new: &str) -> (Vec<u8>, String) {
        let mut file = TextFile::decode(old);
        let kept = file.overwrite(new).join(", ");
        (file.encode(), kept)
    }

    #[test]
    fn overwriting_keeps_the_mark_and_the_line_ends() {
        for (old, new, expected, kept) in [
            ("a\n", "x\ny\n", "x\ny\n", ""),
            ("a\n", "x\r\ny\n", "x\r\ny\n", ""),
            ("a\r\n", "x\ny", "x\r\ny", ""),
            ("a\rb\r", "x\n\ny\n", "x\r\ry\r", "CR line ends"),
            ("a\r\nb\r\n", "x\r\ny\n", "x\r\ny\r\n", "CRLF line ends"),
            ("\u{feff}a\n", "x\n", "\u{feff}x\n", "byte order mark"),
            ("\u{feff}a\n", "\u{feff}x\n", "\u{feff}x\n", ""),
            ("a\r\nb\nc\n", "x\nb\nz\n", "x\r\nb\nz\n", "mixed line ends"),
            ("a\nb\r\nc\nd\r\ne\n", "0\na\nb\nc\nd\ne\n1\n", "0\na\nb\r\nc\nd\r\ne\n1\n", "mixed"),
            ("1%\r2%\r3%\rdone\n", "new\nlog\n", "new\nlog\n", ""),
        ] {
            let (bytes, names) = overwritten(old.as_bytes(), new);
            assert_eq!(String::from_utf8(bytes).unwrap(), expected);
            assert_eq!(names.is_empty(), expected == new, "{old:?}");
            assert!(names.starts_with(kept), "{old:?}: {names}");
        }
    }

    #[test]
    fn utf16_stays_utf16_in_its_byte_order() {
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(to_bytes));
            let (bytes, kept) = overwritten(&utf16("\u{feff}a\r\n"), "é𝄞\n");
            assert_eq!(bytes, utf16("\u{feff}é𝄞\r\n"));
            assert!(kept.starts_with("UTF-16") && kept.ends_with("CRLF line ends"), "{kept}");
        }
    }
}
