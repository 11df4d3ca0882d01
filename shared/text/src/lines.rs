//! Splits text into lines, and gives new text the line ends of the text that it replaces.

use std::borrow::Cow;
use std::collections::HashMap;

use memchr::{memchr, memchr_iter, memchr2};

/// How many replaced lines are remembered by their text, which bounds the memory for that.
const MAX_REMEMBERED_LINES: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LineEnd {
    Lf,
    CrLf,
    Cr,
}

impl LineEnd {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Lf => "\n",
            Self::CrLf => "\r\n",
            Self::Cr => "\r",
        }
    }

    /// The end for a line that is added to `text`. A lone CR beside other ends is usually a
    /// redrawn line, so it is chosen only if there is no other kind.
    pub(crate) fn usual(text: &[u8]) -> Self {
        if memchr(b'\r', text).is_none() {
            return Self::Lf;
        }
        let count = |kind| lines(text).filter(|(_, end)| *end == Some(kind)).count();
        match (count(Self::Lf), count(Self::CrLf)) {
            (0, 0) => Self::Cr,
            (lf, crlf) if crlf >= lf => Self::CrLf,
            _ => Self::Lf,
        }
    }
}

/// Each line and its end. Only the last may have none.
pub fn lines(mut text: &[u8]) -> impl Iterator<Item = (&[u8], Option<LineEnd>)> {
    std::iter::from_fn(move || {
        let (line, rest) = text.split_at(memchr2(b'\r', b'\n', text).unwrap_or(text.len()));
        let end = match rest {
            [] if line.is_empty() => return None,
            [] => None,
            [b'\r', b'\n', ..] => Some(LineEnd::CrLf),
            [b'\r', ..] => Some(LineEnd::Cr),
            _ => Some(LineEnd::Lf),
        };
        text = &rest[end.map_or(0, |end| end.as_str().len())..];
        Some((line, end))
    })
}

/// The same lines as [`lines`], each including its end.
pub fn lines_with_ends(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = text;
    lines(text).map(move |(line, end)| {
        let (line, after) = rest.split_at(line.len() + end.map_or(0, |end| end.as_str().len()));
        rest = after;
        line
    })
}

/// The text with every line end as LF.
pub(crate) fn with_lf(text: &[u8]) -> Cow<'_, [u8]> {
    if memchr(b'\r', text).is_none() {
        return text.into();
    }
    let mut plain = Vec::with_capacity(text.len());
    for (line, end) in lines(text) {
        plain.extend_from_slice(line);
        plain.extend(end.map(|_| b'\n'));
    }
    plain.into()
}

/// Appends `more` without letting a lone CR and an LF, which are two line ends, become one CRLF.
pub(crate) fn append(text: &mut Vec<u8>, more: &[u8]) {
    if text.ends_with(b"\r") && more.starts_with(b"\n") {
        text.push(b'\r');
    }
    text.extend_from_slice(more);
}

/// Appends `new`, which replaces `old`. Each LF in it becomes the end that its line had in `old`,
/// or `usual` for an added line. A CR or CRLF in it stays as it is.
pub(crate) fn append_like(text: &mut Vec<u8>, new: &[u8], old: &[u8], usual: LineEnd) {
    let mut ends = ends_like(new, old, usual).into_iter();
    for (line, given) in lines(new) {
        text.extend_from_slice(line);
        if let (Some(given), Some(kept)) = (given, ends.next()) {
            append(text, if given == LineEnd::Lf { kept } else { given }.as_str().as_bytes());
        }
    }
}

fn ends_like(new: &[u8], old: &[u8], usual: LineEnd) -> Vec<LineEnd> {
    let old_ends = Vec::from_iter(lines(old).filter_map(|(_, end)| end));
    let (new_plain, old_plain) = (with_lf(new), with_lf(old));
    let count = |text: &[u8]| memchr_iter(b'\n', text).count();
    let mut ends = vec![usual; count(&new_plain)];
    if old_ends.iter().all(|end| *end == usual) {
        return ends;
    }

    // The lines before the first change and after the last are paired by their position.
    let head = new_plain.iter().zip(old_plain.iter()).take_while(|(a, b)| a == b).count();
    let from_end = new_plain[head..].iter().rev().zip(old_plain[head..].iter().rev());
    let tail = from_end.take_while(|(a, b)| a == b).count();
    let before = count(&new_plain[..head]);
    let after = count(&new_plain[new_plain.len() - tail..]);
    let (new_after, old_after) = (ends.len() - after, old_ends.len() - after);
    ends[..before].copy_from_slice(&old_ends[..before]);
    ends[new_after..].copy_from_slice(&old_ends[old_after..]);

    // Those between are paired by their text, or else by their position if no line was added or
    // removed. A lone CR belongs to the line that it redraws, so it is not passed on.
    let is_same_length = ends.len() == old_ends.len();
    let between = lines(old).take(old_after).skip(before).take(MAX_REMEMBERED_LINES);
    let known: HashMap<&[u8], Option<LineEnd>> = between.collect();
    let mut in_place = lines(old).skip(before);
    for (end, (line, _)) in ends[before..new_after].iter_mut().zip(lines(new).skip(before)) {
        let (old_line, old_end) = if is_same_length { in_place.next() } else { None }.unzip();
        let by_text = if old_line == Some(line) { old_end } else { known.get(line).copied() };
        let by_position = old_end.flatten().filter(|end| *end != LineEnd::Cr);
        *end = by_text.flatten().or(by_position).unwrap_or(usual);
    }
    ends
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_keeps_its_own_end_and_new_text_gets_no_stray_cr() {
        for (old, new, expected) in [
            ("10%\r100%\ndone\n", "a\nb\nc\n", "a\nb\nc\n"),
            ("a\r\nb\nc\n", "z\na\nb\n", "z\r\na\r\nb\n"),
            ("a\r\nb\nc\r\n", "a\nB\nC\n", "a\r\nB\nC\r\n"),
        ] {
            let mut text = Vec::new();
            append_like(&mut text, new.as_bytes(), old.as_bytes(), LineEnd::usual(old.as_bytes()));
            assert_eq!(String::from_utf8(text).unwrap(), expected);
        }
    }

    #[test]
    fn a_line_ends_with_lf_crlf_or_a_lone_cr() {
        let split = Vec::from_iter(lines_with_ends("a\nb\r\nc\r\r\né".as_bytes()));
        assert_eq!(split, ["a\n", "b\r\n", "c\r", "\r\n", "é"].map(str::as_bytes));
        assert_eq!(lines_with_ends(b"").count(), 0);
    }
}
