//! Text that can no longer be redrawn. Only its beginning and its end are kept.

use std::collections::VecDeque;

#[derive(Clone)]
pub struct Piece {
    pub text: Vec<u8>,
    /// The offset in the output just after its last change.
    pub changed: u64,
    /// It is a copy of the output up to `changed`.
    pub is_exact: bool,
}

#[derive(Clone, Default)]
pub struct History {
    max_end_bytes: usize,
    head: Vec<Piece>,
    head_bytes: usize,
    tail: VecDeque<Piece>,
    tail_bytes: usize,
    dropped_bytes: u64,
    dropped_through: u64,
}

impl Piece {
    fn size(&self) -> usize {
        self.text.len() + size_of::<Self>()
    }

    fn since(&self, offset: u64) -> &[u8] {
        let newer = self.changed.saturating_sub(offset).min(self.text.len() as u64) as usize;
        if self.is_exact || newer == 0 { &self.text[self.text.len() - newer..] } else { &self.text }
    }
}

impl History {
    pub fn new(max_end_bytes: usize) -> Self {
        Self { max_end_bytes, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.size() == 0
    }

    pub fn size(&self) -> usize {
        self.head_bytes + self.tail_bytes
    }

    pub fn push(&mut self, piece: Piece) {
        if self.head_bytes < self.max_end_bytes {
            self.head_bytes += piece.size();
            return self.head.push(piece);
        }
        self.tail_bytes += piece.size();
        self.tail.push_back(piece);
        let limit = self.max_end_bytes;
        while let Some(oldest) = self.tail.pop_front_if(|it| self.tail_bytes - it.size() >= limit) {
            self.tail_bytes -= oldest.size();
            self.dropped_bytes += oldest.text.len() as u64;
            self.dropped_through = self.dropped_through.max(oldest.changed);
        }
    }

    /// The text that changed after `offset` in the output.
    pub fn since(&self, offset: u64) -> Vec<u8> {
        let mut text = Vec::new();
        self.head.iter().for_each(|piece| text.extend(piece.since(offset)));
        if self.dropped_through > offset {
            let dropped = self.dropped_bytes.min(self.dropped_through - offset);
            // Masking knows this note, and hides what it leaves of a secret.
            text.extend(format!("\n[{dropped} bytes left out]\n").bytes());
        }
        self.tail.iter().for_each(|piece| text.extend(piece.since(offset)));
        text
    }
}
