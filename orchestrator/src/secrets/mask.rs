//! Finds secrets in text, and replaces them with placeholders.
//!
//! Each line of a secret gets its own placeholder, so line numbers are preserved and a line can be
//! restored alone. A placeholder's tag is a keyed hash of exactly the bytes that it replaces.

mod forms;

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use berth_machine::features::placeholders::{self, TAG_DIGITS};

use super::{cuts, formats};

/// Finds a session's secret values, and well-known key formats.
pub struct Mask {
    /// Every form that a value may be printed in, with its secret's name.
    pub(super) values: Vec<(String, String)>,
    searcher: Option<AhoCorasick>,
    tag_key: [u8; 32],
}

#[derive(Clone)]
pub(super) struct Found<'a> {
    /// The start of the text that identifies the secret, such as a private key's header.
    pub start: usize,
    /// What to hide.
    pub range: Range<usize>,
    pub label: &'a str,
}

pub(super) struct Findings<'a> {
    pub values: Vec<Found<'a>>,
    pub keys: Vec<Found<'a>>,
    /// The offset from which the bytes may be the start of a secret, depending on what follows.
    pub undecided: usize,
    /// The offset from which a stream holds bytes back. It can be before `undecided`, since what
    /// follows base64 can show that it is a key.
    pub held: usize,
}

impl Mask {
    /// `secrets` are names and values.
    pub fn new<'a>(
        tag_key: [u8; 32],
        secrets: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Self {
        let mut values = Vec::new();
        for (name, secret) in secrets {
            values.extend(forms::of(secret).into_iter().map(|form| (form, name.to_owned())));
        }
        values.sort();
        values.dedup_by(|later, earlier| later.0 == earlier.0);
        // The quickest kind to build, since a mask is used for only one call.
        let mut builder = AhoCorasick::builder();
        builder.kind(Some(AhoCorasickKind::NoncontiguousNFA));
        let patterns = values.iter().map(|(value, _)| value);
        let build = || builder.build(patterns).expect("vaults are far below the searcher's limit");
        Self { searcher: (!values.is_empty()).then(build), values, tag_key }
    }

    /// Masking a text twice is the same as masking it once.
    pub fn text(&self, text: &mut String) {
        let hidden = self.hidden(text, Vec::new());
        if !hidden.is_empty() {
            *text = self.replace_in(text, &hidden);
        }
    }

    /// Masks text that may have been cut off at its end.
    pub fn excerpt(&self, text: &str, is_cut: bool) -> String {
        let rest = if is_cut { cuts::before(self, text, text.len()) } else { None };
        self.replace_in(text, &self.hidden(text, Vec::from_iter(rest)))
    }

    /// Masks consecutive lines. `cut` at either end of a line marks that it was truncated there.
    pub fn lines(&self, lines: &[&str], cut: char) -> Vec<String> {
        let (text, mut fragments, mut start) = (lines.join("\n"), Vec::new(), 0);
        for line in lines {
            if line.starts_with(cut) {
                fragments.extend(cuts::after(self, &text, start + cut.len_utf8()));
            }
            if let Some(kept) = line.strip_suffix(cut) {
                fragments.extend(cuts::before(self, &text, start + kept.len()));
            }
            start += line.len() + 1;
        }
        let masked = self.replace_in(&text, &self.hidden(&text, fragments));
        masked.split('\n').map(String::from).collect()
    }

    /// Masks with a `*` for each byte, as a stream of the same text is masked.
    pub fn stars(&self, text: &mut String) {
        for Found { range, .. } in self.hidden(text, Vec::new()) {
            text.replace_range(range.clone(), &"*".repeat(range.len()));
        }
    }

    /// The ranges of `text` that get a placeholder, in order, including those in `more`.
    pub(super) fn hidden<'a>(&'a self, text: &str, more: Vec<Found<'a>>) -> Vec<Found<'a>> {
        let Findings { values, keys, .. } = self.find(text.as_bytes(), 0);
        let mut found = [values, keys, more, cuts::at_gaps(self, text)].concat();
        if !found.is_empty() {
            // Skip matches inside an existing placeholder, whose own text may contain a short
            // value.
            let masked = Vec::from_iter(
                placeholders::find(text).filter(|it| !it.tag.is_empty()).map(|it| it.range),
            );
            found.retain(|Found { range, .. }| {
                let next = masked.partition_point(|masked| masked.end < range.end);
                masked.get(next).is_none_or(|masked| masked.start > range.start)
            });
        }
        by_line(text.as_bytes(), found)
    }

    pub(super) fn find(&self, bytes: &[u8], from: usize) -> Findings<'_> {
        let end = bytes.len();
        let mut findings =
            Findings { values: Vec::new(), keys: Vec::new(), undecided: end, held: end };
        // Matches arrive ordered by their ends. Overlapping ones are merged to keep the list short.
        for found in self.searcher.iter().flat_map(|searcher| searcher.find_overlapping_iter(bytes))
        {
            let (mut start, mut label) = (found.start(), &*self.values[found.pattern()].1);
            if let Some(last) = findings.values.pop_if(|last| last.range.end > start)
                && last.start < start
            {
                (start, label) = (last.start, last.label);
            }
            findings.values.push(Found { start, range: start..found.end(), label });
        }
        for (value, _) in &self.values {
            if let Some(at) = cut_off(bytes, value.as_bytes()).find(|at| *at >= from) {
                findings.undecided_from(at);
            }
        }
        formats::find(bytes, from, &mut findings);
        findings
    }

    pub(super) fn tag(&self, secret: &[u8]) -> String {
        blake3::keyed_hash(&self.tag_key, secret).to_hex()[..TAG_DIGITS].into()
    }

    /// `bytes[part]` with placeholders. `hidden` must be in order and within `part`.
    pub(super) fn replace(&self, bytes: &[u8], part: Range<usize>, hidden: &[Found]) -> Vec<u8> {
        let (mut masked, mut copied) = (Vec::with_capacity(part.len()), part.start);
        for Found { range, label, .. } in hidden {
            masked.extend(&bytes[copied..range.start]);
            masked.extend(placeholders::format(label, &self.tag(&bytes[range.clone()])).bytes());
            copied = range.end;
        }
        masked.extend(&bytes[copied..part.end]);
        masked
    }

    fn replace_in(&self, text: &str, hidden: &[Found]) -> String {
        String::from_utf8_lossy(&self.replace(text.as_bytes(), 0..text.len(), hidden)).into()
    }
}

