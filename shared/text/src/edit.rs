//! Replaces text in a file, and leaves every other byte as it was.

#[cfg(test)]
mod tests;

use std::ops::Range;

use encoding_rs::UTF_8;
use memchr::memmem;

use crate::TextFile;
use crate::lines::{self, LineEnd};

pub const MAX_EDITED_BYTES: usize = 32 << 20;
const MAX_LISTED_LINES: usize = 10;

#[derive(Clone, Copy)]
pub struct Replacement<'a> {
    /// An LF matches any line end. Text that has a CR is matched byte for byte.
    pub old: &'a str,
    pub new: &'a str,
    pub all: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum EditError {
    #[error("it does not occur; it must match exactly, spaces too")]
    Absent,
    /// `lines` has the line numbers of the first few.
    #[error("it occurs {count} times; add the lines around it, or set replace_all")]
    Repeated { count: usize, lines: Vec<usize> },
    #[error("it is binary, or UTF-16 with no byte order mark; change it with a program")]
    Binary,
    #[error("it is marked as UTF-16 but is not valid UTF-16; change it with a program")]
    BrokenUtf16,
    #[error(
        "it is not UTF-8, so only ASCII text in it can be replaced, with ASCII text. Edit around \
         the other characters, or use a program that opens the file in its own encoding"
    )]
    NotUtf8,
    #[error("an edited file may have {MAX_EDITED_BYTES} bytes; use sed")]
    TooLarge,
}

impl TextFile<'_> {
    /// Returns how many occurrences were replaced. After an error the text is unchanged.
    pub fn replace(&mut self, replacement: Replacement) -> Result<usize, EditError> {
        let old = self.without_mark(replacement.old);
        let new = self.without_mark(replacement.new);
        self.check_encoding(old, new)?;
        if old.is_empty() {
            return Err(EditError::Absent);
        }
        let is_exact = old.contains('\r');
        let searched = if is_exact { self.text[..].into() } else { lines::with_lf(&self.text) };
        let count = memmem::find_iter(&searched, old).count();
        if count == 0 {
            return Err(EditError::Absent);
        }
        if count > 1 && !replacement.all {
            let starts = memmem::find_iter(&searched, old).take(MAX_LISTED_LINES);
            let lines = starts.map(|start| lines::lines(&searched[..=start]).count()).collect();
            return Err(EditError::Repeated { count, lines });
        }

        // An edit that changes nothing but line ends is meant to change them.
        let changes_ends = lines::with_lf(old.as_bytes()) == lines::with_lf(new.as_bytes());
        let is_verbatim = is_exact && (changes_ends || !new.contains('\n'));
        let usual = LineEnd::usual(&self.text);
        // An exact match may end between a CR and its LF, which must then stay one line end.
        let copy: fn(&mut Vec<u8>, &[u8]) =
            if is_exact { Vec::extend_from_slice } else { lines::append };
        let mut edited = Vec::with_capacity(self.text.len());
        let mut copied = 0;
        for place in places(&self.text, &searched, old) {
            if self.may_split_a_character(place.start) {
                return Err(EditError::NotUtf8);
            }
            copy(&mut edited, &self.text[copied..place.start]);
            copied = place.end;
            if is_verbatim {
                edited.extend_from_slice(new.as_bytes());
            } else {
                lines::append_like(&mut edited, new.as_bytes(), &self.text[place], usual);
            }
            if edited.len() > MAX_EDITED_BYTES {
                return Err(EditError::TooLarge);
            }
        }
        copy(&mut edited, &self.text[copied..]);
        if edited.len() > MAX_EDITED_BYTES {
            return Err(EditError::TooLarge);
        }
        self.text = edited.into();
        Ok(count)
    }

    fn check_encoding(&self, old: &str, new: &str) -> Result<(), EditError> {
        if self.is_binary() {
            Err(EditError::Binary)
        } else if !self.is_malformed {
            Ok(())
        } else if self.encoding != UTF_8 {
            Err(EditError::BrokenUtf16)
        } else if old.is_ascii() && new.is_ascii() {
            Ok(())
        } else {
            Err(EditError::NotUtf8)
        }
    }

    /// In Shift JIS, GBK and Big5, a byte from `@` up can be the second half of a character.
    fn may_split_a_character(&self, at: usize) -> bool {
        self.is_malformed && at > 0 && !self.text[at - 1].is_ascii() && self.text[at] >= b'@'
    }
}

/// Where `old` is in `text`. `searched` is `text`, or `text` with LF for every line end.
fn places<'a>(
    text: &'a [u8],
    searched: &'a [u8],
    old: &'a str,
) -> impl Iterator<Item = Range<usize>> + 'a {
    let (mut in_text, mut in_searched) = (0, 0);
    let mut advance_to = move |offset: usize| {
        if text.len() == searched.len() {
            return offset;
        }
        for _ in in_searched..offset {
            in_text += if text[in_text..].starts_with(b"\r\n") { 2 } else { 1 };
        }
        in_searched = offset;
        in_text
    };
    let starts = memmem::find_iter(searched, old);
    starts.map(move |start| advance_to(start)..advance_to(start + old.len()))
}
