//! A terminal's recent output, addressed by offsets from the start of all its output.

use std::collections::VecDeque;

use berth_wire::message::Chunk;

pub const CAPACITY: usize = 1 << 20;
const MAX_CHUNK: usize = 32 << 10;

#[derive(Default)]
pub struct Scrollback {
    bytes: VecDeque<u8>,
    start: u64,
}

impl Scrollback {
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn append(&mut self, more: &[u8]) {
        let excess = (self.bytes.len() + more.len()).saturating_sub(CAPACITY);
        let dropped = excess.min(self.bytes.len());
        self.bytes.drain(..dropped);
        self.bytes.extend(&more[excess - dropped..]);
        self.start += excess as u64;
    }

    /// The first bytes that are kept at or after `offset`.
    pub fn chunk_from(&self, offset: u64) -> Option<Chunk> {
        if offset >= self.end() {
            return None;
        }
        let offset = offset.max(self.start);
        let index = (offset - self.start) as usize;
        let (front, back) = self.bytes.as_slices();
        let rest = if index < front.len() { &front[index..] } else { &back[index - front.len()..] };
        Some(Chunk { offset, data: rest[..rest.len().min(MAX_CHUNK)].to_vec().into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_bytes_are_kept_at_their_offsets() {
        let all = Vec::from_iter((0..3 * CAPACITY).map(|index| (index % 251) as u8));
        for piece in [7_001, 2 * CAPACITY] {
            let mut scrollback = Scrollback::default();
            all.chunks(piece).for_each(|piece| scrollback.append(piece));
            let (mut read, mut offset) = (Vec::new(), 0);
            while let Some(chunk) = scrollback.chunk_from(offset) {
                assert_eq!(chunk.offset, (2 * CAPACITY + read.len()) as u64);
                offset = chunk.offset + chunk.data.len() as u64;
                read.extend(chunk.data);
            }
            assert!(read == all[2 * CAPACITY..]);
        }
    }
}
