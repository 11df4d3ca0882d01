//! Collects the part of an output stream that no call has returned yet, within a bounded size.

use crate::secrets::{Flow, Mask};

/// How much of each end is kept.
const END_BYTES: usize = 512 << 10;

pub struct Unread {
    head: Vec<u8>,
    /// How many bytes are missing between `head` and `tail`.
    omitted: u64,
    tail: Vec<u8>,
    /// The offset after the last byte.
    end: i64,
}

impl Unread {
    pub fn starting_at(offset: i64) -> Self {
        Self { head: Vec::new(), omitted: 0, tail: Vec::new(), end: offset }
    }

    /// `offset` jumps ahead where the sandbox no longer has the bytes.
    pub fn push(&mut self, offset: i64, data: &[u8]) {
        if offset > self.end {
            self.drop_from_tail(self.tail.len());
            self.omitted = self.omitted.saturating_add(offset.abs_diff(self.end));
        }
        self.end = offset.saturating_add(data.len() as i64);
        let room = if self.omitted == 0 { END_BYTES - self.head.len() } else { 0 };
        let (head, tail) = data.split_at(data.len().min(room));
        self.head.extend(head);
        self.tail.extend(tail);
        self.drop_from_tail(self.tail.len().saturating_sub(END_BYTES));
    }

    /// Leaves what may be the start of a secret or of a character for the next read, and returns the
    /// offset at which that must start.
    pub fn hold_back(&mut self, mask: &Mask) -> i64 {
        self.join_ends();
        let last = if self.omitted == 0 { &mut self.head } else { &mut self.tail };
        let cut_character = last.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let mut flow = Flow::default();
        flow.push_with_placeholders(mask, last);
        let held = flow.held().max(cut_character);
        last.truncate(last.len() - held);
        self.end.saturating_sub(held as i64)
    }

    pub fn into_text(mut self) -> String {
        self.join_ends();
        let head = String::from_utf8_lossy(&self.head);
        if self.omitted == 0 {
            return head.into_owned();
        }
        // Masking knows this marker, and hides what it leaves of a secret.
        let tail = String::from_utf8_lossy(&self.tail);
        format!("{head}\n[{} bytes left out]\n{tail}", self.omitted)
    }

    fn drop_from_tail(&mut self, count: usize) {
        self.tail.drain(..count);
        self.omitted = self.omitted.saturating_add(count as u64);
    }

    fn join_ends(&mut self) {
        if self.omitted == 0 {
            self.head.append(&mut self.tail);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_output_is_whole_up_to_its_limit_and_then_keeps_both_ends() {
        let end = |letter: &str| letter.repeat(END_BYTES);
        for (middle, marker) in [("", ""), ("123", "\n[3 bytes left out]\n")] {
            let mut unread = Unread::starting_at(7);
            let printed = end("a") + middle + &end("z");
            for (index, piece) in printed.as_bytes().chunks(60_001).enumerate() {
                unread.push(7 + 60_001 * index as i64, piece);
            }
            assert!(unread.into_text() == end("a") + marker + &end("z"));
        }
    }

    #[test]
    fn bytes_that_the_sandbox_has_dropped_are_counted() {
        let mut unread = Unread::starting_at(10);
        unread.push(10, b"one");
        unread.push(20, b"two");
        unread.push(30, b"three");
        assert_eq!(unread.into_text(), "one\n[17 bytes left out]\nthree");
    }
}
