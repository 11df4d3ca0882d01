//! A bounded buffer for one output stream. It keeps the stream's beginning and its latest bytes.

use std::collections::VecDeque;

use berth_wire::MAX_PAYLOAD;
use berth_wire::message::{Chunk, EXCERPT_END, Excerpt};

pub const TAIL: usize = 2 << 20;
/// A chunk and its offset fit in one frame.
const MAX_CHUNK: usize = MAX_PAYLOAD - 64;

#[derive(Default)]
pub struct Output {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    length: u64,
}

impl Output {
    pub fn append(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        let (head, rest) = bytes.split_at(bytes.len().min(EXCERPT_END - self.head.len()));
        self.head.extend_from_slice(head);
        let rest = &rest[rest.len().saturating_sub(TAIL)..];
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(TAIL));
        self.tail.extend(rest);
    }

    /// The stream's total length, including bytes that are no longer kept.
    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn size(&self) -> usize {
        self.head.capacity() + self.tail.capacity()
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
}
