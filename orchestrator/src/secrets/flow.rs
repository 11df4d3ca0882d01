//! Masks a stream that arrives in chunks. A tail that may be the start of a secret is held back, so
//! the output does not depend on chunk boundaries. [`super::formats::pem`] has one exception.

use super::formats::CONTEXT_BYTES;
use super::mask::{Findings, Mask, by_line};

/// The masking state of one stream. Do not mix the two push methods on it.
#[derive(Default)]
pub struct Flow {
    /// Unmasked bytes: first `context` bytes that have been released, then those held back.
    tail: Vec<u8>,
    context: usize,
    /// How many bytes at the start of `tail` belong to a secret that began before it.
    carried_over: usize,
    has_masked: bool,
}

impl Flow {
    /// Takes the next bytes, and returns those that are now safe to show. Each hidden byte becomes
    /// `*`, so offsets are preserved.
    pub fn push(&mut self, mask: &Mask, more: &[u8]) -> Vec<u8> {
        self.tail.extend(more);
        let findings = mask.find(&self.tail, self.context);
        // After `finish`, the start of a secret may have been released already.
        self.release(findings.held.max(self.context), findings)
    }

    /// Like [`Self::push`] with placeholders, so the output's length differs from the input's.
    pub fn push_with_placeholders(&mut self, mask: &Mask, more: &[u8]) -> Vec<u8> {
        self.tail.extend(more);
        let Findings { values, keys, held: mut end, .. } = mask.find(&self.tail, self.context);
        let mut found = [values, keys].concat();
        found.retain(|found| found.start >= self.context);
        // A placeholder depends on the whole secret, so a secret is never released in parts.
        found.sort_by_key(|found| found.start);
        for found in found.iter().rev() {
            if found.start < end && end < found.range.end {
                end = found.start;
            }
        }
        found.retain(|found| found.start < end);
        let shown = mask.replace(&self.tail, self.context..end, &by_line(&self.tail, found));
        self.advance(end);
        shown
    }

    /// Returns the held-back bytes, at the end of the stream or when it has paused.
    pub fn finish(&mut self, mask: &Mask) -> Vec<u8> {
        self.release(self.tail.len(), mask.find(&self.tail, self.context))
    }

    pub fn held(&self) -> usize {
        self.tail.len() - self.context
    }

    /// Whether any byte has become a `*`.
    pub fn has_masked(&self) -> bool {
        self.has_masked
    }

    fn release(&mut self, end: usize, Findings { values, keys, .. }: Findings) -> Vec<u8> {
        let (mut shown, mut carried_over) = (self.tail.clone(), 0);
        let found = values.into_iter().chain(keys).filter(|found| found.start < end);
        for range in found.map(|found| found.range).chain(std::iter::once(0..self.carried_over)) {
            carried_over = carried_over.max(range.end);
            shown[range].iter_mut().filter(|byte| **byte != b'\n').for_each(|byte| *byte = b'*');
        }
        let shown = shown[self.context..end].to_vec();
        self.has_masked |= shown != self.tail[self.context..end];
        self.carried_over = carried_over.saturating_sub(self.advance(end));
        shown
    }

    /// Drops the released bytes, except for the context. Returns how many were dropped.
    fn advance(&mut self, end: usize) -> usize {
        let dropped = end.saturating_sub(CONTEXT_BYTES);
        self.tail.drain(..dropped);
        self.context = end - dropped;
        dropped
    }
}

#[cfg(test)]
mod tests {
    use super::super::mask::tests::{made_up, mask, pem};
    use super::*;

    #[test]
    fn masking_does_not_depend_on_chunk_boundaries() {
        let mask = mask(&["abababab", "babXghp_12", "two\nlines é", "Z7 sk-ant"]);
        let (noise, pem) = (made_up(16, 1), pem());
        let parts = [
            "ab",
            "b",
            "X",
            "ghp_",
            "12",
            "AKIA",
            "Q3W5E7Z7",
            " ",
            "sk-",
            "ant",
            "-",
            r"\n",
            "two\nlines é",
            "://u:",
            "@",
            &noise,
            &pem,
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut text: String = (0..30)
                .map(|_| parts[random.usize(..parts.len())].repeat(random.usize(1..5)))
                .collect();
            text += " .\n\n\n\n\n.";
            // Skip text that forms a key's line with no armour, whose start may be shown: see
            // `pem`.
            let lines = mask.hidden(&text, Vec::new());
            if lines
                .iter()
                .any(|it| it.label == "private-key" && !pem.contains(&text[it.range.clone()]))
            {
                continue;
            }
            let [mut stars, mut labels]: [(Flow, Vec<u8>); 2] = Default::default();
            for piece in text.as_bytes().chunks(random.usize(1..40)) {
                stars.1.extend(stars.0.push(&mask, piece));
                labels.1.extend(labels.0.push_with_placeholders(&mask, piece));
            }
            let (mut starred, mut labelled) = (text.clone(), text.clone());
            mask.stars(&mut starred);
            mask.text(&mut labelled);
            assert_eq!(String::from_utf8_lossy(&stars.1), starred, "{text:?}");
            assert_eq!(String::from_utf8_lossy(&labels.1), labelled, "{text:?}");
            assert_eq!(stars.0.has_masked(), starred != text);
        }
    }

    #[test]
    fn a_stream_holds_back_only_what_may_be_a_secret() {
        let (mask, mut flow) = (mask(&["hunter2hunter2"]), Flow::default());
        assert_eq!(flow.push(&mask, b"cats"), b"cats");
        assert_eq!(flow.push(&mask, b" hunt"), b" ");
        assert_eq!(flow.push(&mask, b"ed sk-"), b"hunted ");
        assert_eq!(flow.push(&mask, &[b'a'; 600]).len(), 603);
    }
}
