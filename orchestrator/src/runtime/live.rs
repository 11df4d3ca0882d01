//! Publishes one effect's live output.

use std::sync::Arc;

use berth_api::v1::Delta;
use berth_api::v1::delta::Content;
use berth_machine::EffectId;
use bytes::Bytes;

use crate::ids::SessionId;
use crate::store::Bus;

/// Small enough to cross between replicas in one notification.
const MAX_DELTA_BYTES: usize = 4_096;

pub struct Live {
    bus: Arc<Bus>,
    session: SessionId,
    effect: EffectId,
}

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Live {
    pub(super) fn new(bus: Arc<Bus>, session: SessionId, effect: EffectId) -> Self {
        Self { bus, session, effect }
    }

    /// `kind` is `Content::Text` or `Content::Reasoning`.
    pub fn words(&self, kind: fn(String) -> Content, mut offset: usize, mut words: &str) {
        while !words.is_empty() {
            let (piece, rest) = words.split_at(words.floor_char_boundary(MAX_DELTA_BYTES));
            self.publish(offset as i64, kind(piece.into()));
            (offset, words) = (offset + piece.len(), rest);
        }
    }

    pub fn output(&self, stream: Stream, mut offset: i64, data: &[u8]) {
        // Copied, so that a queued piece does not keep a whole network buffer alive.
        for piece in data.chunks(MAX_DELTA_BYTES).map(Bytes::copy_from_slice) {
            let length = piece.len() as i64;
            self.publish(
                offset,
                match stream {
                    Stream::Stdout => Content::Stdout(piece),
                    Stream::Stderr => Content::Stderr(piece),
                },
            );
            offset = offset.saturating_add(length);
        }
    }

    fn publish(&self, offset: i64, content: Content) {
        self.bus.delta(
            &self.session,
            Delta { start_sequence: self.effect.0, offset, content: Some(content) },
        );
    }
}
