//! A bounded buffer for one output stream. It keeps the stream's beginning and its latest bytes.
//!
//! The bytes between are rendered as they are dropped, so that a line in the middle of a long
//! progress bar can still be read. Shorter output is not rendered unless it is asked for.

use std::collections::VecDeque;

use berth_terminal::Screen;
use berth_wire::MAX_PAYLOAD;
use berth_wire::message::{Chunk, Condensed, EXCERPT_END, Excerpt, Offsets};

use super::Execution;

pub const TAIL: usize = 2 << 20;
/// A chunk and its offset fit in one frame.
const MAX_CHUNK: usize = MAX_PAYLOAD - 64;
/// How much text condensed output has from each end.
const CONDENSED_END: usize = 448 << 10;
/// Condensed output ends with this many exact bytes, so that a reader can stop short of its end.
const EXACT_END: usize = 64 << 10;
const MAX_NULS_IN_TEXT: usize = 16;

#[derive(Default)]
pub struct Output {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    length: u64,
    /// Everything before `tail`, once any bytes have been dropped.
    earlier: Option<Box<Screen>>,
}

impl Execution {
    pub fn condense(&self, since: Offsets) -> Condensed {
        let state = self.state.borrow();
        let [stdout, stderr] = &state.outputs;
        Condensed {
            stdout: stdout.condense(since.stdout).into(),
            stderr: stderr.condense(since.stderr).into(),
            lengths: Offsets { stdout: stdout.length, stderr: stderr.length },
        }
    }
}

impl Output {
    pub fn append(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        let (head, rest) = bytes.split_at(bytes.len().min(EXCERPT_END - self.head.len()));
        self.head.extend_from_slice(head);
        for piece in rest.chunks(TAIL) {
            self.drop_oldest((self.tail.len() + piece.len()).saturating_sub(TAIL));
            self.tail.extend(piece);
        }
    }

    fn drop_oldest(&mut self, count: usize) {
        if count == 0 {
            return;
        }
        let earlier = self.earlier.get_or_insert_with(|| {
            let mut screen = Screen::new(CONDENSED_END);
            feed(&mut screen, &self.head);
            screen.into()
        });
        let (first, second) = self.tail.as_slices();
        feed(earlier, &first[..count.min(first.len())]);
        feed(earlier, &second[..count.saturating_sub(first.len())]);
        self.tail.drain(..count);
    }

    /// Output that draws the same text as the bytes from `offset` on, and is at most about 1 MiB.
    fn condense(&self, offset: u64) -> Vec<u8> {
        let tail_start = self.length - self.tail.len() as u64;
        let tail = self
            .copy_tail(offset.clamp(tail_start, self.length).abs_diff(tail_start) as usize, TAIL);
        let (mut screen, bytes, since) = match &self.earlier {
            Some(earlier) if offset < tail_start => (Screen::clone(earlier), tail, offset),
            _ => {
                let head = &self.head[offset.min(self.head.len() as u64) as usize..];
                (Screen::new(CONDENSED_END), [head, &tail].concat(), 0)
            }
        };
        if bytes.len() <= 2 * EXCERPT_END {
            return bytes;
        }
        let (older, end) = bytes.split_at(bytes.len() - EXACT_END);
        older.chunks(EXACT_END).for_each(|piece| feed(&mut screen, piece));
        [&screen.condense(since), end].concat()
    }

    /// The stream's total length, including bytes that are no longer kept.
    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn size(&self) -> usize {
        let earlier = self.earlier.as_ref().map_or(0, |screen| screen.size());
        self.head.capacity() + self.tail.capacity() + earlier
    }

    /// The first kept bytes at or after `offset`.
    pub fn chunk_from(&self, offset: u64) -> Option<Chunk> {
        if offset >= self.length {
            return None;
        }
        if offset < self.head.len() as u64 {
            let rest = &self.head[offset as usize..];
            return Some(Chunk { offset, data: rest[..rest.len().min(MAX_CHUNK)].to_vec().into() });
        }
        let tail_start = self.length - self.tail.len() as u64;
        let offset = offset.max(tail_start);
        Some(Chunk {
            offset,
            data: self.copy_tail((offset - tail_start) as usize, MAX_CHUNK).into(),
        })
    }

