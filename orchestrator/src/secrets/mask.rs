//! Hides secrets in text and in streams.
//!
//! Each hidden byte becomes `*`. Lengths and line breaks stay, so offsets into live output mean the
//! same before and after, on every replica, and however the output was cut into pieces.

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use super::formats::{self, CONTEXT_BYTES};

/// Tools number and filter lines, so the lines of a value are hidden alone too, from this length.
const MIN_LINE_BYTES: usize = 32;

/// Finds a session's values, and well-known kinds of key. The default finds only those.
#[derive(Default)]
pub struct Mask {
    values: Vec<String>,
    searcher: Option<AhoCorasick>,
}

pub(super) struct Findings {
    values: Vec<Range<usize>>,
    /// Where each starts, and the part of it to hide.
    pub keys: Vec<(usize, Range<usize>)>,
    /// From here on, what to hide depends on bytes that have not come yet.
    undecided: usize,
}

/// Masks one stream, holding back an end that may be the start of a secret.
#[derive(Default)]
pub struct Flow {
    /// Unmasked: `context` bytes that are already out, then those held back.
    tail: Vec<u8>,
    context: usize,
    /// What must be hidden in `tail` for the sake of a secret that began before it.
    owed: usize,
}

impl Mask {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let mut values = Vec::new();
        for secret in secrets {
            let lines = secret.lines().map(str::trim).filter(|line| line.len() >= MIN_LINE_BYTES);
            values.extend(lines.chain([secret]).map(String::from).chain([in_json(secret)]));
        }
        values.sort();
        values.dedup();
        // The kind that is quickest to build, since a mask serves one call.
        let mut builder = AhoCorasick::builder();
        builder.kind(Some(AhoCorasickKind::NoncontiguousNFA));
        let build = || builder.build(&values).expect("vaults are far below the searcher's limit");
        Self { searcher: (!values.is_empty()).then(build), values }
    }

    pub fn text(&self, text: &mut String) {
        let Findings { mut values, keys, .. } = self.find(text.as_bytes(), 0);
        values.extend(keys.into_iter().map(|(_, body)| body));
        if !values.is_empty() {
            *text = String::from_utf8_lossy(&hide(text.as_bytes(), &values)).into();
        }
    }

    fn find(&self, bytes: &[u8], from: usize) -> Findings {
        let mut findings =
            Findings { values: Vec::new(), keys: Vec::new(), undecided: bytes.len() };
        formats::find(bytes, from, &mut findings);
        // They come in the order of their ends, and are joined so that there are few.
        for found in self.searcher.iter().flat_map(|searcher| searcher.find_overlapping_iter(bytes))
        {
            let touched = findings.values.pop_if(|last| last.end >= found.start());
            let start = touched.map_or(found.start(), |last| last.start.min(found.start()));
            findings.values.push(start..found.end());
        }
        for value in &self.values {
            if let Some(at) = cut_off(bytes, value.as_bytes()).find(|at| *at >= from) {
                findings.undecided_from(at);
            }
        }
        findings
    }
}

impl Findings {
    pub fn undecided_from(&mut self, at: usize) {
        self.undecided = self.undecided.min(at);
    }
}

impl Flow {
    /// Takes the next bytes, and gives those that are now safe to show.
    pub fn push(&mut self, mask: &Mask, more: &[u8]) -> Vec<u8> {
        self.tail.extend(more);
        let findings = mask.find(&self.tail, self.context);
        self.release(findings.undecided, findings)
    }

    /// Gives the rest, when no more will come.
    pub fn finish(&mut self, mask: &Mask) -> Vec<u8> {
        self.release(self.tail.len(), mask.find(&self.tail, self.context))
    }

    pub fn held(&self) -> usize {
        self.tail.len() - self.context
    }

    fn release(
        &mut self,
        end: usize,
        Findings { values: mut hidden, keys, .. }: Findings,
    ) -> Vec<u8> {
        hidden.extend(keys.into_iter().filter(|(start, _)| *start < end).map(|(_, body)| body));
        hidden.push(0..self.owed);
        let shown = hide(&self.tail, &hidden)[self.context..end].to_vec();
        let owed = hidden.iter().filter(|range| range.start <= end).map(|range| range.end).max();
        let dropped = end.saturating_sub(CONTEXT_BYTES);
        self.tail.drain(..dropped);
        (self.context, self.owed) = (end - dropped, owed.unwrap_or(0).saturating_sub(dropped));
        shown
    }
}