impl Findings<'_> {
    pub fn undecided_from(&mut self, at: usize) {
        self.undecided = self.undecided.min(at);
        self.hold_from(at);
    }

    pub fn hold_from(&mut self, at: usize) {
        self.held = self.held.min(at);
    }
}

/// Merges overlapping ranges, then splits them into lines with surrounding white space trimmed.
pub(super) fn by_line<'a>(bytes: &[u8], mut found: Vec<Found<'a>>) -> Vec<Found<'a>> {
    // The sort is stable, so a vault's name for a key wins over its format's.
    found.sort_by_key(|found| found.range.start);
    found.dedup_by(|later, earlier| {
        let overlaps = later.range.start < earlier.range.end;
        if overlaps {
            earlier.range.end = earlier.range.end.max(later.range.end);
        }
        overlaps
    });
    let mut lines = Vec::new();
    for Found { start, range, label } in found {
        let mut at = range.start;
        for line in bytes[range].split_inclusive(|byte| b"\r\n".contains(byte)) {
            let first = at + line.len() - line.trim_ascii_start().len();
            let range = first..first + line.trim_ascii().len();
            if !range.is_empty() {
                lines.push(Found { start, range, label });
            }
            at += line.len();
        }
    }
    lines
}

/// The offsets from which the rest of `bytes` is a proper prefix of `pattern`.
pub(super) fn cut_off(bytes: &[u8], pattern: &[u8]) -> impl Iterator<Item = usize> {
    let first = (bytes.len() + 1).saturating_sub(pattern.len());
    (first..bytes.len()).filter(|at| pattern.starts_with(&bytes[*at..]))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn mask(secrets: &[&str]) -> Mask {
        Mask::new([7; 32], secrets.iter().map(|secret| ("NAME", *secret)))
    }

    pub fn masked(secrets: &[&str], text: &str) -> String {
        let mut text = text.into();
        mask(secrets).text(&mut text);
        text
    }

    /// Replaces each placeholder with `#`.
    pub fn outline(text: &str) -> String {
        placeholders::find(text).fold(text.into(), |text: String, it| text.replace(it.text, "#"))
    }

    pub fn made_up(length: usize, seed: u64) -> String {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..length).map(|_| random.alphanumeric()).collect()
    }

    pub fn pem() -> String {
        let body = [made_up(64, 1), made_up(64, 2), "Qz==".into()].join("\n");
        format!("-----BEGIN EC PRIVATE KEY-----\n{body}\n-----END EC PRIVATE KEY-----\n")
    }

    #[test]
    fn values_are_hidden_where_they_overlap_and_in_json() {
        let shown = |secrets: &[&str], text| outline(&masked(secrets, text));
        assert_eq!(shown(&["abcdefgh", "efghijkl"], "<abcdefghijkl>"), "<#>");
        assert_eq!(
            shown(&["pa\"ss\\word"], r#"{"a":"pa\"ss\\word"}"#),
            r#"{"a":"#.to_owned() + "\"#\"}"
        );
        assert_eq!(shown(&["pässwort"], "é pässwort é"), "é # é");
        assert_eq!(shown(&["one\n  two\n\nend"], "one\r\n  two\r\n\r\nend"), "#\r\n  #\r\n\r\n#");
    }

    #[test]
    fn a_placeholder_depends_on_the_value_and_on_the_key() {
        let secrets = ["password-1", "password-2"];
        let [one, two] = secrets.map(|secret| masked(&secrets, secret));
        assert!(one.starts_with("[masked-secret:NAME:") && one != two, "{one} {two}");
        assert_eq!(masked(&secrets[..1], secrets[0]), one);
        let mut other = secrets[0].into();
        Mask::new([8; 32], [("NAME", secrets[0])]).text(&mut other);
        assert_ne!(other, one);
    }

    #[test]
    fn a_placeholder_is_not_masked_again() {
        let once = masked(&["d-secret"], "a d-secret");
        assert_eq!(masked(&["d-secret"], &once), once);
    }

    #[test]
    fn a_private_key_has_the_same_placeholders_however_it_is_shown() {
        let tags = |text: &str| {
            Vec::from_iter(placeholders::find(&masked(&[], text)).map(|it| it.tag.to_owned()))
        };
        let numbered = pem().lines().zip(9..).map(|(it, n)| format!("{n:>6}\t{it}\n")).collect();
        assert_eq!(tags(&pem()).len(), 3);
        for shown in [numbered, pem().replace('\n', "\r\n"), serde_json::to_string(&pem()).unwrap()]
        {
            assert_eq!(tags(&shown), tags(&pem()), "{shown}");
        }
    }
}