    pub fn excerpt(&self) -> Excerpt {
        let mut head = self.head.clone();
        let mut tail = self.copy_tail(self.tail.len().saturating_sub(EXCERPT_END), EXCERPT_END);
        let omitted = self.length - (head.len() + tail.len()) as u64;
        if omitted == 0 {
            head.append(&mut tail);
        }
        Excerpt { head, omitted, tail }
    }

    fn copy_tail(&self, start: usize, limit: usize) -> Vec<u8> {
        let end = self.tail.len().min(start + limit);
        let (first, second) = self.tail.as_slices();
        let split = first.len();
        let first = &first[start.min(split)..end.min(split)];
        [first, &second[start.saturating_sub(split)..end.saturating_sub(split)]].concat()
    }
}

/// Rendering binary data, such as an archive on its way to a client, would only slow it down.
fn feed(screen: &mut Screen, bytes: &[u8]) {
    if memchr::memchr_iter(0, bytes).nth(MAX_NULS_IN_TEXT).is_some() {
        screen.feed_unrendered(bytes);
    } else {
        screen.feed(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written_in_pieces(length: usize) -> (Vec<u8>, Output) {
        let bytes: Vec<u8> =
            (0..251).collect::<Vec<u8>>().repeat(length / 251 + 1)[..length].into();
        let mut output = Output::default();
        bytes.chunks(60_001).for_each(|piece| output.append(piece));
        (bytes, output)
    }

    #[test]
    fn an_excerpt_is_whole_up_to_its_limit_and_then_keeps_both_ends() {
        let (bytes, output) = written_in_pieces(2 * EXCERPT_END);
        assert!(output.excerpt() == Excerpt { head: bytes, omitted: 0, tail: Vec::new() });

        for omitted in [1, 3 * TAIL] {
            let (bytes, output) = written_in_pieces(2 * EXCERPT_END + omitted);
            let head = bytes[..EXCERPT_END].into();
            let tail = bytes[EXCERPT_END + omitted..].into();
            assert!(output.excerpt() == Excerpt { head, omitted: omitted as u64, tail });
        }
    }

    #[test]
    fn chunks_are_exact_and_skip_only_what_is_no_longer_kept() {
        let (bytes, output) = written_in_pieces(3 * TAIL + 17);
        let mut offset = 5;
        let mut seen = 0;
        while let Some(Chunk { offset: start, data }) = output.chunk_from(offset) {
            assert!(bytes[start as usize..].starts_with(&data));
            offset = start + data.len() as u64;
            seen += data.len();
        }
        assert_eq!((offset as usize, seen), (bytes.len(), EXCERPT_END - 5 + TAIL));
    }

    #[test]
    fn condensed_output_has_the_lines_that_were_dropped_and_none_from_before_its_offset() {
        let bar = format!("\r{}", "#".repeat(99)).repeat(TAIL * 3 / 4 / 100) + "\r\x1b[K";
        let mut output = Output::default();
        let mut starts = Vec::new();
        for line in ["one\n", "two\n", "three\n"] {
            starts.push(output.length());
            (line.to_owned() + &bar).as_bytes().chunks(60_001).for_each(|it| output.append(it));
        }
        let text = |offset| {
            let mut screen = Screen::new(TAIL);
            screen.feed(&output.condense(offset));
            screen.finish().text
        };
        assert_eq!(text(starts[0]), "one\ntwo\nthree\n");
        assert_eq!(text(starts[1]), "two\nthree\n");
        assert_eq!(text(starts[2]), "three\n");
        assert_eq!(output.condense(output.length() - 4), b"\r\x1b[K");
        assert_eq!(output.condense(u64::MAX), b"");
    }

    #[test]
    fn condensed_binary_data_is_bounded_and_ends_exactly() {
        let (bytes, output) = written_in_pieces(3 * TAIL);
        let condensed = output.condense(0);
        assert!(condensed.len() <= berth_wire::message::MAX_CONDENSED_BYTES);
        assert!(condensed.ends_with(&bytes[bytes.len() - EXACT_END..]));
    }
}