/// The places from which the rest of `bytes` is a start of `pattern`, but not all of it.
pub(super) fn cut_off(bytes: &[u8], pattern: &[u8]) -> impl Iterator<Item = usize> {
    let first = (bytes.len() + 1).saturating_sub(pattern.len());
    (first..bytes.len()).filter(|at| pattern.starts_with(&bytes[*at..]))
}

fn hide(bytes: &[u8], ranges: &[Range<usize>]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for range in ranges {
        bytes[range.clone()]
            .iter_mut()
            .filter(|byte| **byte != b'\n')
            .for_each(|byte| *byte = b'*');
    }
    bytes
}

/// As it stands in a tool's arguments, or in a result that is JSON.
fn in_json(value: &str) -> String {
    let escapes = [('\\', r"\\"), ('"', r#"\""#), ('\n', r"\n"), ('\r', r"\r"), ('\t', r"\t")];
    escapes
        .iter()
        .fold(value.into(), |text: String, (plain, escaped)| text.replace(*plain, escaped))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(secrets: &[&str], text: &str) -> String {
        let mut text = text.into();
        Mask::new(secrets.iter().copied()).text(&mut text);
        text
    }

    #[test]
    fn values_are_hidden_where_they_overlap_and_in_json() {
        assert_eq!(masked(&["abcdefgh", "efghijkl"], "<abcdefghijkl>"), "<************>");
        assert_eq!(masked(&["pa\"ss\\word"], r#"{"a":"pa\"ss\\word"}"#), r#"{"a":"************"}"#);
        assert_eq!(masked(&["pässwort"], "é pässwort é"), "é ********* é");
    }

    #[test]
    fn a_long_line_of_a_value_is_hidden_alone() {
        let line = "x".repeat(MIN_LINE_BYTES);
        let stars = "*".repeat(MIN_LINE_BYTES);
        assert_eq!(
            masked(&[&format!("{{\n  {line}\n}}")], &format!("{{ 2\t{line}")),
            format!("{{ 2\t{stars}")
        );
    }

    #[test]
    fn well_known_keys_keep_only_their_prefix() {
        let pem = "-----BEGIN EC PRIVATE KEY-----";
        for (prefix, length) in
            [("ghp_", 36), (r"\nsk-ant-", 95), ("=AKIA", 16), ("AIza", 35), (pem, 64)]
        {
            let with = |body: &str| format!("{prefix}{}.", body.repeat(length));
            assert_eq!(masked(&[], &with("Z")), with("*"));
        }
    }

    #[test]
    fn what_only_resembles_a_key_is_left() {
        let hash = "0123456789abcdef".repeat(2);
        for text in
            [&format!("task-{hash}"), "sk-learn", "hf_hub_download", "ASIANDEVELOPMENTBANKREPORT"]
        {
            assert_eq!(masked(&[], text), text);
        }
    }

    #[test]
    fn a_stream_is_masked_as_the_whole_is_however_it_is_cut() {
        let secrets = ["abababab", "babXghp_12", "two\nlines é", "ZZ sk-ant"];
        let parts = [
            "ab",
            "b",
            "X",
            "ghp_",
            "12",
            "AKIA",
            "ZZZZZZZZ",
            " ",
            "sk-",
            "ant",
            "-",
            r"\n",
            "two\nlines é",
        ];
        let (mask, mut random) = (Mask::new(secrets), fastrand::Rng::with_seed(1));
        for _ in 0..500 {
            let text: String = (0..30)
                .map(|_| parts[random.usize(..parts.len())].repeat(random.usize(1..5)))
                .collect();
            let (mut flow, mut shown) = (Flow::default(), Vec::new());
            for piece in text.as_bytes().chunks(random.usize(1..40)) {
                shown.extend(flow.push(&mask, piece));
            }
            shown.extend(flow.finish(&mask));
            let mut whole = text.clone();
            mask.text(&mut whole);
            assert_eq!(String::from_utf8_lossy(&shown), whole, "{text:?}");
        }
    }

    #[test]
    fn a_stream_holds_back_only_what_may_be_a_secret() {
        let (mask, mut flow) = (Mask::new(["hunter2hunter2"]), Flow::default());
        assert_eq!(flow.push(&mask, b"cats"), b"cats");
        assert_eq!(flow.push(&mask, b" hunt"), b" ");
        assert_eq!(flow.push(&mask, b"ed sk-"), b"hunted ");
        assert_eq!(flow.push(&mask, &[b'a'; 600]).len(), 603);
    }
}
